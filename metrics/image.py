"""Metrics that need no pretrained weights. Images are [1, H, W, C]."""

import functools
import math
from collections.abc import Callable, Iterable
from statistics import fmean

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from ..dependencies import require_package
from ..ops.filters import apply_gaussian_blur, compute_spatial_mean
from ..ops.image import get_image_size, resize_images
from ..ops.wasserstein import compute_sliced_wasserstein, sample_projections
from .perceptual import PerceptualMetrics
from .scale import compute_scaled_size, get_geometric_mean_size, resize_references, resize_to_area

LAYOUT_RESOLUTIONS = (24, 48, 96)
LEAKAGE_RESOLUTION = 48
# The style image's subject is searched for at 0.7 to 1.7 times its size.
LEAKAGE_SCALES = [2 ** (step / 16) for step in range(-8, 13)]
COLOR_RESOLUTION = 64
TEXTURE_FEATURE_RESOLUTION = 48
MIN_PYRAMID_RESOLUTION = 64
# In ΔE per pixel. Weaker gradients count as flat.
GRADIENT_FLOOR = 0.2
PROJECTION_COUNT = 48


def convert_to_lab(image: Tensor, resolution: float) -> Tensor:
    """Return [1, 3, H, W] in CIELAB."""
    size = compute_scaled_size(image, resolution)
    resized = interpolate(image.movedim(-1, 1), size, mode="bilinear", antialias=True)
    return require_package("kornia").color.rgb_to_lab(resized)


def compute_structure_tensor(channels: Tensor) -> Tensor:
    """Return [1, 3, C, H, W]: the gradient energy, then its orientation as a vector.

    The angle is doubled, so that an edge and its negative have the same orientation.
    """
    dx, dy = require_package("kornia").filters.spatial_gradient(channels).unbind(2)
    return torch.stack([dx**2 + dy**2, dx**2 - dy**2, 2 * dx * dy], dim=1)


def compute_orientation_field(image: Tensor, resolution: float) -> Tensor:
    """Return per-pixel edge orientations with unit norm overall, nearly invariant to color."""
    structure = compute_structure_tensor(convert_to_lab(image, resolution))
    orientation = apply_gaussian_blur(structure[:, 1:].sum(2), 0.7)
    field = orientation / (orientation.norm(dim=1, keepdim=True) + 1e-6).sqrt()
    field = field - compute_spatial_mean(field)
    return field / (field.norm() + 1e-6)


def compute_layout_similarity(result: Tensor, content_image: Tensor) -> float:
    """Return 1 for the edges of `content_image` and about 0 for an unrelated image."""
    content_image = resize_images(content_image, get_image_size(result))
    correlations = [
        compute_orientation_field(result, resolution)
        .mul(compute_orientation_field(content_image, resolution))
        .sum()
        for resolution in LAYOUT_RESOLUTIONS
    ]
    return float(torch.stack(correlations).mean())


def compute_content_leakage(result: Tensor, style_image: Tensor) -> float:
    """Return the peak correlation with the style image's edges minus that with them rotated 180°.

    The rotation preserves texture and orientation statistics but not the subject, so chance is 0.
    """
    field = compute_orientation_field(result, LEAKAGE_RESOLUTION)
    templates = [
        compute_orientation_field(style_image, scale * LEAKAGE_RESOLUTION)
        for scale in LEAKAGE_SCALES
    ]

    def compute_peak_correlation(template: Tensor) -> Tensor:
        size = [field.shape[axis] + template.shape[axis] for axis in (-2, -1)]
        spectrum = torch.fft.rfft2(field, size) * torch.fft.rfft2(template, size).conj()
        return torch.fft.irfft2(spectrum.sum(1), size).max()

    upright = max(map(compute_peak_correlation, templates))
    rotated = max(compute_peak_correlation(template.flip(-2, -1)) for template in templates)
    return float(upright - rotated)


def compute_feature_distance(first: Tensor, second: Tensor) -> float:
    generator = torch.Generator().manual_seed(0)
    projections = sample_projections(first.shape[-1], PROJECTION_COUNT, generator).to(first)
    return math.sqrt(compute_sliced_wasserstein(first, second, projections))


def compute_color_distance(result: Tensor, style_image: Tensor) -> float:
    """Return the distance between the color distributions, approximately in CIELAB ΔE."""
    colors = (
        convert_to_lab(image, COLOR_RESOLUTION).flatten(2).mT for image in (result, style_image)
    )
    return math.sqrt(3) * compute_feature_distance(*colors)


def compute_mean_chroma(image: Tensor) -> float:
    """Return the mean CIELAB chroma at full size, because downsampling cancels opposite tints."""
    return float(convert_to_lab(image, get_geometric_mean_size(image))[:, 1:].norm(dim=1).mean())


def extract_texture_features(image: Tensor, level_count: int) -> Tensor:
    """Return luminance energy, chroma energy and coherence per position and pyramid level."""
    level, features = convert_to_lab(image, get_geometric_mean_size(image)), []
    for _ in range(level_count):
        structure = compute_structure_tensor(level - apply_gaussian_blur(level, 2))
        structure = apply_gaussian_blur(structure.flatten(1, 2), 3)
        structure = interpolate(structure, TEXTURE_FEATURE_RESOLUTION, mode="area")
        structure = structure.unflatten(1, (3, 3))
        luminance, chroma = structure[:, 0, 0], structure[:, 0, 1:].sum(1)
        features += [(energy.sqrt() + GRADIENT_FLOOR).log() for energy in (luminance, chroma)]
        features.append(2 * structure[:, 1:, 0].norm(dim=1) / (luminance + GRADIENT_FLOOR**2))
        level = require_package("kornia").geometry.transform.pyrdown(level)
    return torch.stack(features, dim=-1).flatten(1, 2)


def create_texture_metric(style_image: Tensor, resolution: float) -> Callable[[Tensor], float]:
    """Return the texture feature distance to `style_image`, for images of `resolution`."""
    level_count = max(int(math.log2(resolution / MIN_PYRAMID_RESOLUTION)), 0) + 1
    features = extract_texture_features(style_image, level_count)
    return lambda image: compute_feature_distance(
        extract_texture_features(image, level_count), features
    )


def create_scorer(
    content_image: Tensor, style_image: Tensor, crop_fraction: float, resolution: float
) -> Callable[[Tensor], dict[str, float]]:
    """For results of `resolution`. "style distance" is 1 for the content and 0 for the style."""
    content_image, style_image = resize_references(
        content_image, style_image, resolution, crop_fraction
    )
    functions: dict[str, Callable[[Tensor], float]] = {
        "texture": create_texture_metric(style_image, resolution),
        "palette": functools.partial(compute_color_distance, style_image=style_image),
    }
    baselines = {name: max(function(content_image), 1e-3) for name, function in functions.items()}

    def compute_scores(result: Tensor) -> dict[str, float]:
        result = resize_to_area(result, resolution)
        distances = {name: function(result) for name, function in functions.items()}
        return {
            "layout": compute_layout_similarity(result, content_image),
            "style distance": fmean(distances[name] / baselines[name] for name in functions),
            **distances,
            "leak": compute_content_leakage(result, style_image),
        }

    return compute_scores


def compute_batch_metrics(
    results: Iterable[Tensor],
    content_image: Tensor,
    style_image: Tensor,
    perceptual_metrics: PerceptualMetrics | None = None,
    crop_fraction: float = 1,
) -> list[dict[str, float]]:
    references = content_image, style_image, crop_fraction
    scorer = perceptual_metrics.create_scorer(*references) if perceptual_metrics else lambda _: {}
    get_scorer = functools.cache(functools.partial(create_scorer, *references))
    return [get_scorer(get_geometric_mean_size(image))(image) | scorer(image) for image in results]
