"""Videos and series: each image of a batch equals that image sampled separately."""

import pytest
import torch
from ultrastyle.config import SPA
from ultrastyle.errors import UltraStyleError
from ultrastyle.ops.image import resize_images
from ultrastyle.tests.assertions import assert_latents_close


@pytest.fixture
def create_video_latent(content_latent):
    return lambda length: {
        "samples": torch.cat([content_latent.roll(index, 3) for index in range(length)])
    }


def test_each_frame_gets_its_latent_mask_lambda_and_controlnet_hint(
    run_node, sample, style_model, create_video_latent, apply_controlnet, trainer_outputs
):
    video, image = create_video_latent(3), trainer_outputs.content_image
    hints = torch.cat([image, 1 - image, image / 2])
    masks = torch.stack([torch.ones(96, 96).tril(offset) for offset in (-30, 0, 30)])
    masked = run_node("UltraStyleLambdaMask", mask=masks)
    lambda_map = run_node(
        "UltraStyleLambdaFrames", keyframes="0: 0.2, 100%: 0.6", lambda_map=masked
    )
    inputs = {"model": style_model, "sampler_name": "euler_ancestral"}
    frames = sample(
        latent_image=video,
        lambda_map=lambda_map,
        batch="frames",
        **inputs,
        **apply_controlnet(hints),
    )
    for index, value in enumerate((0.2, 0.4, 0.6)):
        expected = sample(
            latent_image={"samples": video["samples"][index, None]},
            lambda_map=run_node("UltraStyleLambdaMask", mask=masks[index], background=value),
            **inputs,
            **apply_controlnet(hints[index, None]),
        )
        assert torch.allclose(frames[index], expected[0], atol=0.01)


def test_reused_noise_reduces_flicker(sample, style_model, content_latent):
    grain = torch.randn(3, *content_latent.shape[1:], generator=torch.Generator().manual_seed(0))
    video = {"samples": content_latent + 0.05 * grain}
    reused, independent = (
        sample(style_model, latent_image=video, batch=batch).diff(dim=0).abs().mean()
        for batch in ("frames", "together")
    )
    assert reused < independent / 2


def test_the_unet_batch_size_is_1_for_any_length(model, sample, style_model, create_video_latent):
    sizes, unet = set(), model.model.diffusion_model
    inputs = {"latent_image": create_video_latent(9), "batch": "frames", "steps": 1, "cfg": 1}
    with unet.register_forward_hook(lambda _, arguments, __: sizes.add(len(arguments[0]))):
        assert len(sample(style_model, **inputs)) == 9
    assert sizes == {1}


def test_sampler_custom_returns_every_frame_in_both_outputs(
    run_node, standard_nodes, style_model, create_video_latent
):
    output, denoised_output = standard_nodes.run_sampler(
        run_node("UltraStyleDICModel", model=style_model, batch="frames"),
        "SamplerCustom",
        sampler=run_node("KSamplerSelect", sampler_name="euler"),
        sigmas=run_node("BasicScheduler", model=style_model, scheduler="normal", steps=2),
        latent_image=create_video_latent(3),
    )
    torch.testing.assert_close(output["samples"], denoised_output["samples"], atol=1e-3, rtol=1e-5)


def test_a_content_batch_trains_one_spa_per_image_and_one_sse(
    standard_nodes, lora_directory, train, sample, images, create_video_latent
):
    image = images["content_image"]
    spas, _, _, latent, report = train(content_image=torch.cat([image, 1 - image]))
    assert (report.count("Trained the content"), report.count("the style")) == (2, 1)
    assert train(content_image=1 - image).spa.name == spas[1].name

    def sample_content(adapter, latent=latent):
        model = standard_nodes.load_adapters({SPA: adapter})
        return sample(model, latent_image=latent, lambda_value=1)

    series = sample_content(spas)
    for index, spa in enumerate(spas):
        assert torch.allclose(series[index], sample_content(spa)[index], atol=0.02)
    with pytest.raises(UltraStyleError, match="spa has 2 items for a batch of 3"):
        sample_content(spas, create_video_latent(3))


def test_a_frame_that_is_black_under_its_mask_is_ordinary_input(
    run_node, standard_nodes, sample, style_model, images
):
    image, mask = resize_images(images["content_image"], (128, 128)), torch.zeros(1, 128, 128)
    mask[:, 16:112, 16:112] = 1
    frames = [standard_nodes.encode_image(image * (1 - gain * mask[..., None])) for gain in (0, 1)]
    video = torch.cat([frame["samples"] for frame in frames])
    inputs = {"lambda_map": run_node("UltraStyleLambdaMask", mask=mask), "batch": "frames"}
    result = sample(style_model, latent_image={"samples": video}, steps=1, **inputs)
    assert_latents_close(result[..., 2:14, 2:14], video[..., 2:14, 2:14])


def test_a_late_frame_is_rejected_before_the_first_is_sampled(run_node, model, sample, style_model):
    lambda_map = run_node("UltraStyleLambdaFrames", keyframes="0: 0, 1: 0, 2: 1")
    inputs = {"latent_image": {"samples": torch.zeros(3, 4, 8, 8)}, "batch": "frames"}
    with (
        model.model.diffusion_model.register_forward_hook(lambda *_: pytest.fail("It sampled.")),
        pytest.raises(UltraStyleError, match="latent_image is empty"),
    ):
        sample(style_model, lambda_map=lambda_map, **inputs)
