"""A separate ComfyUI base directory, so that the ComfyUI installation is never modified."""

import logging
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ...errors import UltraStyleError
from .download import find_comfyui, get_home_directory
from .executor import Executor, import_comfyui

PACK_DIRECTORY = Path(__file__).parents[2].resolve()
PACK_LINK = "custom_nodes/comfyui-ultrastyle"
SUBDIRECTORIES = ("custom_nodes", "input", "output", "user", "models/checkpoints", "models/loras")


def get_default_workspace() -> Path:
    return get_home_directory() / "workspace"


def is_link(path: Path) -> bool:
    """Return whether `path` is a symbolic link or a Windows junction."""
    try:
        return bool(path.readlink())
    except (OSError, ValueError):
        return False


def create_link(path: Path, target: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if is_link(path):
        path.unlink()
    if path.exists():
        raise UltraStyleError(
            f"{path} exists and is not a link. Move it and run the command again."
        )
    if sys.platform == "win32" and target.is_dir():
        # Unlike a symbolic link, a junction requires no privilege.
        import _winapi

        _winapi.CreateJunction(str(target.resolve()), str(path))
    else:
        path.symlink_to(target.resolve())


def register_extension(path: Path, module_name: str) -> None:
    """Write a custom node file that loads the nodes of the installed module `module_name`."""
    path.write_text(f"from {module_name} import comfy_entrypoint\n")


def prepare_workspace(workspace: Path, allow_gpu: bool = True) -> list[str]:
    """Create the directory layout, and return the arguments that make ComfyUI use it."""
    import torch

    for name in SUBDIRECTORIES:
        (workspace / name).mkdir(parents=True, exist_ok=True)
    miniature_path = workspace / "custom_nodes/ultrastyle_miniature.py"
    register_extension(miniature_path, "ultrastyle.miniature.loader")
    has_gpu = torch.cuda.is_available() or torch.xpu.is_available() or torch.mps.is_available()
    return [
        f"--base-directory={workspace.absolute()}",
        "--database-url=sqlite:///:memory:",
        "--disable-api-nodes",
        *([] if has_gpu and allow_gpu else ["--cpu", "--use-pytorch-cross-attention"]),
    ]


def import_workspace(workspace: Path, allow_gpu: bool = True) -> None:
    """Make ComfyUI importable in this process, with `workspace` as its base directory."""
    arguments = prepare_workspace(workspace, allow_gpu)
    # Through a link, ComfyUI would import a second copy of the pack, with distinct classes.
    register_extension(workspace / "custom_nodes/ultrastyle_nodes.py", "ultrastyle")
    import_comfyui(find_comfyui(), arguments)


@contextmanager
def start_temporary_comfyui(links: dict[str, Path], allow_gpu: bool = True) -> Iterator[Executor]:
    """Start ComfyUI in this process, in a temporary workspace that contains `links`."""
    with tempfile.TemporaryDirectory() as workspace:
        for name, target in links.items():
            create_link(Path(workspace, name), target)
        import_workspace(Path(workspace), allow_gpu)
        # The executor logs each failure, which the caller also reports.
        logging.getLogger().addFilter(lambda record: record.module != "execution")
        yield Executor()
