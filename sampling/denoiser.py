"""DIC, the decoupled inference controller, over denoisers that are callables of `(x, sigma)`."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .blend import blend_linear
from .inversion import Denoiser
from .lambda_map import CompiledLambdaMap, apply_screen_blend


class StyleRegion(NamedTuple):
    weight: Tensor
    has_style: bool = True
    """False for the area that no style mask covers, which is the content at every λ."""


class Branches(NamedTuple):
    """The denoisers of one pass."""

    styles: Sequence[Denoiser]
    """One per region."""
    content: Denoiser | None = None
    """SPA, if it is loaded."""
    single_content: Denoiser | None = None
    """SPA with its positive prompt alone."""
    base: Denoiser | None = None
    """The base model without a prompt."""
    prompt_indices: tuple[int, ...] = ()
    """Which of the sampler's prompts the pass has. A guider may drop CFG in some steps."""


def compute_region_weights(masks: Sequence[Tensor]) -> list[Tensor]:
    """Return each mask's visible part, later masks on top, followed by the uncovered remainder."""
    weights, remainder = [], torch.ones(())
    for mask in reversed(masks):
        weights.append(remainder * mask)
        remainder = remainder * (1 - mask)
    return [*reversed(weights), remainder]


class BlendDenoiser:
    """The `paper` blend of a content branch with one style branch per region.

    Without SPA, the content latent is the content prediction for every prompt.
    """

    def __init__(
        self, lambda_map: CompiledLambdaMap, regions: Sequence[StyleRegion], content_latent: Tensor
    ) -> None:
        self.compute_lambda = lambda_map
        self.regions = regions
        self.content_latent = content_latent

    def __call__(self, branches: Branches, x: Tensor, sigma: Tensor) -> Tensor:
        # λ is inspected on the CPU, before it is copied to the device.
        lambda_map = self.get_lambda_map(sigma)
        if not lambda_map.any() and all(region.has_style for region in self.regions):
            return self.composite_regions([style(x, sigma) for style in branches.styles])
        content = branches.content(x, sigma) if branches.content else self.content_latent[None]
        if (lambda_map == 1).all():
            return content
        lambda_map = lambda_map.to(x)
        return self.composite_regions(
            [
                blend_linear(content, style(x, sigma), lambda_map) if region.has_style else content
                for region, style in zip(self.regions, branches.styles, strict=True)
            ]
        )

    def get_lambda_map(self, sigma: Tensor) -> Tensor:
        # Reading sigma synchronizes with the device.
        is_constant = not self.compute_lambda.depends_on_sigma
        return self.compute_lambda(math.inf if is_constant else float(sigma[0]))

    def compute_content_weight(self, sigma: Tensor) -> Tensor:
        """Return λ, raised to 1 where no style applies."""
        weights = (region.weight for region in self.regions if not region.has_style)
        lambda_map = self.get_lambda_map(sigma).to(self.content_latent)
        return apply_screen_blend(lambda_map, next(weights, 0))

    def composite_regions(self, tensors: Sequence[Tensor]) -> Tensor:
        if len(tensors) == 1:
            return tensors[0]
        pairs = zip(self.regions, tensors, strict=True)
        return functools.reduce(torch.add, (region.weight * tensor for region, tensor in pairs))
