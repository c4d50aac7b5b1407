"""Rejects the model patches that DIC cannot sample with."""

from typing import Any

from comfy.patcher_extension import WrappersMP

from ...errors import UltraStyleError


def validate_model_patches(model: Any) -> None:
    """Each of these patches assumes one model per step and would silently drop an adapter."""
    patches = {
        "TorchCompileModel": "torch_compile_kwargs" in model.model_options,
        "EasyCache": model.get_wrappers(WrappersMP.DIFFUSION_MODEL, "easycache"),
        "Context Windows": "context_handler" in model.model_options,
    }
    for node_name, is_applied in patches.items():
        if is_applied:
            raise UltraStyleError(
                f"model is patched by {node_name}, which cannot switch between UltraStyle's "
                "adapters. Bypass that node."
            )


def has_animatediff(model: Any) -> bool:
    return bool(model.get_wrappers(WrappersMP.OUTER_SAMPLE, "ADE"))


def validate_reference_sampling(model: Any) -> None:
    if has_animatediff(model):
        raise UltraStyleError(
            "model is patched by AnimateDiff, whose motion modules cannot encode a single style "
            "image. Replace the Reference node with a trained style."
        )


def validate_sequential_sampling(model: Any) -> None:
    if has_animatediff(model):
        raise UltraStyleError(
            "model is patched by AnimateDiff, which needs all frames at once, but they would be "
            "sampled separately. Set batch to together, and load at most one content adapter."
        )
