"""DDIM inversion (Song et al., arXiv 2010.02502): the noisy latents that denoise to a given one."""

import bisect
from collections.abc import Callable

import torch
from torch import Tensor

# Maps x [B, C, H, W] and sigma [B] to one predicted clean latent per prompt, [P, B, C, H, W].
Denoiser = Callable[[Tensor, Tensor], Tensor]

# Independent of the sampler's schedule, so that any sampler and any `denoise` reuse an inversion.
INVERSION_SIGMAS = (0.03, *(0.15 * 1.9**index for index in range(8)))


def run_euler_step(x: Tensor, denoised: Tensor, sigma_ratio: float) -> Tensor:
    """`sigma_ratio` is the next sigma over the current one. Above 1, the step inverts."""
    return torch.lerp(denoised, x, sigma_ratio)


def locate_sigma(sigma: float) -> tuple[int, float]:
    """Return the index of the nearest interval of `INVERSION_SIGMAS`, and the position in it."""
    index = bisect.bisect_right(INVERSION_SIGMAS, sigma, 1, len(INVERSION_SIGMAS) - 1) - 1
    low, high = INVERSION_SIGMAS[index : index + 2]
    return index, max((sigma - low) / (high - low), 0)


class Inversion:
    """One latent's trajectory, on the CPU, computed up to the highest sigma requested."""

    def __init__(self, latent: Tensor) -> None:
        self.latent = latent.to("cpu", copy=True)
        self.predictions: list[Tensor] = []
        """The inverting denoiser's, by index in `INVERSION_SIGMAS`."""
        self.noisy_latents = [self.latent]

    @property
    def nbytes(self) -> int:
        """The size of the whole trajectory."""
        return 2 * len(INVERSION_SIGMAS) * self.latent.nbytes

    def predict_denoised(self, denoiser: Denoiser, index: int, device: torch.device) -> Tensor:
        x = self.noisy_latents[index].to(device)
        return denoiser(x, x.new_full((len(x),), INVERSION_SIGMAS[index]))[0].cpu()

    def extend_trajectory(self, denoiser: Denoiser, sigma: float, device: torch.device) -> None:
        """`denoiser` must compute the same function in every call."""
        for index in range(len(self.predictions), locate_sigma(sigma)[0] + 2):
            if index == len(self.noisy_latents):
                ratio = INVERSION_SIGMAS[index] / INVERSION_SIGMAS[index - 1]
                step = run_euler_step(self.noisy_latents[-1], self.predictions[-1], ratio)
                self.noisy_latents.append(step)
            self.predictions.append(self.predict_denoised(denoiser, index, device))

    def get_noisy_latent(self, sigma: float) -> Tensor:
        index, position = locate_sigma(sigma)
        return self.noisy_latents[index].lerp(self.noisy_latents[index + 1], position)


def interpolate_prediction(get_prediction: Callable[[int], Tensor], sigma: float) -> Tensor:
    """`get_prediction` takes an index in `INVERSION_SIGMAS`."""
    index, position = locate_sigma(sigma)
    return get_prediction(index).lerp(get_prediction(index + 1), min(position, 1))
