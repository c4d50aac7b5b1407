import pytest
import torch
from ultrastyle.config import BlendConfig
from ultrastyle.sampling.blend import blend_layered, blend_linear, compute_layered_weights

LATENT, CHANGE, BASE, POSITIVE, NEGATIVE = torch.randn(
    5, 1, 4, 8, 8, generator=torch.Generator().manual_seed(0)
)


def test_the_linear_blend_is_the_papers_formula():
    blended = blend_linear(LATENT, POSITIVE, torch.tensor(0.3))
    torch.testing.assert_close(blended, 0.3 * LATENT + 0.7 * POSITIVE)


@pytest.mark.parametrize("sigma", [0.002, 14.6, 4500.0])
@pytest.mark.parametrize("detail_size", [0.001, 0.05])
def test_a_binary_map_selects_content_or_style_exactly(sigma, detail_size):
    mask = torch.ones(8, 8).tril()
    weights = compute_layered_weights(mask, sigma, BlendConfig(detail_size=detail_size))
    blended = blend_layered(LATENT, CHANGE, POSITIVE, BASE, weights)
    assert torch.equal(blended, torch.where(mask == 1, LATENT, POSITIVE))


def test_the_mixed_noise_has_unit_variance():
    weights = compute_layered_weights(torch.linspace(0, 1, 11), 1, BlendConfig())
    torch.testing.assert_close(weights.seed_noise**2 + weights.inverted_noise**2, torch.ones(11))
    assert weights.seed_noise[[0, 5, 10]].tolist() == pytest.approx([1, 0.2, 0], abs=0.01)


@pytest.mark.parametrize(("detail_size", "sigmas"), [(0.008, (3, 6)), (0.002, (0.75, 1.5))])
def test_detail_size_scales_the_sigma_above_which_the_content_is_held(detail_size, sigmas):
    config = BlendConfig(detail_size=detail_size)
    weights = [compute_layered_weights(torch.tensor(0.5), sigma, config) for sigma in sigmas]
    assert [float(item.content_latent) for item in weights] == pytest.approx([0, 1])


def test_the_layered_blend_commutes_with_cfg():
    weights = compute_layered_weights(torch.tensor(0.5), 4, BlendConfig())
    positive, negative, guided = (
        blend_layered(LATENT, CHANGE, style, BASE, weights)
        for style in (POSITIVE, NEGATIVE, NEGATIVE.lerp(POSITIVE, 5))
    )
    torch.testing.assert_close(negative.lerp(positive, 5), guided)
