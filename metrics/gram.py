"""The Gram-matrix style distance of Gatys et al., arXiv 1508.06576, on a ResNet-18."""

import functools
from collections.abc import Callable
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from ..ops.image import composite_on_white
from .scale import get_geometric_mean_size, resize_references

GRAM_MODEL = "resnet18.a1_in1k"
# The stem and three stages. The last stage encodes objects more than texture.
STAGE_INDICES = (0, 1, 2, 3)
MIN_REFERENCE_DISTANCE = 1e-6
# Maps an image to one Gram matrix per stage.
GramEncoder = Callable[[Tensor], list[Tensor]]


def compute_gram_matrix(features: Tensor) -> Tensor:
    """Return [C, C] from [1, C, H, W], averaged over positions."""
    vectors = features[0].flatten(1)
    return vectors @ vectors.T / vectors.shape[1]


def load_gram_encoder() -> GramEncoder:
    import timm

    model: Any = timm.create_model(
        GRAM_MODEL, pretrained=True, features_only=True, out_indices=STAGE_INDICES
    ).eval()
    mean, std = (torch.tensor(model.pretrained_cfg[name]) for name in ("mean", "std"))

    def encode_image(image: Tensor) -> list[Tensor]:
        pixels = (composite_on_white(image) - mean) / std
        return [compute_gram_matrix(features) for features in model(pixels.movedim(-1, 1))]

    return encode_image


def create_gram_scorer(
    encode: GramEncoder, content_image: Tensor, style_image: Tensor, crop_fraction: float
) -> Callable[[Tensor], dict[str, float]]:
    """Each stage's distance is divided by the content image's, so the stages weigh equally."""

    @functools.cache
    def encode_references(resolution: float) -> list[list[Tensor]]:
        images = resize_references(content_image, style_image, resolution, crop_fraction)
        return [encode(image) for image in images]

    def score_image(image: Tensor) -> dict[str, float]:
        stages = zip(encode(image), *encode_references(get_geometric_mean_size(image)), strict=True)
        ratios = (
            float(result.dist(style) / content.dist(style).clamp(min=MIN_REFERENCE_DISTANCE))
            for result, content, style in stages
        )
        return {"distance": fmean(ratios)}

    return score_image
