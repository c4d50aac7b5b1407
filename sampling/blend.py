"""DIC's blend functions: a content and a style prediction of the clean latent become one."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..config import BlendConfig

# Higher values take more of the noise from the inversion. At λ 0.5, the seed's has amplitude 0.2.
NOISE_EXPONENT = 3
# The content branch's weight is λ to this power: 0.44 at λ 0.5.
CONTENT_EXPONENT = 1.2
# At λ 0.5 and the default `detail_size`, the result is the content above this sigma, where the
# composition forms. The branches have their whole weight below half of it.
HOLD_SIGMA = 6.0


def blend_linear(content: Tensor, style: Tensor, lambda_map: Tensor) -> Tensor:
    """The `paper` blend: λ·SPA + (1 − λ)·SSE."""
    return torch.lerp(style, content, lambda_map)


class LayeredWeights(NamedTuple):
    """The weights of the `layered` blend at one sigma, per latent pixel."""

    seed_noise: Tensor
    inverted_noise: Tensor
    content_branch: Tensor
    content_latent: Tensor
    palette: Tensor


def compute_palette_weight(lambda_map: Tensor, config: BlendConfig) -> Tensor:
    return config.colour * (2 * (1 - lambda_map)).clamp(max=1)


def compute_layered_weights(
    lambda_map: Tensor, sigma: float, config: BlendConfig
) -> LayeredWeights:
    # The squares of the two noise amplitudes sum to 1.
    angle = math.pi / 2 * (1 - (1 - lambda_map) ** NOISE_EXPONENT)
    # Larger features form at higher sigmas.
    hold_sigma = HOLD_SIGMA * config.detail_size / BlendConfig.detail_size
    octaves = (sigma / hold_sigma * lambda_map / (1 - lambda_map)).log2()
    return LayeredWeights(
        seed_noise=angle.cos(),
        inverted_noise=angle.sin(),
        content_branch=lambda_map**CONTENT_EXPONENT,
        content_latent=(1 + octaves).clamp(0, 1),
        palette=compute_palette_weight(lambda_map, config),
    )


def replace_noise(
    x: Tensor, noise_free_x: Tensor, inverted_noise: Tensor, weights: LayeredWeights
) -> Tensor:
    """Return the input of both branches: `x`, with part of its noise from the inversion."""
    return noise_free_x.lerp(x, weights.seed_noise) + weights.inverted_noise * inverted_noise


def blend_layered(
    latent: Tensor,
    content_change: Tensor,
    style: Tensor,
    base_prediction: Tensor,
    weights: LayeredWeights,
) -> Tensor:
    """The `layered` blend: the paper's, with each branch relative to the content's trajectory.

    `base_prediction` is the base model's on that trajectory, and `content_change` is the content
    branch's prediction less its own there. So a style that changes nothing gives `latent`. The
    result is affine in `style` and commutes with CFG.
    """
    style = style + weights.inverted_noise * (latent - base_prediction)
    blended = blend_linear(latent + content_change, style, weights.content_branch)
    return blended.lerp(latent, weights.content_latent)
