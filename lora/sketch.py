"""A lossy sketch of an image that is invariant to the JPEG decoder and detects local edits.

The image is reduced to local means of four features. Each stored byte is a sum of means from random
positions with random signs (a count sketch), modulo a range that the sum usually exceeds. The
constants define the stored format, except those of the tolerance.
"""

import hashlib
import math
from base64 import b64decode, b64encode
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import interpolate, max_pool2d, pad

WINDOW_STRIDE = 16
MIN_GRID_SIDE = 16
WINDOWS_PER_BUCKET = 8
# In 8-bit levels, like every value below. A byte stores a sum modulo 256 times this.
QUANTIZATION_STEP = 0.25
RGB_TO_YCBCR = ((0.299, 0.587, 0.114), (-0.1687, -0.3313, 0.5), (0.5, -0.4187, -0.0813))
# Brings the decoder noise of the texture feature to that of the others.
TEXTURE_GAIN = 3

# The tolerance. Measured between Pillow and PyAV, which ComfyUI 0.3.75 and 0.33 decode with.
# The tuples are for Y, Cb, Cr and texture.
MEAN_TOLERANCES = (2.0, 1.25, 1.25, 1.5)
NOISE_FLOORS = (0.38, 0.48, 0.48, 0.4)
# The noise per unit of chroma gradient. PyAV displaces subsampled chroma if a side is odd.
EVEN_SIZE_NOISE_SLOPES = (0.03, 0.03, 0.03, 0.08)
ODD_SIZE_NOISE_SLOPES = (0.05, 0.25, 0.25, 0.08)
MAX_STANDARD_DEVIATIONS = 4.5


def compute_features(image: Tensor) -> Tensor:
    """Return the local means of Y, Cb, Cr and texture for [1, H, W, 1 or 3], as [4, h, w]."""
    size = [max(math.ceil(side / WINDOW_STRIDE), MIN_GRID_SIDE) for side in image.shape[1:3]]
    rgb, matrix = image.cpu().float().expand(-1, -1, -1, 3), 255 * torch.tensor(RGB_TO_YCBCR)
    # Blur, sharpening and grain change a style, and leave the local colors as they are.
    luma = pad((rgb @ matrix[0])[None], (1, 0, 1, 0), mode="replicate")
    center = luma[..., 1:, 1:]
    texture = (center - luma[..., :-1, 1:]).abs_() + (center - luma[..., 1:, :-1]).abs_()
    colors, texture = (
        interpolate(planes, size, mode="bilinear", antialias=True)[0]
        for planes in (rgb.movedim(-1, 1), texture)
    )
    return torch.cat([torch.tensordot(matrix, colors, dims=1), TEXTURE_GAIN * texture])


def estimate_decoder_noise(features: Tensor, size: list[int]) -> Tensor:
    """Return the standard deviation of each element of `features` between decoders."""
    chroma = features[1:3]
    chroma_range = (max_pool2d(chroma, 3, 1, 1) + max_pool2d(-chroma, 3, 1, 1)).norm(dim=0)
    gradient = chroma_range * max(features.shape[1] / size[0], features.shape[2] / size[1])
    slopes = ODD_SIZE_NOISE_SLOPES if size[0] % 2 or size[1] % 2 else EVEN_SIZE_NOISE_SLOPES
    floors = torch.tensor(NOISE_FLOORS)[:, None, None]
    return torch.hypot(floors, torch.tensor(slopes)[:, None, None] * gradient)


def create_projection(window_count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return each window's bucket and sign, as [4, window_count], and a window for each bucket."""
    # SHAKE, because torch does not guarantee its random streams across releases.
    stream = hashlib.shake_128(b"ultrastyle").digest(4 * window_count * torch.int64.itemsize)
    keys = torch.frombuffer(bytearray(stream), dtype=torch.int64).view(4, -1)
    buckets = keys.argsort(stable=True) // WINDOWS_PER_BUCKET
    return buckets, keys % 2 * 2 - 1, keys[:, : int(buckets.max()) + 1] // 2 % window_count


class ImageSketch:
    def __init__(self, image: Tensor) -> None:
        """`image` is [1, H, W, 1 or 3], in [0, 1]."""
        self.size = [*image.shape[1:3]]
        features = compute_features(image)
        buckets, signs, offset_windows = create_projection(features[0].numel())
        self.means = features.mean((1, 2))
        centered = features.flatten(1) - self.means[:, None]
        variances = estimate_decoder_noise(features, self.size).flatten(1).square()
        # Each sum starts from an unrelated luma value, so that a low-contrast feature also wraps.
        self.sums = centered[0, offset_windows].scatter_add(1, buckets, signs * centered)
        variances = variances[0, offset_windows].scatter_add(1, buckets, variances)
        self.tolerances = MAX_STANDARD_DEVIATIONS * variances.sqrt()

    def to_json(self) -> dict[str, Any]:
        codes = ((self.sums / QUANTIZATION_STEP).round() % 256).to(torch.uint8)
        return {
            "size": self.size,
            "means": [round(mean, 2) for mean in self.means.tolist()],
            "sums": b64encode(codes.numpy().tobytes()).decode(),
        }

    def matches_json(self, stored: dict[str, Any]) -> bool:
        """Return whether `stored` is a sketch of this image, up to the decoder."""
        means = zip(stored["means"], self.means.tolist(), MEAN_TOLERANCES, strict=True)
        if stored["size"] != self.size or not all(abs(a - b) <= limit for a, b, limit in means):
            return False
        codes = torch.frombuffer(bytearray(b64decode(stored["sums"])), dtype=torch.uint8)
        differences = (codes.view_as(self.sums) - self.sums / QUANTIZATION_STEP + 128) % 256 - 128
        return bool((QUANTIZATION_STEP * differences.abs() <= self.tolerances).all())
