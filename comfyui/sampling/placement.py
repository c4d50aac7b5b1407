"""Determines which known image, and which window of it, a sampler's latent shows."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from ...ops.image import get_spatial_size, matches_aspect_ratio
from ...ops.window import Window
from ...sampling.alignment import locate_image, match_window
from .content import SOURCES, Content
from .history import HISTORY, Reference, create_preview

# The numbers of results and of trained content images that are searched for a crop.
SEARCHED_RESULT_COUNT, SEARCHED_SOURCE_COUNT = 6, 3
# Whole-image similarities: of a resized copy, and of the freest stylization. A crop is below both.
COPY_SIMILARITY, STYLIZED_SIMILARITY = 0.9, 0.35
SIMILARITY_NOISE = 1e-3


class Placement(NamedTuple):
    reference: Reference
    windows: list[Window]
    """Several, best first, if the latent is too flat or repetitive to locate exactly."""
    is_result: bool = False
    """Whether the latent derives from an earlier result and not from a content image."""

    @property
    def is_crop(self) -> bool:
        return self.windows[0] != Window()


def compare_whole_images(preview: Tensor, reference: Tensor) -> float:
    if not matches_aspect_ratio(preview, get_spatial_size(reference)):
        return 0
    return match_window(preview, reference, Window()).similarity


def iter_source_references() -> Iterator[Reference]:
    """Yield the content images that trainers have output, newest first."""
    for latents in reversed(list(SOURCES.keys())):
        yield from (Reference(create_preview(latent)) for latent in latents.split(1))


def create_placement(preview: Tensor, reference: Reference, windows: list[Window]) -> Placement:
    """A result resembles its content, so the latent is compared with both."""
    if reference.content is None:
        return Placement(reference, windows)
    result, content = (
        match_window(preview, image, windows[0]).similarity
        for image in (reference.preview, create_preview(reference.content.latent))
    )
    return Placement(reference, windows, is_result=result > content + SIMILARITY_NOISE)


def find_placement(
    latent: Tensor,
    index: int,
    content: Content | None,
    painted_images: list[Tensor],
    allow_crop: bool,
) -> Placement | None:
    """Locate `latent`, item `index` of a batch. With `content`, only it and its results count."""
    preview = create_preview(latent)
    results = HISTORY.find_nearest_result(preview) + HISTORY.list_recent_results(index)
    if content:
        originals = [Reference(create_preview(content.latent))]
    else:
        sources = itertools.islice(iter_source_references(), SEARCHED_SOURCE_COUNT)
        originals = [*map(Reference, painted_images), *sources]

    def has_content(result: Reference, expected: Tensor) -> bool:
        assert result.content
        actual = create_preview(result.content.latent)
        return compare_whole_images(expected, actual) > COPY_SIMILARITY

    def is_relevant(result: Reference) -> bool:
        # An earlier run on this same tile does not show that it is a whole image.
        if result.may_be_tile and has_content(result, preview):
            return create_placement(preview, result, [Window()]).is_result
        return content is None or has_content(result, originals[0].preview)

    # The nearest result may also be a recent one.
    distinct = {id(result): result for result in results}.values()
    results = [*filter(is_relevant, itertools.islice(distinct, SEARCHED_RESULT_COUNT))]
    for reference in results[:1] + originals:
        is_copy = compare_whole_images(preview, reference.preview) > COPY_SIMILARITY
        if is_copy or (reference.content and has_content(reference, preview)):
            return create_placement(preview, reference, [Window()])
    references = results + originals
    if allow_crop and (location := locate_image(preview, [item.preview for item in references])):
        return create_placement(preview, references[location[0]], location[1])
    if content and compare_whole_images(preview, originals[0].preview) > STYLIZED_SIMILARITY:
        return Placement(originals[0], [Window()])
    return None
