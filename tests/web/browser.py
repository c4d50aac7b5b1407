"""Finds a Chromium for the browser tests. As a script, installs one if there is none."""

import os
import shutil
import subprocess
import sys

PROGRAM_NAMES = ("chromium", "chromium-browser", "google-chrome")


def find_browser():
    """Returns None for Playwright's build."""
    paths = filter(None, map(shutil.which, PROGRAM_NAMES))
    return os.environ.get("CHROMIUM") or next(paths, None)


if __name__ == "__main__" and not find_browser():
    if shutil.which("apt-get") and os.geteuid() == 0:
        subprocess.run(["apt-get", "update", "-qq"], check=True)
        subprocess.run(["apt-get", "install", "-y", "-qq", "chromium"], check=True)
    else:
        subprocess.run([sys.executable, "-m", "playwright", "install", "chromium"], check=True)
