import math
from itertools import pairwise

import pytest
import torch
from ultrastyle.sampling.extrapolation import MAX_SIGMA_RATIO, DifferenceExtrapolator
from ultrastyle.tests.sampling.gaussian import CONTENT_MEAN, STYLE_MEAN, GaussianDenoiser, X

SIGMAS = torch.logspace(0.8, -1, 25).tolist()


def estimate_predictions(estimated, exact, sigmas):
    extrapolator = DifferenceExtrapolator()
    return [
        extrapolator.predict_both(estimated, exact, X, torch.tensor([sigma]), sigma)[0]
        for sigma in sigmas
    ]


def test_a_v_difference_that_is_linear_in_log_sigma_is_exact_after_two_evaluations():
    exact = GaussianDenoiser(STYLE_MEAN)

    def predict_shifted(x, sigma):
        return exact(x, sigma) + sigma / math.hypot(1, sigma) * (CONTENT_MEAN + sigma.log() * X)

    errors = [
        float((actual - predict_shifted(X, torch.tensor([sigma]))).abs().max())
        for actual, sigma in zip(
            estimate_predictions(predict_shifted, exact, SIGMAS), SIGMAS, strict=True
        )
    ]
    assert max(errors[4:]) < 1e-5 < min(errors[1:4])


@pytest.mark.parametrize(
    ("sigmas", "count"), [(SIGMAS, 7), (SIGMAS[::-1], 7), ([8, 4, 2, 1], 4), ([1, 1, 1], 1)]
)
def test_the_estimated_denoiser_runs_once_per_sigma_ratio(sigmas, count):
    estimated, exact = GaussianDenoiser(CONTENT_MEAN), GaussianDenoiser(STYLE_MEAN)
    estimate_predictions(estimated, exact, sigmas)
    assert (len(estimated.sigmas), len(exact.sigmas)) == (count, len(sigmas))
    assert all(max(a / b, b / a) >= MAX_SIGMA_RATIO for a, b in pairwise(estimated.sigmas))


def test_the_estimate_does_not_depend_on_the_positive_prompt():
    """So the blend stays affine in the prompts' predictions, and CFG is exact in every step."""
    base, style = GaussianDenoiser(CONTENT_MEAN), GaussianDenoiser(STYLE_MEAN)

    def predict_pair(x, sigma):
        return torch.cat([style(x, sigma) + sigma.sin(), style(x, sigma)])

    actual, expected = (estimate_predictions(base, item, SIGMAS) for item in (predict_pair, style))
    assert all(map(torch.equal, actual, expected))
