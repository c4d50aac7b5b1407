"""Mask validation, morphology and resizing. A normalized mask is [B, 1, H, W] on the CPU."""

import torch
from torch import Tensor
from torch.nn.functional import interpolate, max_pool2d

from ..errors import UltraStyleError
from .batch import select_frames
from .filters import apply_gaussian_blur
from .image import center_crop_to_aspect, validate_aspect_ratio

# JPEG and segmentation masks are rarely exactly 0 and 1. Affects the hash of subject masks.
MASK_NOISE = 0.025
# The side of the grid that masks are grown and feathered on, finer than the latent.
MORPHOLOGY_SIDE = 384


def normalize_mask(mask: Tensor, name: str = "mask") -> Tensor:
    """Convert a ComfyUI mask, [H, W] or [B, H, W], and snap values near 0 and 1."""
    mask = mask.cpu().float().reshape(-1, 1, *mask.shape[-2:])
    if not mask.isfinite().all():
        raise UltraStyleError(f"{name} contains NaN values. Check the node that created it.")
    mask = mask.masked_fill(mask < MASK_NOISE, 0).masked_fill(mask > 1 - MASK_NOISE, 1)
    if not mask.any():
        raise UltraStyleError(
            f"{name} is empty: every value is 0. Right-click the Load Image node, choose 'Open in "
            "MaskEditor' and paint on the image, or connect a mask that has a white region."
        )
    return mask


def remap_mask(mask: Tensor, white: float, black: float, name: str = "mask") -> Tensor:
    """Normalize a ComfyUI mask and map 1 to `white` and 0 to `black`."""
    start, end = torch.tensor(float(black)), torch.tensor(float(white))
    return torch.lerp(start, end, normalize_mask(mask, name))


def dilate_mask(mask: Tensor, iteration_count: int) -> Tensor:
    """Alternate cross and square kernels, which approximates a disk by an octagon."""
    for iteration in range(iteration_count):
        vertical = max_pool2d(mask, (3, 1), 1, (1, 0))
        horizontal = max_pool2d(vertical if iteration % 2 else mask, (1, 3), 1, (0, 1))
        mask = torch.maximum(vertical, horizontal)
    return mask


def grow_and_feather_mask(mask: Tensor, grow: float, feather: float) -> Tensor:
    """`grow` and `feather` are fractions of the image's side."""
    if not (grow or feather):
        return mask
    scale = MORPHOLOGY_SIDE / mask[0].numel() ** 0.5
    size = [max(round(side * scale), 1) for side in mask.shape[-2:]]
    radius = round(abs(grow) * MORPHOLOGY_SIDE)
    mask = interpolate(mask, size, mode="bilinear", antialias=True)
    mask = dilate_mask(mask, radius) if grow > 0 else 1 - dilate_mask(1 - mask, radius)
    # A blurred edge rises from 0 to 1 over about four standard deviations.
    mask = apply_gaussian_blur(mask, feather * MORPHOLOGY_SIDE / 4) if feather else mask
    return mask.round(decimals=4)


def downsample_mask(masks: Tensor, size: tuple[int, int]) -> Tensor:
    return interpolate(center_crop_to_aspect(masks, size), size, mode="area")


def resize_mask_to_latent(
    masks: Tensor, latent_shape: tuple[int, ...], frames: slice = slice(None), name: str = "mask"
) -> Tensor:
    """Return the masks of `frames`, cropped like the image and area-averaged to the latent."""
    batch_size, _, latent_height, latent_width = latent_shape
    masks = select_frames(masks, batch_size, name, frames)
    validate_aspect_ratio(name, masks, (latent_height, latent_width))
    return downsample_mask(masks, (latent_height, latent_width))
