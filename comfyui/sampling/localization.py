"""Fits the content and the masks to a sampler's latent: a first pass, a later pass or a tile."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from comfy_execution.utils import get_executing_context
from torch import Tensor

from ...errors import UltraStyleError
from ...ops.batch import select_frames
from ...ops.image import (
    VAE_SCALE_FACTOR,
    get_spatial_size,
    matches_aspect_ratio,
    validate_aspect_ratio,
)
from ...ops.window import Window, crop_window
from ...sampling.lambda_map import LatentGrid, PaintedLayer
from ..interrupt import iter_until_interrupt
from .content import SOURCES, Content, resample_content, split_contents
from .history import create_preview
from .placement import STYLIZED_SIMILARITY, Placement, compare_whole_images, find_placement
from .state import BlendState

# The mean difference up to which two windows of a mask are interchangeable.
MASK_TOLERANCE = 0.01
# Masks are cropped on a finer grid than the latent's, so that their edges stay sharp.
MASK_OVERSAMPLING = 4
# Up to this λ, the layered blend redraws the detail that an interpolated latent lacks.
DETAIL_LAMBDA = 0.5


class SamplerInput(NamedTuple):
    latents: Tensor
    adds_noise: bool
    is_partial: bool
    """Whether sampling starts below the highest sigma, so that the latents show in the result."""


class LocalizedState(NamedTuple):
    state: BlendState
    """Its masks and content latent cover exactly the sampler's latents."""
    whole_contents: list[Content]
    """One per image, or none if the latents are crops or there is no content."""
    may_be_tile: bool = False
    sources: Sequence[tuple[Content, Window]] = ()
    """The origin of each image of the content latent."""


def get_painted_images(state: BlendState) -> list[Tensor]:
    layers = (layer for layer in state.lambda_map if isinstance(layer, PaintedLayer))
    return [2 * layer.image.movedim(-1, 1) - 1 for layer in layers if layer.image is not None]


def find_placements(
    state: BlendState, latents: Tensor, contents: list[Content] | None, allow_crop: bool
) -> list[Placement | None]:
    """The first image decides whether the batch is searched for crops."""
    placements: list[Placement | None] = []
    painted_images = get_painted_images(state)
    for index, latent in enumerate(iter_until_interrupt(latents.split(1))):
        content = contents[index] if contents else None
        placements.append(find_placement(latent, index, content, painted_images, allow_crop))
        allow_crop = bool(placements[0] and placements[0].is_crop)
    return placements


def describe_unlocated_latent(state: BlendState) -> UltraStyleError:
    if state.content_latent is None:
        return UltraStyleError(
            "The sampler's latent may be a tile or a crop, and the masks cannot be aligned with "
            "it. Connect the latent of the whole image that the masks were made for to "
            "content_latent on the DIC node, and the VAE to vae."
        )
    return UltraStyleError(
        "The sampler's latent cannot be located in content_latent. Use larger tiles or crops of "
        "that image. To start from an unrelated image, use the DIC Sampler node."
    )


def may_be_unlocated_tile(state: BlendState, sampler_input: SamplerInput) -> bool:
    """Tiled upscalers and detailers denoise partly, and the tile nodes output a list."""
    context, size = get_executing_context(), get_spatial_size(sampler_input.latents)
    is_repeated = bool(context and context.list_index)
    if not (state.expects_tiles and state.config and sampler_input.adds_noise):
        return False
    # A mask of exactly the latent's size was made for it.
    has_other_mask = any(
        (mask.shape[-2] // VAE_SCALE_FACTOR, mask.shape[-1] // VAE_SCALE_FACTOR) != size
        for mask in state.list_masks()
    )
    is_spatial = has_other_mask or state.content_latent is not None or get_painted_images(state)
    return bool(is_spatial) and (sampler_input.is_partial or is_repeated)


def is_mask_of_whole_image(
    mask: Tensor, state: BlendState, latents: Tensor, placement: Placement
) -> bool:
    """Return False for a mask that was made for the crop."""
    reference = placement.reference
    if not matches_aspect_ratio(mask, get_spatial_size(reference.preview)):
        return False
    if state.content_latent is not None or any(used() is mask for used in reference.masks):
        return True
    if painted_images := get_painted_images(state):
        preview = create_preview(latents[:1])
        return compare_whole_images(preview, painted_images[0]) < STYLIZED_SIMILARITY
    # An earlier pass's content is no evidence: consecutive frames of a zoom contain each other.
    is_tile = state.expects_tiles and (placement.is_result or reference.content is None)
    return is_tile or not matches_aspect_ratio(mask, get_spatial_size(latents))


def crop_masks(state: BlendState, latents: Tensor, placements: list[Placement]) -> BlendState:
    """`placements` are those of the images that were located, which include the first."""
    size = MASK_OVERSAMPLING * latents.shape[-2], MASK_OVERSAMPLING * latents.shape[-1]

    def crop_mask(masks: Tensor) -> Tensor:
        if not is_mask_of_whole_image(masks, state, latents, placements[0]):
            return masks
        if len(placements) < len(latents):
            raise describe_unlocated_latent(state)
        cropped = []
        for index, (reference, windows, _) in enumerate(placements):
            mask = select_frames(masks, len(latents), "mask", slice(index, index + 1))
            frame_size = get_spatial_size(reference.preview)
            best, *others = (crop_window(mask, frame_size, window, size) for window in windows)
            if any((other - best).abs().mean() > MASK_TOLERANCE for other in others):
                raise describe_unlocated_latent(state)
            # Rounded, so that 1 is still exactly 1 after resampling.
            cropped.append(best.round(decimals=4))
        return torch.cat(cropped)

    return state.transform_masks(crop_mask)


def resample_contents(
    state: BlendState, latents: Tensor, contents: list[Content], windows: list[Window]
) -> Tensor:
    size = get_spatial_size(latents)
    # A placeholder, because the regions depend on whether there is a content latent.
    state = replace(state, content_latent=latents)
    weight = state.compute_max_content_weight(LatentGrid(len(latents), *size))
    if weight == 0:
        return latents
    needs_detail = not state.is_layered or (weight > DETAIL_LAMBDA and not state.content_adapters)
    cache: dict[tuple[int, Window], Tensor] = {}
    for content, window in iter_until_interrupt(zip(contents, windows, strict=True)):
        if window == Window():
            validate_aspect_ratio("content_latent", content.latent, size, VAE_SCALE_FACTOR)
        if (key := (id(content), window)) not in cache:
            cache[key] = resample_content(content, window, size, state.find_vae(), needs_detail)
    return torch.cat([cache[key] for key in zip(map(id, contents), windows, strict=True)])


def localize_state(state: BlendState, sampler_input: SamplerInput) -> LocalizedState:
    latents, adds_noise, is_partial = sampler_input
    count, is_empty, is_source = len(latents), not latents.any(), latents in SOURCES
    connected = None
    if state.content_adapters and state.content_latent is not None and is_empty:
        # SPA draws the content at another aspect ratio.
        is_aligned = matches_aspect_ratio(state.content_latent, get_spatial_size(latents))
        state = state if is_aligned else replace(state, content_latent=None)
    if state.content_latent is not None:
        connected = split_contents(select_frames(state.content_latent, count, "content_latent"))
        connected *= count // len(connected)
    continues_pass = is_partial or not adds_noise
    # SPA would draw the whole subject into every tile.
    excludes_spa = bool(state.content_adapters and (connected or state.expects_tiles))
    is_spatial = bool(connected or state.list_masks() or excludes_spa)

    placements: list[Placement | None] = [None] * count
    if not (is_empty or is_source or latents is state.content_latent):
        if is_spatial or (continues_pass and state.config):
            placements = find_placements(state, latents, connected, allow_crop=adds_noise)
        if not placements[0] and may_be_unlocated_tile(state, sampler_input):
            raise describe_unlocated_latent(state)
    if is_crop := bool(placements[0] and placements[0].is_crop):
        if connected and not all(placements):
            raise describe_unlocated_latent(state)
        state = crop_masks(state, latents, [*filter(None, placements)])
        if excludes_spa:
            state = replace(state, content_adapters=(), config=state.resolve_blend_config())

    contents, windows = split_contents(latents), [Window()] * count
    is_content = adds_noise or is_source
    for index, placement in enumerate(placements):
        original = placement.reference.content if placement and placement.is_result else None
        content = connected[index] if connected else original if continues_pass else None
        if content:
            contents[index], is_content = content, True
            windows[index] = placement.windows[0] if placement else Window()
    if not connected and (is_empty or not is_content):
        validate_missing_content(state, latents, is_empty)
        return LocalizedState(state, [])
    if not state.vae and (source := contents[0].get_source()):
        state = replace(state, vae=source.vae)
    if state.is_layered or not state.content_adapters:
        state = replace(state, content_latent=resample_contents(state, latents, contents, windows))
    may_be_tile = state.expects_tiles and not (is_source or connected or placements[0])
    sources = list(zip(contents, windows, strict=True))
    return LocalizedState(state, [] if is_crop else contents, may_be_tile, sources)


def validate_missing_content(state: BlendState, latents: Tensor, is_empty: bool) -> None:
    """Reject a pass without a content latent, unless no frame needs one."""
    grid = LatentGrid(len(latents), *get_spatial_size(latents))
    state = state if is_empty else replace(state, content_latent=latents)
    if state.content_adapters or not state.compute_max_content_weight(grid):
        return
    if is_empty:
        raise UltraStyleError(
            "λ is above 0, but latent_image is empty and no content adapter is loaded. "
            "Connect the content image's latent, load a content adapter, or set λ to 0."
        )
    raise UltraStyleError(
        "This sampler adds no noise, so latent_image is partly denoised and is not the "
        "content. Connect the content image's latent to content_latent on the DIC node."
    )
