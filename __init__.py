"""UltraStyle for ComfyUI: style transfer on SDXL with a content LoRA and a style LoRA."""

from typing import Any

WEB_DIRECTORY = "./web"


def comfy_entrypoint() -> Any:
    """Return the node extension. Imports are deferred: the CLI loads the pack before ComfyUI."""
    from .comfyui.version import validate_comfyui_version

    validate_comfyui_version()
    from .nodes.extension import UltraStyleExtension

    return UltraStyleExtension()
