"""A style's palette: [PALETTE_SIZE, 3] colors in sRGB, each of which covers the same area."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..dependencies import require_package
from .filters import apply_gaussian_blur
from .image import get_spatial_size, resize_images

PALETTE_SIZE = 256
# In grid elements. A color is the local mean over this radius.
COLOR_RADIUS = 0.5
# In ΔE. Palette colors within this distance count as one.
DENSITY_BANDWIDTH = 7.5
DENSITY_EXPONENT = 0.6
# In ΔE. This fraction of a monochrome palette's chroma is within the tolerance of a line over L*.
MONOCHROME_TOLERANCE, MONOCHROME_FRACTION = 3.0, 0.9
# The upper quartile of L* at which a palette starts to count as paper, and at which it fully does.
PAPER_LIGHTNESS_RANGE = 88.0, 96.0


def select_quantiles(colors: Tensor, weights: Tensor) -> Tensor:
    """Return `PALETTE_SIZE` of `colors` in order of brightness, which discards their layout."""
    order = colors.sum(1).argsort(stable=True)
    cumulative_weights = weights[order].double().cumsum(0)
    quantiles = (torch.arange(PALETTE_SIZE) + 0.5) / PALETTE_SIZE * cumulative_weights[-1]
    return colors[order[torch.searchsorted(cumulative_weights, quantiles)]]


def extract_palette(images: Sequence[Tensor], weights: Sequence[Tensor]) -> Tensor:
    """Each image is [1, H, W, C] at any size. Its weights are [1, 1, H, W] at its latent's size."""
    colors = []
    for image, weight in zip(images, weights, strict=True):
        grid = resize_images(image, get_spatial_size(weight)).movedim(-1, 1).cpu()
        colors.append(apply_gaussian_blur(grid, COLOR_RADIUS)[0].flatten(1).T)
    return select_quantiles(torch.cat(colors), torch.cat([item.flatten() for item in weights]))


def convert_palette_to_lab(palette: Tensor) -> Tensor:
    return require_package("kornia").color.rgb_to_lab(palette.T[..., None])[..., 0].T


def balance_palette(palette: Tensor) -> Tensor:
    """Return CIELAB colors, resampled so that a dominant one, such as paper's, counts less."""
    colors = convert_palette_to_lab(palette)
    distances = torch.cdist(colors, colors) / DENSITY_BANDWIDTH
    density = (-distances.square() / 2).exp().sum(1)
    return select_quantiles(colors, density**-DENSITY_EXPONENT)


def is_monochrome(palette: Tensor) -> bool:
    """Return whether lightness determines chroma, as with ink, pencil or sepia."""
    lightness, chroma = balance_palette(palette).split([1, 2], dim=1)
    features = torch.cat([lightness / 100, torch.ones_like(lightness)], dim=1)
    residuals = chroma - features @ torch.linalg.pinv(features) @ chroma
    return bool(residuals.norm(dim=1).quantile(MONOCHROME_FRACTION) < MONOCHROME_TOLERANCE)


def compute_paper_weight(palette: Tensor) -> float:
    """Return 1 for a style that leaves much white paper, and 0 for one that covers its ground."""
    low, high = PAPER_LIGHTNESS_RANGE
    lightness = convert_palette_to_lab(palette)[:, 0].quantile(0.75)
    return float(((lightness - low) / (high - low)).clamp(0, 1))
