"""The miniature's UNet and text encoders: ComfyUI's SDXL classes at a small width."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import comfy.model_management
import comfy.model_patcher
import comfy.sd
import comfy.supported_models
import numpy as np
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor

WEIGHTS_PATH = Path(__file__).with_name("miniature.safetensors")
TEXT_WIDTH = 16
UNET_CONFIG = {
    "image_size": 32,
    "in_channels": 4,
    "out_channels": 4,
    "model_channels": 64,
    "channel_mult": [1, 1, 2],
    "num_res_blocks": [2, 2, 2],
    "transformer_depth": [0, 0, 1, 1, 1, 1],
    "transformer_depth_middle": 1,
    "transformer_depth_output": [0, 0, 0, 1, 1, 1, 1, 1, 1],
    "use_spatial_transformer": True,
    "use_linear_in_transformer": True,
    "context_dim": 2 * TEXT_WIDTH,
    "num_classes": "sequential",
    "adm_in_channels": 6 * 256 + TEXT_WIDTH,
    "legacy": False,
    "dtype": torch.float32,
}
TEXT_CONFIG = {
    "hidden_size": TEXT_WIDTH,
    "intermediate_size": 2 * TEXT_WIDTH,
    "num_attention_heads": 2,
    "num_hidden_layers": 3,
}


def init_weights(
    network: torch.nn.Module, sample_normal: Callable[[torch.Size], Tensor] | None = None
) -> None:
    """Initialize the weights that ComfyUI leaves empty, with a variance of 1 / fan-in.

    `sample_normal` returns standard normal values of a shape. The default is identical on every
    machine, because numpy freezes the stream of RandomState and torch freezes none.
    """
    rng = np.random.RandomState(0)
    sample_normal = sample_normal or (lambda shape: torch.from_numpy(rng.standard_normal(shape)))
    for name, weight in sorted(network.state_dict().items()):
        if weight.ndim > 1:
            weight.copy_(sample_normal(weight.shape) / weight[0].numel() ** 0.5)
        else:
            weight.fill_(1 if name.endswith("weight") else 0)


def build_model(
    unet_config: dict[str, Any] = UNET_CONFIG, manual_cast_dtype: torch.dtype | None = None
) -> Any:
    """Return an SDXL `BaseModel` with uninitialized weights.

    It predicts v: at SDXL's highest sigmas, ẑ amplifies a small network's ε error too much.
    """
    config = comfy.supported_models.SDXL(unet_config)
    config.unet_config["num_head_channels"] = 32
    config.manual_cast_dtype = manual_cast_dtype
    return config.get_model({"v_pred": True})


def load_model(
    dtype: torch.dtype = torch.float32, manual_cast_dtype: torch.dtype | None = None
) -> Any:
    """The weights are stored in `dtype`, and cast to `manual_cast_dtype` for each pass."""
    model = build_model(UNET_CONFIG | {"dtype": dtype}, manual_cast_dtype)
    model.diffusion_model.load_state_dict(load_file(WEIGHTS_PATH))
    return create_model_patcher(model)


def create_model_patcher(model: Any) -> Any:
    """Return the value of a MODEL socket."""
    return comfy.model_patcher.ModelPatcher(
        model,
        comfy.model_management.get_torch_device(),
        comfy.model_management.unet_offload_device(),
    )


def build_clip(config: dict[str, int] = TEXT_CONFIG) -> Any:
    """Return both SDXL text encoders with random weights, which only distinguish prompts."""
    options = {"clip_l_model_config": config, "clip_g_model_config": config, "dtype": torch.float32}
    target = comfy.supported_models.SDXL(UNET_CONFIG).clip_target()
    clip = comfy.sd.CLIP(target, model_options=options)
    init_weights(clip.cond_stage_model)
    return clip


def load_vae(dtype: torch.dtype | None = None) -> Any:
    """Return the real SDXL VAE (335 MB, downloaded on first use)."""
    weights = load_file(hf_hub_download("stabilityai/sdxl-vae", "sdxl_vae.safetensors"))
    return comfy.sd.VAE(weights, dtype=dtype)
