"""`ultrastyle serve` in a subprocess, with a client for its HTTP API."""

import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import requests

from ...comfyui.headless.download import find_comfyui
from ...comfyui.headless.executor import WorkflowBuilder

COMMAND = [sys.executable, "-m", "ultrastyle.cli"]
TIMEOUT_SECONDS = 600


def build_environment(home: Path) -> dict[str, str]:
    """For a command that uses this ComfyUI, and writes only under `home`."""
    return os.environ | {"COMFYUI_PATH": str(find_comfyui()), "ULTRASTYLE_HOME": str(home)}


class Server:
    """Listens on a free port of 127.0.0.1."""

    def __init__(self, home: Path, *comfyui_options: str, **environment: str) -> None:
        self.workspace = home / "workspace"
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        command = [*COMMAND, "serve", f"--port={port}", "--", *comfyui_options]
        self.process = subprocess.Popen(
            command, cwd=home, env=build_environment(home) | environment, stdout=sys.__stderr__
        )

    def __enter__(self) -> "Server":
        with ExitStack() as cleanup:
            cleanup.push(self)
            self.poll_endpoint("system_stats")
            cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.wait()

    def poll_endpoint(self, path: str, wait: Callable[[], Any] = lambda: time.sleep(0.1)) -> Any:
        """Return the first nonempty JSON response."""
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                if response := requests.get(f"{self.url}/{path}").json():
                    return response
            except requests.ConnectionError:
                pass
            wait()
        raise RuntimeError(f"The server exited, or /{path} timed out after {TIMEOUT_SECONDS} s.")

    def queue_workflow(self, workflow: WorkflowBuilder) -> Any:
        return requests.post(f"{self.url}/prompt", json={"prompt": workflow.build_prompt()}).json()

    def wait_for_history(self, queued: Any, **poll_options: Any) -> Any:
        if queued["node_errors"]:
            raise RuntimeError(f"The server rejected the workflow: {queued['node_errors']}")
        [history] = self.poll_endpoint(f"history/{queued['prompt_id']}", **poll_options).values()
        return history

    def wait_for_outputs(self, queued: Any, **poll_options: Any) -> tuple[list[Path], str]:
        """Return the saved image paths and the displayed text of a successful prompt."""
        history = self.wait_for_history(queued, **poll_options)
        if history["status"]["status_str"] != "success":
            raise RuntimeError(f"The workflow failed: {json.dumps(history['status'])}")
        outputs = history["outputs"].values()
        paths = [
            self.workspace / "output" / image["filename"]
            for output in outputs
            for image in output.get("images", [])
            if image["type"] == "output"
        ]
        return paths, "\n".join(text for output in outputs for text in output.get("text", []))
