"""Removes the tint that blended latents have when decoded, which a monochrome style exposes."""

import comfy.latent_formats
import comfy.sampler_helpers
import torch
from torch import Tensor

from ...ops.color import compute_tint_correction
from ...ops.palette import is_monochrome
from ...sampling.blend import compute_palette_weight
from ...sampling.lambda_map import LatentGrid
from ..interrupt import iter_until_interrupt
from .state import BlendState

# The correction falls off faster than the palette's weight, which leaves the content's own chroma.
WEIGHT_EXPONENT = 4


def remove_tints(
    state: BlendState, grid: LatentGrid, latents: Tensor, denoise_mask: Tensor | None
) -> Tensor:
    """`state` is localized, and `latents` are its noise-free results in the VAE's scale."""
    vae = state.find_vae()
    if not (vae and state.is_layered):
        return latents
    weight = compute_palette_weight(state.compile_lambda_map(grid)(0), state.resolve_blend_config())
    if denoise_mask is not None:
        weight = weight * comfy.sampler_helpers.prepare_mask(denoise_mask, latents.shape, "cpu")
    regions = [
        (adapter.palette, (weight * adapter.palette_weight * region).expand(latents.shape))
        for adapter, region in state.compute_style_regions(grid)
        if adapter and adapter.palette is not None and is_monochrome(adapter.palette)
    ]
    shifts = torch.zeros(latents.shape)
    for index, latent in enumerate(iter_until_interrupt(latents.split(1))):
        if any(weights[index].any() for _, weights in regions):
            image = vae.decode(latent).to("cpu", torch.float32).movedim(-1, 1)
            for palette, weights in regions:
                correction = compute_tint_correction(image, palette)[0]
                shifts[index] += weights[index] ** WEIGHT_EXPONENT * correction
    return latents + comfy.latent_formats.SDXL().process_out(shifts).to(latents)
