"""Estimates one denoiser from another, by extrapolating their difference over sigma."""

import math
from typing import NamedTuple

from torch import Tensor

from .inversion import Denoiser

# The estimated denoiser runs whenever sigma has changed by this factor: 7 times in 30 steps.
MAX_SIGMA_RATIO = 1.8


class Difference(NamedTuple):
    log_sigma: float
    value: Tensor
    """Between the v-predictions, whose scale depends little on sigma."""


class DifferenceExtrapolator:
    """For one trajectory of x. The difference is linear in log sigma between evaluations."""

    def __init__(self) -> None:
        self.differences: list[Difference] = []
        """The last two evaluations."""

    def predict_both(
        self, estimated: Denoiser, exact: Denoiser, x: Tensor, sigma: Tensor, sigma_value: float
    ) -> tuple[Tensor, Tensor]:
        """Return both predictions. The difference is from the last prompt of `exact`."""
        log_sigma, v_scale = math.log(sigma_value), sigma_value / math.hypot(1, sigma_value)
        distance = log_sigma - self.differences[-1].log_sigma if self.differences else math.inf
        if abs(distance) >= math.log(MAX_SIGMA_RATIO):
            first, second = estimated(x, sigma), exact(x, sigma)
            difference = Difference(log_sigma, (first - second[-1]) / v_scale)
            self.differences = [*self.differences[-1:], difference]
            return first, second
        previous, last = self.differences[0], self.differences[-1]
        weight = 0 if last is previous else distance / (previous.log_sigma - last.log_sigma)
        second = exact(x, sigma)
        return second[-1].add(last.value.lerp(previous.value, weight), alpha=v_scale), second
