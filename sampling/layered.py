"""DIC with the `layered` blend, whose branches denoise an inversion of the content.

The sampler's x keeps the sampler's noise, which is replaced in the input of the branches only. So
an ancestral sampler cannot erase the inversion, and λ may differ by pixel and by step.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from torch import Tensor

from ..config import BlendConfig
from .blend import LayeredWeights, blend_layered, compute_layered_weights, replace_noise
from .denoiser import BlendDenoiser, Branches, StyleRegion
from .extrapolation import DifferenceExtrapolator
from .inversion import Inversion, interpolate_prediction, run_euler_step
from .lambda_map import CompiledLambdaMap


class Step(NamedTuple):
    """A sampler may run several passes at one sigma, such as PAG's. They share this state."""

    sigma: float
    weights: LayeredWeights
    is_held: bool
    """Whether the result is the content latent everywhere, so that no branch runs."""
    is_free: bool
    """Whether λ is 0 everywhere, so that only the styles run."""
    latents: list[Tensor]
    """Per region, the content in the colors of the result."""
    noise_free_x: Tensor
    """Euler's solution from the same predictions, without any noise."""
    guided: Tensor | None = None
    """The prediction that the sampler received."""

    def advance_noise_free_x(self, sigma: float) -> Tensor:
        if self.guided is None:
            return self.noise_free_x
        return run_euler_step(self.noise_free_x, self.guided, sigma / self.sigma)


class LayeredDenoiser(BlendDenoiser):
    """Holds the state of one sampling run."""

    def __init__(
        self,
        lambda_map: CompiledLambdaMap,
        regions: Sequence[StyleRegion],
        content_latent: Tensor,
        config: BlendConfig,
        inversions: Sequence[Inversion],
        last_sigma: float,
        initial_latent: Tensor | None = None,
    ) -> None:
        """`inversions` are of the content in each region's palette.

        `initial_latent` is the sampler's first x without its noise. The default is the content.
        """
        super().__init__(lambda_map, regions, content_latent)
        self.config, self.inversions, self.initial_latent = config, inversions, initial_latent
        self.recolored_latents = [item.latent.to(content_latent) for item in inversions]
        # A schedule of one or two steps ends at a high sigma, and must not be held to its end.
        self.sigma_scale = 1 / max(last_sigma, 1)
        self.spa_predictions: dict[tuple[int, int], Tensor] = {}
        """By region index and index in `INVERSION_SIGMAS`."""
        self.extrapolators: dict[Hashable, DifferenceExtrapolator] = defaultdict(
            DifferenceExtrapolator
        )
        """Without SPA, these estimate the base model from the style in most steps."""
        self.step: Step | None = None
        self.pass_index = 0
        """Counts the passes of one step."""

    def __call__(self, branches: Branches, x: Tensor, sigma: Tensor) -> Tensor:
        step = self.begin_step(float(sigma[0]))
        self.pass_index += 1
        content = self.composite_regions(step.latents)
        if step.is_held:
            return content[None]
        return self.composite_regions(
            [
                self.blend_region(branches, index, x, sigma, step, content)
                if region.has_style
                else self.content_latent[None]
                for index, region in enumerate(self.regions)
            ]
        )

    def begin_step(self, sigma: float) -> Step:
        if self.step and self.step.sigma == sigma:
            return self.step
        lambda_map = self.compute_lambda(sigma)
        weights = compute_layered_weights(lambda_map, sigma * self.sigma_scale, self.config)
        is_held = bool((weights.content_latent == 1).all())
        weights = LayeredWeights(*(weight.to(self.content_latent) for weight in weights))
        latents = [
            self.content_latent.lerp(item, weights.palette) for item in self.recolored_latents
        ]
        noise_free_x = self.step.advance_noise_free_x(sigma) if self.step else self.initial_latent
        if noise_free_x is None:
            noise_free_x = self.composite_regions(latents)
        self.step = Step(sigma, weights, is_held, not lambda_map.any(), latents, noise_free_x)
        return self.step

    def end_step(self, guided: Tensor) -> None:
        self.pass_index = 0
        if self.step:
            self.step = self.step._replace(guided=guided)

    def blend_region(
        self, branches: Branches, index: int, x: Tensor, sigma: Tensor, step: Step, content: Tensor
    ) -> Tensor:
        if step.is_free:
            return branches.styles[index](x, sigma)
        inversion, base, spa = self.inversions[index], branches.base, branches.single_content
        assert base
        inversion.extend_trajectory(base, step.sigma, x.device)
        # The offset also converts the result's colors to the palette, where SSE draws its strokes.
        inverted_noise = inversion.get_noisy_latent(step.sigma).to(x) - content
        x = replace_noise(x, step.noise_free_x, inverted_noise, step.weights)

        def get_content_prediction(sigma_index: int) -> Tensor:
            if spa is None:
                return inversion.predictions[sigma_index]
            if (key := (index, sigma_index)) not in self.spa_predictions:
                self.spa_predictions[key] = inversion.predict_denoised(spa, sigma_index, x.device)
            return self.spa_predictions[key]

        base_prediction = interpolate_prediction(inversion.predictions.__getitem__, step.sigma)
        content_prediction = interpolate_prediction(get_content_prediction, step.sigma)
        if branches.content:
            current, style = branches.content(x, sigma), branches.styles[index](x, sigma)
        else:
            extrapolator = self.extrapolators[index, self.pass_index, branches.prompt_indices]
            current, style = extrapolator.predict_both(
                base, branches.styles[index], x, sigma, step.sigma
            )
        content_change = current - content_prediction.to(x)
        return blend_layered(
            step.latents[index], content_change, style, base_prediction.to(x), step.weights
        )
