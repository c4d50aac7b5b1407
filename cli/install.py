"""`ultrastyle install`: links the pack into a ComfyUI."""

from argparse import Namespace

from ..comfyui.headless.workspace import PACK_DIRECTORY, PACK_LINK, create_link
from ..errors import UltraStyleError


def run_install(options: Namespace) -> None:
    link_path = options.comfyui / PACK_LINK
    if not link_path.parent.is_dir():
        raise UltraStyleError(
            f"{options.comfyui} has no custom_nodes directory. Pass ComfyUI's base directory, "
            "which contains models and custom_nodes."
        )
    # Two copies would register the same node ids, in an unspecified order.
    for marker_path in link_path.parent.glob("*/web/ultrastyle.js"):
        installed = marker_path.parents[1]
        if installed.resolve() == PACK_DIRECTORY:
            print(f"UltraStyle is already installed as {installed}")
            return
        if installed != link_path and installed.suffix != ".disabled":
            raise UltraStyleError(f"{installed} is another copy of UltraStyle. Remove it first.")
    create_link(link_path, PACK_DIRECTORY)
    print(f"Linked {link_path} to {PACK_DIRECTORY}. Restart ComfyUI.")
