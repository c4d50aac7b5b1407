"""Resizes images to a common scale. A resolution is the side of a square with the same area."""

import math

from torch import Tensor

from ..ops.image import get_image_size, resize_images


def get_geometric_mean_size(image: Tensor) -> float:
    return math.sqrt(math.prod(get_image_size(image)))


def compute_scaled_size(image: Tensor, resolution: float) -> tuple[int, int]:
    side = get_geometric_mean_size(image)
    height, width = (max(round(size * resolution / side), 4) for size in get_image_size(image))
    return height, width


def resize_to_area(image: Tensor, resolution: float) -> Tensor:
    return resize_images(image, compute_scaled_size(image, resolution))


def resize_references(
    content_image: Tensor, style_image: Tensor, resolution: float, crop_fraction: float
) -> tuple[Tensor, Tensor]:
    """Return both images at the scale of a result of `resolution`.

    If the result and `content_image` are crops, `crop_fraction` is their side over the full side.
    """
    return (
        resize_to_area(content_image, resolution),
        resize_to_area(style_image, resolution / crop_fraction),
    )
