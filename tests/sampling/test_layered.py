"""The inversion and the layered blend over analytic denoisers."""

from itertools import pairwise

import pytest
import torch
from ultrastyle.config import BlendConfig
from ultrastyle.sampling.denoiser import Branches, StyleRegion
from ultrastyle.sampling.inversion import INVERSION_SIGMAS, Inversion, run_euler_step
from ultrastyle.sampling.lambda_map import CompiledLambdaMap, ConstantLayer, LatentGrid
from ultrastyle.sampling.layered import LayeredDenoiser
from ultrastyle.tests.sampling.gaussian import CONTENT_MEAN, STYLE_MEAN, GaussianDenoiser, X

SIGMAS = [*torch.logspace(1.16, -1.5, 30).tolist(), 0]
CPU, ZERO = torch.device("cpu"), torch.zeros_like(X)


def sample_layered(lambda_value, style_mean, content=CONTENT_MEAN, noise=X, is_ancestral=False):
    lambda_map = CompiledLambdaMap((ConstantLayer(lambda_value),), LatentGrid(1, 16, 16))
    regions, inversions = [StyleRegion(torch.ones(()))], [Inversion(content)]
    denoiser = LayeredDenoiser(lambda_map, regions, content, BlendConfig(), inversions, SIGMAS[-2])
    branches = Branches([GaussianDenoiser(style_mean)], base=GaussianDenoiser(ZERO))
    x, generator = SIGMAS[0] * noise, torch.Generator().manual_seed(1)
    for sigma, next_sigma in pairwise(SIGMAS):
        [denoised] = denoiser(branches, x, torch.tensor([sigma]))
        denoiser.end_step(denoised)
        x = run_euler_step(x, denoised, next_sigma / sigma)
        if is_ancestral:
            x = denoised + next_sigma * torch.randn(x.shape, generator=generator)
    return x


def compute_rms(tensor):
    return float(tensor.square().mean().sqrt())


@pytest.mark.parametrize("sigma", [0.01, 0.5, 3, 14.6])
def test_the_inversion_follows_the_probability_flow(sigma):
    """For N(0, 1), the exact solution is z·√(1 + σ²). Euler's is up to 16% lower."""
    inversion = Inversion(CONTENT_MEAN)
    inversion.extend_trajectory(GaussianDenoiser(ZERO), sigma, CPU)
    expected = CONTENT_MEAN * (1 + sigma**2) ** 0.5
    torch.testing.assert_close(inversion.get_noisy_latent(sigma), expected, rtol=0.16, atol=0)


def test_each_sigma_is_inverted_once_and_only_if_requested():
    inversion, base = Inversion(CONTENT_MEAN), GaussianDenoiser(ZERO)
    for sigma, count in ((0.2, 3), (0.1, 3), (1.5, 6), (100, 9)):
        inversion.extend_trajectory(base, sigma, CPU)
        assert base.sigmas == pytest.approx(INVERSION_SIGMAS[:count])


@pytest.mark.parametrize("is_ancestral", [False, True])
def test_a_style_equal_to_the_base_model_gives_the_content(is_ancestral):
    """What remains is the seed's noise, of amplitude 0.2."""
    result = sample_layered(0.5, ZERO, is_ancestral=is_ancestral)
    assert compute_rms(result - CONTENT_MEAN) < 0.2


def test_the_styles_effect_decreases_with_lambda():
    effects = [
        compute_rms(sample_layered(value, STYLE_MEAN) - sample_layered(value, ZERO))
        for value in (0, 0.25, 0.5, 0.75, 1)
    ]
    assert effects == sorted(effects, reverse=True)
    assert effects[2] > effects[0] / 3
    assert effects[4] == 0


def test_lambda_0_is_free_of_the_content():
    assert torch.equal(sample_layered(0, STYLE_MEAN), sample_layered(0, STYLE_MEAN, content=ZERO))
