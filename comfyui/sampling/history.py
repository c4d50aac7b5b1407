"""Recent results and their contents, by which a later pass finds the original content.

Upscalers and detailers pass a sampler only a latent, so a result is recognized by its appearance.
"""

import weakref
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import comfy.latent_formats
import torch
from torch import Tensor

from ...sampling.alignment import compute_similarity, extract_features, resize_preview
from .content import Content

THUMBNAIL_SIZE = 32, 32
# In latent pixels: 256 images of 1024×1024, or 120 MB. The latest pass is kept at any size.
MAX_HISTORY_AREA = 256 * 128 * 128


class Reference(NamedTuple):
    """A whole image that a sampler's latent may be a copy or a crop of."""

    preview: Tensor
    content: Content | None = None
    """If the image is a result, the content that it was generated from."""
    masks: tuple["weakref.ref[Tensor]", ...] = ()
    """The masks that it was generated with."""
    may_be_tile: bool = False
    """Whether its content was an unknown latent in a sampler that might have cut it."""


class RecordedPass(NamedTuple):
    results: list[Reference]
    thumbnails: Tensor


def create_preview(latents: Tensor) -> Tensor:
    """Return the RGB approximation of `latents`, which are in the VAE's scale."""
    latent_format = comfy.latent_formats.SDXL()
    scaled = latent_format.process_in(latents.float().cpu()).movedim(1, -1)
    rgb = scaled @ torch.tensor(latent_format.latent_rgb_factors)
    return (rgb + torch.tensor(latent_format.latent_rgb_factors_bias)).movedim(-1, 1)


def create_thumbnail(previews: Tensor) -> Tensor:
    return extract_features(resize_preview(previews, THUMBNAIL_SIZE))


class PassHistory:
    def __init__(self) -> None:
        self.passes: deque[RecordedPass] = deque()

    def record_pass(
        self,
        results: Tensor,
        contents: Sequence[Content],
        masks: Sequence[Tensor],
        may_be_tile: bool,
    ) -> None:
        previews, mask_references = create_preview(results), tuple(map(weakref.ref, masks))
        pairs = zip(previews.split(1), contents, strict=True)
        references = [Reference(*pair, mask_references, may_be_tile) for pair in pairs]
        self.passes.appendleft(RecordedPass(references, create_thumbnail(previews)))
        while len(self.passes) > 1 and self.compute_area() > MAX_HISTORY_AREA:
            self.passes.pop()

    def compute_area(self) -> int:
        return sum(len(results) * results[0].preview[0, 0].numel() for results, _ in self.passes)

    def find_nearest_result(self, preview: Tensor) -> list[Reference]:
        """Return the result that resembles `preview` most as a whole, the newest among equals."""
        if not self.passes:
            return []
        thumbnail = create_thumbnail(preview)
        similarities = [compute_similarity(thumbnail, thumbnails) for _, thumbnails in self.passes]
        results = [result for results, _ in self.passes for result in results]
        return [results[int(torch.cat(similarities).nan_to_num(-1).argmax())]]

    def list_recent_results(self, index: int) -> list[Reference]:
        """Return the results newest first. Within a batch, they start at `index`."""
        return [item for results, _ in self.passes for item in results[index:] + results[:index]]


HISTORY = PassHistory()
