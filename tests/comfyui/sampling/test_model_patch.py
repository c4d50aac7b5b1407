"""DIC in the built-in samplers and with other built-in nodes."""

import gc

import pytest
import torch
from ultrastyle.comfyui.sampling.lora_switch import LoraLayer
from ultrastyle.config import SPA, SSE
from ultrastyle.errors import UltraStyleError
from ultrastyle.tests.assertions import LEFT_HALF, assert_latents_close, assert_latents_differ


def test_a_builtin_workflow_is_unchanged_after_training_and_blending(
    standard_nodes, model, lora_directory, train, sample
):
    def generate_pixels():
        positive = standard_nodes.encode_prompt("a cat")
        return standard_nodes.decode_latent(
            {"samples": sample(model, "KSampler", positive=positive)}
        )

    expected = generate_pixels()
    blended = sample(standard_nodes.load_adapters(train().adapters))
    assert_latents_differ(blended, sample(model, "KSampler"))
    assert torch.equal(generate_pixels(), expected)


def test_a_failed_pass_leaves_no_hook_on_the_model(model, sample, load_adapters):
    expected, failing_model = sample(model, "KSampler"), load_adapters()
    failing_model.set_model_output_block_patch(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        sample(failing_model)
    assert torch.equal(sample(model, "KSampler"), expected)


def test_the_device_weights_are_freed_without_garbage_collection(sample, load_adapters):
    model = load_adapters()
    gc.collect()
    gc.disable()
    try:
        sample(model, steps=2)
        assert not any(type(item) is LoraLayer for item in gc.get_objects())
    finally:
        gc.enable()


def test_blending_patches_no_weight(model, sample, load_adapters):
    patched = load_adapters()
    sample(patched)
    assert patched.model is model.model
    assert patched.patches_uuid == model.patches_uuid
    assert not patched.backup


def test_ksampler_blends_a_pair_with_the_defaults(sample, load_adapters):
    assert_latents_close(sample(load_adapters(), "KSampler"), sample(load_adapters()))


def test_ksampler_applies_one_style_as_a_lora(
    run_node, model, sample, style_model, trainer_outputs, sample_merged
):
    for latent in (trainer_outputs.latent, run_node("EmptyLatentImage", width=64, height=64)):
        expected = sample_merged(model, trainer_outputs.sse, latent_image=latent)
        assert_latents_close(sample(style_model, "KSampler", latent_image=latent), expected)


def test_without_adapters_the_dic_sampler_equals_ksampler(model, sample):
    assert torch.equal(sample(model), sample(model, "KSampler"))


@pytest.mark.parametrize("name", ["uni_pc", "dpm_2_ancestral", "dpmpp_2m_sde", "heun"])
def test_multi_pass_and_stochastic_samplers_leave_no_state(sample, load_adapters, name):
    model = load_adapters()
    assert torch.equal(sample(model, sampler_name=name), sample(model, sampler_name=name))


def test_split_samplers_equal_one_sampler(run_node, sample, style_model, sampler_inputs):
    lambda_map = run_node("UltraStyleLambdaSchedule")
    inputs = {name: value for name, value in sampler_inputs.items() if name != "seed"}

    def sample_in_halves(**blend):
        model = run_node("UltraStyleDICModel", model=style_model, lambda_map=lambda_map, **blend)
        first = {"noise_seed": 1, "end_at_step": 2, "return_with_leftover_noise": "enable"}
        latent = run_node("KSamplerAdvanced", model=model, **inputs | first)
        second = {"add_noise": "disable", "start_at_step": 2, "latent_image": latent}
        return run_node("KSamplerAdvanced", model=model, **inputs | second)["samples"]

    expected = sample(style_model, lambda_map=lambda_map)
    assert_latents_close(sample_in_halves(content_latent=inputs["latent_image"]), expected)
    assert_latents_close(sample_in_halves(), expected)


def test_an_unknown_noisy_latent_is_rejected_as_the_content(run_node, style_model, sampler_inputs):
    inputs = {name: value for name, value in sampler_inputs.items() if name != "seed"}
    inputs |= {"add_noise": "disable", "start_at_step": 2}
    inputs["latent_image"] = {"samples": torch.randn(1, 4, 12, 12)}
    with pytest.raises(UltraStyleError, match=r"adds no noise.*content_latent"):
        run_node(
            "KSamplerAdvanced", model=run_node("UltraStyleDICModel", model=style_model), **inputs
        )


def test_a_schedule_is_indexed_by_sigma_at_any_denoise(run_node, sample, style_model):
    schedule = {"start_lambda": 1, "end_lambda": 0.4, "start_noise": 3.0, "end_noise": 2.0}
    lambda_map = run_node("UltraStyleLambdaSchedule", **schedule)
    expected = sample(style_model, denoise=0.4, lambda_value=0.4)
    assert_latents_close(sample(style_model, denoise=0.4, lambda_map=lambda_map), expected)
    constant = sample(style_model, lambda_value=0.4)
    assert_latents_differ(sample(style_model, lambda_map=lambda_map), constant)


def test_an_inpainting_mask_preserves_the_unmasked_region(
    run_node, sample, style_model, trainer_outputs, content_latent
):
    latent = run_node("SetLatentNoiseMask", samples=trainer_outputs.latent, mask=1 - LEFT_HALF)
    result = sample(style_model, latent_image=latent)
    assert_latents_close(result[..., :5], content_latent[..., :5])
    assert_latents_differ(result[..., 7:], content_latent[..., 7:])


def test_controlnet_applies_to_both_branches(
    sample, load_adapters, apply_controlnet, trainer_outputs
):
    model, inputs = load_adapters(), apply_controlnet(trainer_outputs.content_image) | {"steps": 1}
    content, style = (
        sample(load_adapters(roles=[role]), "KSampler", **inputs) for role in (SPA, SSE)
    )
    for value in (0, 0.3, 1):
        actual = sample(model, blend="paper", lambda_value=value, **inputs)
        assert_latents_close(actual, style.lerp(content, value))
        assert_latents_differ(actual, sample(model, blend="paper", lambda_value=value, steps=1))
