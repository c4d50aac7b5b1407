"""Resamples a rectangular window of an image, a mask or a latent."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample, interpolate

from .image import center_crop_to_aspect


class Window(NamedTuple):
    """A rectangle in fractions of a frame's height and width. It may extend past the frame."""

    top: float = 0
    left: float = 0
    height: float = 1
    width: float = 1


def sample_windows(
    tensor: Tensor, windows: Tensor, size: tuple[int, int], mode: str = "bilinear"
) -> Tensor:
    """Return `windows` [N, 4] of `tensor` [1, C, H, W] as [N, C, *size], without antialiasing."""
    top, left, height, width = windows.T
    zero = torch.zeros_like(top)
    theta = torch.stack([width, zero, 2 * left + width - 1, zero, height, 2 * top + height - 1], 1)
    grid = affine_grid(theta.view(-1, 2, 3), [len(windows), 1, *size], align_corners=False)
    batch = tensor.expand(len(windows), -1, -1, -1)
    return grid_sample(batch, grid, mode, padding_mode="border", align_corners=False)


def crop_window(
    tensor: Tensor,
    frame_size: tuple[int, int],
    window: Window,
    size: tuple[int, int],
    mode: str = "bilinear",
) -> Tensor:
    """Resample `window` of [1, C, H, W] to `size`.

    The frame is the largest centered crop of `tensor` with the aspect ratio of `frame_size`.
    """
    frame = center_crop_to_aspect(tensor, frame_size)
    fraction_y, fraction_x = (frame.shape[axis] / tensor.shape[axis] for axis in (-2, -1))
    height, width = window.height * fraction_y, window.width * fraction_x
    top = window.top * fraction_y + (1 - fraction_y) / 2
    left = window.left * fraction_x + (1 - fraction_x) / 2
    scaled_size = round(size[0] / height), round(size[1] / width)
    if scaled_size[0] < tensor.shape[-2]:
        tensor = interpolate(tensor, scaled_size, mode=mode, antialias=True)
    return sample_windows(tensor, tensor.new_tensor([[top, left, height, width]]), size, mode)
