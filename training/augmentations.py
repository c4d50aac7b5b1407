"""SPA's augmentations. They are mild, because λ masks require the layout to stay aligned."""

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from ..config import AdapterConfig
from ..dependencies import require_package
from ..ops.filters import compute_spatial_mean
from ..ops.image import SIZE_MULTIPLE
from .rng import create_generator

# Images are augmented in pixel space and encoded once, because resampling a latent blurs it.
AUGMENTED_IMAGE_COUNT = 4
WARP_GRID_SIZE = 4
MAX_ERASED_FRACTION = 0.5


def jitter_aspect_ratio(image: Tensor, amount: float) -> Tensor:
    """Widen [1, C, H, W] by the fraction `amount` at constant area, without cropping."""
    scale = (1 + abs(amount)) ** (0.5 if amount > 0 else -0.5)
    sides = image.shape[-2] / scale, image.shape[-1] * scale
    size = [max(round(side / SIZE_MULTIPLE), 1) * SIZE_MULTIPLE for side in sides]
    return interpolate(image, size, mode="bicubic", antialias=True)


def apply_elastic_transform(image: Tensor, amount: float, generator: torch.Generator) -> Tensor:
    """Apply a smooth, invertible warp and a rotation to [1, C, H, W].

    Each displaces a pixel by up to about `amount` times the image's side.
    """
    offsets = 2 * torch.rand(1, 2, WARP_GRID_SIZE, WARP_GRID_SIZE, generator=generator) - 1
    angle = torch.rad2deg(2 * amount * (2 * torch.rand(1, generator=generator) - 1))
    # kornia's coordinates range from −1 to 1.
    displacement = 2 * amount * interpolate(offsets, image.shape[-2:], mode="bicubic")
    transform = require_package("kornia").geometry.transform
    options = {"mode": "bicubic", "padding_mode": "border"}
    warped = transform.elastic_transform2d(image, displacement, (1, 1), **options)
    return transform.rotate(warped, angle, **options)


def create_augmented_images(image: Tensor, config: AdapterConfig) -> list[Tensor]:
    """Return warped and stretched copies of [1, H, W, C], on the CPU like the generator."""
    jitter, warp = config.aspect_jitter, config.warp_strength
    if not (jitter or warp):
        return []
    generator, image = create_generator(config, "variants"), image.cpu().movedim(-1, 1)
    images = (
        jitter_aspect_ratio(apply_elastic_transform(image, warp, generator), amount)
        for amount in torch.linspace(-jitter, jitter, AUGMENTED_IMAGE_COUNT).tolist()
    )
    return [augmented.clamp(0, 1).movedim(1, -1) for augmented in images]


def apply_random_erasing(latent: Tensor, generator: torch.Generator) -> Tensor:
    """The paper's occlusion: return a copy with a random rectangle set to the spatial mean."""
    sides = torch.tensor(latent.shape[-2:])
    size = (sides * MAX_ERASED_FRACTION * (1 + torch.rand(2, generator=generator)) / 2).ceil()
    top_left = (sides - size + 1) * torch.rand(2, generator=generator)
    (top, left), (height, width) = top_left.long().tolist(), size.long().tolist()
    erased = latent.clone()
    erased[..., top : top + height, left : left + width] = compute_spatial_mean(latent)
    return erased
