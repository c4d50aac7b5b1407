"""The paper's blend over analytic denoisers."""

import pytest
import torch
from ultrastyle.sampling.denoiser import (
    BlendDenoiser,
    Branches,
    StyleRegion,
    compute_region_weights,
)
from ultrastyle.sampling.lambda_map import CompiledLambdaMap, ConstantLayer, LatentGrid
from ultrastyle.tests.sampling.gaussian import CONTENT_MEAN, STYLE_MEAN, GaussianDenoiser, X

SIGMA = torch.tensor([2.0])


@pytest.fixture
def content():
    return GaussianDenoiser(CONTENT_MEAN)


@pytest.fixture
def style():
    return GaussianDenoiser(STYLE_MEAN)


def create_denoiser(lambda_value, regions=None):
    lambda_map = CompiledLambdaMap((ConstantLayer(lambda_value),), LatentGrid(1, 16, 16))
    return BlendDenoiser(lambda_map, regions or [StyleRegion(torch.ones(()))], CONTENT_MEAN)


def test_the_paper_blend_interpolates_the_predictions(content, style):
    denoised = create_denoiser(0.3)(Branches([style], content), X, SIGMA)
    expected = 0.8 * (0.3 * CONTENT_MEAN + 0.7 * STYLE_MEAN) + 0.2 * X
    torch.testing.assert_close(denoised[0], expected)


def test_without_a_content_denoiser_the_content_latent_is_blended(style):
    denoised = create_denoiser(0.5)(Branches([style]), X, SIGMA)
    torch.testing.assert_close(denoised, (CONTENT_MEAN + style(X, SIGMA)) / 2)


@pytest.mark.parametrize("lambda_value", [0, 1])
def test_an_endpoint_evaluates_one_branch(content, style, lambda_value):
    denoised = create_denoiser(lambda_value)(Branches([style], content), X, SIGMA)
    assert (len(content.sigmas), len(style.sigmas)) == (lambda_value, 1 - lambda_value)
    assert torch.equal(denoised, (content if lambda_value else style)(X, SIGMA))


def test_later_masks_cover_earlier_masks():
    masks = torch.tensor([1.0, 1, 0, 0]), torch.tensor([0, 0.5, 1, 0])
    weights = [weight.tolist() for weight in compute_region_weights(masks)]
    assert weights == [[1, 0.5, 0, 0], [0, 0.5, 1, 0], [0, 0, 0, 1]]


def test_a_region_without_a_style_is_the_content(style):
    is_left = torch.arange(16) < 8
    regions = [StyleRegion(is_left.float()), StyleRegion(1 - is_left.float(), has_style=False)]
    denoised = create_denoiser(0.5, regions)(Branches([style, style]), X, SIGMA)
    unmasked = create_denoiser(0.5)(Branches([style]), X, SIGMA)
    torch.testing.assert_close(denoised, torch.where(is_left, unmasked, CONTENT_MEAN))
