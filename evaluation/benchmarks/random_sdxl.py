"""SDXL's architecture with random weights, which cost the same time and memory as trained ones."""

from typing import Any

import comfy.model_management
import comfy.supported_models
import torch

from ...miniature.networks import UNET_CONFIG, build_clip, create_model_patcher, init_weights

FULL_WIDTH = 320
SDXL_CONFIG = (
    UNET_CONFIG
    | comfy.supported_models.SDXL.unet_config
    | {
        "channel_mult": [1, 2, 4],
        "transformer_depth_middle": 10,
        "transformer_depth_output": [0, 0, 0, 2, 2, 2, 10, 10, 10],
        "num_head_channels": 64,
    }
)
# Keeps the activations of 70 transformer blocks within fp16's range.
WEIGHT_GAIN = 0.5


def create_random_model(width: int, overrides: dict[str, Any], **_loader_options: Any) -> Any:
    config = comfy.supported_models.SDXL(SDXL_CONFIG | {"model_channels": width} | overrides)
    config.set_inference_dtype(comfy.model_management.unet_dtype(model_params=2**32), None)
    model, device = config.get_model({}), comfy.model_management.get_torch_device()
    init_weights(model.diffusion_model, lambda size: WEIGHT_GAIN * torch.randn(size, device=device))
    patcher = create_model_patcher(model)
    # ComfyUI 0.33's Train LoRA node calls this to load a separate copy.
    patcher.cached_patcher_init = (create_random_model, (width, overrides))
    return patcher


def create_random_sdxl(width: int) -> tuple[Any, Any]:
    """Return a MODEL of `width` base channels and a CLIP with three layers."""
    return create_random_model(width, {}), build_clip({"num_hidden_layers": 3})
