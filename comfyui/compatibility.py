"""Rejects unsupported models before any work starts."""

from typing import Any
from weakref import WeakKeyDictionary

import comfy.latent_formats
import comfy.model_base
import torch
from torch.nn.functional import avg_pool2d

from ..errors import UltraStyleError
from ..ops.image import VAE_SCALE_FACTOR

LATENT_CHANNEL_COUNT = 4
ARCHITECTURE_LABELS = {"SD15": "SD 1.5", "SD20": "SD 2", "SDXLRefiner": "the SDXL refiner"}
# The model config attributes that indicate quantized weights in ComfyUI 0.3.75 to 0.33. They are
# read through `vars`, because 0.33 logs a warning for a missing attribute.
QUANTIZATION_ATTRIBUTES = ("custom_operations", "scaled_fp8", "layer_quant_config", "quant_config")
PROBE_IMAGE_SIDE = 64
# SDXL's VAE scores 0.85, also with 30% noise on its weights. SD 1.5's scores −0.38.
MIN_PROBE_CORRELATION = 0.5
PROBE_CORRELATIONS: WeakKeyDictionary[Any, float] = WeakKeyDictionary()


def validate_sdxl_model(model: Any) -> None:
    config = model.model.model_config
    if not isinstance(model.model, comfy.model_base.SDXL):
        architecture = type(config).__name__
        actual = ARCHITECTURE_LABELS.get(architecture, architecture)
    elif config.unet_config["in_channels"] != LATENT_CHANNEL_COUNT:
        actual = "an inpainting or editing model"
    elif any(vars(config).get(name) for name in QUANTIZATION_ATTRIBUTES):
        actual = "quantized (GGUF, NF4 or scaled fp8)"
    else:
        return
    raise UltraStyleError(
        f"model is {actual}; expected SDXL. Load SDXL base 1.0, or a fine-tune of it, with the "
        "Load Checkpoint node."
    )


def compute_probe_correlation(vae: Any) -> float:
    """Encode a color gradient, and correlate it with SDXL's linear preview of the latent.

    SD 1.5's VAE has the same layers as SDXL's, so only the latent space distinguishes them.
    """
    ramp = torch.linspace(0, 1, PROBE_IMAGE_SIDE)
    y, x = torch.meshgrid(ramp, ramp, indexing="ij")
    image = torch.stack([x, y, 1 - x])
    latent = vae.encode(image.movedim(0, -1)[None])[0].to("cpu", torch.float32)
    rgb_factors = torch.tensor(comfy.latent_formats.SDXL().latent_rgb_factors)
    preview = rgb_factors.T @ latent.flatten(1)
    expected = avg_pool2d(image, VAE_SCALE_FACTOR)
    return float(torch.stack([preview.flatten(), expected.flatten()]).corrcoef()[0, 1])


def validate_sdxl_vae(vae: Any) -> None:
    if (vae.latent_channels, vae.downscale_ratio) != (LATENT_CHANNEL_COUNT, VAE_SCALE_FACTOR):
        raise UltraStyleError(
            f"vae has {vae.latent_channels} latent channels; expected SDXL's, with "
            f"{LATENT_CHANNEL_COUNT} at 1/{VAE_SCALE_FACTOR} scale. Connect the checkpoint's VAE."
        )
    if vae not in PROBE_CORRELATIONS:
        PROBE_CORRELATIONS[vae] = compute_probe_correlation(vae)
    # NaN passes: it indicates an fp16 overflow, which encoding reports with its own remedy.
    if PROBE_CORRELATIONS[vae] < MIN_PROBE_CORRELATION:
        raise UltraStyleError(
            "vae encodes to the latent space of another model, such as SD 1.5 or SD 2; expected "
            "SDXL's. Connect the checkpoint's VAE."
        )
