"""Allocations that outlive a UNet pass, under ComfyUI's dynamic VRAM."""

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any


def pause_allocation_recorder() -> AbstractContextManager[Any]:
    """From ComfyUI 0.35, a block's allocations are recorded, and must be freed by its end."""
    return getattr(sys.modules.get("comfy.model_prefetch"), "pause_malloc_graph", nullcontext)()
