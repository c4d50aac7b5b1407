import torch
from ultrastyle.ops.wasserstein import sample_projections
from ultrastyle.training.losses import diversity_loss, histogram_loss, noise_loss, x0_loss

TEXTURE, OTHER_TEXTURE = torch.randn(2, 1, 4, 64, 64, generator=torch.Generator().manual_seed(0))


def test_the_noise_loss_is_the_error_of_the_predicted_noise():
    target, noise, prediction = torch.randn(3, 4, 8, 8, generator=torch.Generator().manual_seed(0))
    sigma = 3.0
    denoised = target + sigma * noise - sigma * prediction
    expected = (prediction - noise).square().mean()
    assert torch.isclose(noise_loss(denoised, target, sigma), expected)
    assert torch.isclose(x0_loss(denoised, target), sigma**2 * expected)


def test_the_x0_loss_does_not_overflow_in_half_precision():
    assert x0_loss(torch.full((4,), 300.0).half(), torch.zeros(4).half()) == 90_000


def test_the_histogram_loss_prefers_an_unaligned_texture_to_its_mean():
    projections = sample_projections(36, 32, torch.Generator().manual_seed(0))
    same, unaligned, mean = (
        histogram_loss(latent, TEXTURE, projections)
        for latent in (TEXTURE, OTHER_TEXTURE, 0 * TEXTURE)
    )
    assert same == 0
    assert unaligned < mean / 20
    assert x0_loss(OTHER_TEXTURE, TEXTURE) > x0_loss(0 * TEXTURE, TEXTURE)


def test_the_diversity_loss_penalizes_only_excess_repetition():
    repeated = TEXTURE[..., :2, :2].repeat(1, 1, 32, 32)
    assert diversity_loss(repeated, TEXTURE) > 0.9
    assert diversity_loss(TEXTURE, repeated) == diversity_loss(repeated, repeated) == 0
