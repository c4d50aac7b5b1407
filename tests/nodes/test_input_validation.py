"""Unusual and invalid images and masks, through the nodes."""

import shutil

import pytest
import torch
from ultrastyle.cli.demo import DEMO_CONTENT
from ultrastyle.errors import UltraStyleError
from ultrastyle.ops.image import resize_images
from ultrastyle.tests.assertions import LEFT_HALF, assert_latents_close


@pytest.fixture
def sample_masked(run_node, sample, style_model):
    def run_sampler(mask, **inputs):
        lambda_map = run_node("UltraStyleLambdaMask", mask=mask)
        return sample(style_model, lambda_map=lambda_map, steps=2, **inputs)

    return run_sampler


def test_the_mask_of_an_image_without_alpha_is_rejected(executor, run_node):
    shutil.copy(DEMO_CONTENT, executor.input_directory)
    _, mask = run_node("LoadImage", image=DEMO_CONTENT.name)
    with pytest.raises(UltraStyleError, match=r"mask is empty.*MaskEditor"):
        run_node("UltraStyleLambdaMask", mask=mask)


def test_noisy_upscaled_and_unbatched_masks_equal_a_binary_mask(sample_masked):
    expected = sample_masked(LEFT_HALF)
    upscaled = LEFT_HALF.repeat_interleave(3, 1).repeat_interleave(3, 2)
    for mask in (0.004 + 0.976 * LEFT_HALF, upscaled, LEFT_HALF[0]):
        assert_latents_close(sample_masked(mask), expected)


def test_one_mask_broadcasts_and_a_mismatched_mask_is_rejected(sample_masked, content_latent):
    batch = {"samples": content_latent.repeat(8, 1, 1, 1)}
    result = sample_masked(LEFT_HALF, latent_image=batch)
    assert_latents_close(result[..., :6], batch["samples"][..., :6])
    with pytest.raises(UltraStyleError, match="mask has 5 items for a batch of 8"):
        sample_masked(LEFT_HALF.expand(5, -1, -1), latent_image=batch)
    with pytest.raises(UltraStyleError, match="96×40 and the image is 96×96"):
        sample_masked(LEFT_HALF[:, :40])


@pytest.mark.parametrize(("width", "height"), [(1001, 667), (4000, 3000), (300, 300), (2400, 400)])
def test_any_size_is_resized_undistorted_and_aligned_with_its_mask(
    train, sample_masked, width, height
):
    side, mask = min(width, height) // 2, torch.zeros(1, height, width)
    mask[:, (height - side) // 2 :, (width - side) // 2 :][:, :side, :side] = 1
    outputs = train({"spa_steps": 1}, content_image=0.2 + 0.6 * mask[..., None], style_image=None)
    square, latent = outputs.content_image[0, ..., 0] > 0.5, outputs.latent
    assert abs(square.any(0).sum() - square.any(1).sum()) <= 1
    assert not any(side % 32 for side in square.shape)
    is_preserved = (sample_masked(mask, latent_image=latent) - latent["samples"]).abs().amax(
        1
    ) < 1e-3
    assert is_preserved.any()
    assert square[4::8, 4::8][is_preserved[0]].all()


def test_transparent_pixels_are_not_learned(run_node, images, lora_directory, train):
    image = resize_images(images["style_image"], (96, 96))
    black, flipped = (
        run_node(
            "JoinImageWithAlpha",
            image=image.where(LEFT_HALF[..., None] == 0, fill),
            alpha=LEFT_HALF,
        )
        for fill in (0, image.flip(1))
    )
    outputs = train(content_image=black, style_image=black)
    assert (outputs.content_image[:, :, :48] > 0.999).all()
    assert train(content_image=flipped, style_image=flipped).report.count("Reused") == 2
    # A white or black left half would move the mean by more than 0.15.
    opaque_mean = image[:, :, 48:].mean((0, 1, 2))
    torch.testing.assert_close(outputs.sse.palette.mean(0), opaque_mean, atol=0.03, rtol=0)
    with pytest.raises(UltraStyleError, match="style_image is fully transparent"):
        train(style_image=run_node("JoinImageWithAlpha", image=image, alpha=torch.ones(1, 8, 8)))


def test_inputs_beyond_the_limits_are_rejected(train, sample, style_model):
    pixel = torch.zeros(1, 1, 1, 3)
    for train_spa in (True, False):
        with pytest.raises(UltraStyleError, match="content_image has 10001 images; the limit"):
            train(content_image=pixel.expand(10_001, 64, 64, 3), train_spa=train_spa)
    with pytest.raises(UltraStyleError, match="style_image is 20000×20000; the limit"):
        train(style_image=pixel.expand(1, 20_000, 20_000, 3))
    with pytest.raises(UltraStyleError, match="latent_image is 8800×8800; the limit"):
        sample(style_model, latent_image={"samples": torch.ones(1, 4, 1100, 1100)})


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"style_subject_mask": torch.ones(1, 8, 8)}, "covers all of style_image"),
        ({"style_subject_mask": LEFT_HALF.repeat(2, 1, 1)}, "has 2 items for a batch of 1"),
        ({"style_subject_mask_3": LEFT_HALF}, "but style_image_3 is not"),
        ({"content_image": None, "style_image": None}, "no image to train on"),
        (
            {"overrides": {"coupled": True}, "content_image": torch.ones(2, 64, 64, 3)},
            "batch of 2.*Turn off coupled",
        ),
    ],
)
def test_invalid_trainer_inputs_are_rejected(train, inputs, message):
    with pytest.raises(UltraStyleError, match=message):
        train(**inputs)
