"""`ultrastyle serve`: starts ComfyUI's server with the pack and the miniature."""

import os
import subprocess
import sys
from argparse import Namespace

from ..comfyui.headless.download import find_comfyui
from ..comfyui.headless.workspace import (
    PACK_DIRECTORY,
    PACK_LINK,
    create_link,
    get_default_workspace,
    prepare_workspace,
)


def run_serve(options: Namespace) -> None:
    workspace = get_default_workspace()
    command = [sys.executable, str(find_comfyui() / "main.py"), *prepare_workspace(workspace)]
    command += ["--listen=127.0.0.1", f"--port={options.port}", *options.comfyui_options]
    create_link(workspace / PACK_LINK, PACK_DIRECTORY)
    print(f"Models, inputs and outputs are in {workspace}", flush=True)
    if sys.platform == "win32":
        # On Windows, exec returns to the shell immediately and splits arguments at spaces.
        sys.exit(subprocess.call(command))
    os.execv(sys.executable, command)
