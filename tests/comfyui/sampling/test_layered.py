"""The layered blend through the nodes: its cost, its cache and its sources of content."""

import pytest
import torch
from ultrastyle.comfyui import cache
from ultrastyle.config import SPA, SSE
from ultrastyle.sampling import extrapolation
from ultrastyle.tests.assertions import LEFT_HALF, assert_latents_close, assert_latents_differ

# At the default λ, 25 of 30 steps are below the sigma that holds the content.
ACTIVE_STEP_COUNT, INVERSION_STEP_COUNT = 25, 8


def measure_distance(actual, expected):
    return float((actual - expected).square().mean().sqrt() / expected.std())


@pytest.mark.parametrize(
    ("roles", "content_count"),
    [((SSE,), 7), ((SPA, SSE), ACTIVE_STEP_COUNT + INVERSION_STEP_COUNT)],
)
def test_the_pass_count(sample, load_adapters, unet_calls, roles, content_count):
    sample(load_adapters(roles=roles), steps=30, cfg=1)
    assert len(unet_calls) == ACTIVE_STEP_COUNT + INVERSION_STEP_COUNT + content_count


@pytest.mark.parametrize("name", ["euler", "dpmpp_2m_sde", "heun", "PerturbedAttentionGuidance"])
def test_the_extrapolated_base_model_is_close_to_the_evaluated_one(
    run_node, sample, style_model, monkeypatch, name
):
    """The control evaluates it once, and then holds the difference."""
    inputs = {"steps": 20, "sampler_name": name}
    if name[0].isupper():
        style_model, inputs = run_node(name, model=style_model), {"steps": 20}

    def sample_at_ratio(ratio):
        monkeypatch.setattr(extrapolation, "MAX_SIGMA_RATIO", ratio)
        return sample(style_model, **inputs)

    actual, expected, control = map(sample_at_ratio, (extrapolation.MAX_SIGMA_RATIO, 1, 1e6))
    assert measure_distance(actual, expected) < measure_distance(control, expected) / 3


@pytest.mark.parametrize(("lambda_value", "expected"), [(0, 4), (1, 0)])
def test_an_endpoint_needs_no_inversion(sample, load_adapters, unet_calls, lambda_value, expected):
    sample(load_adapters(), lambda_value=lambda_value, cfg=1)
    assert len(unet_calls) == expected


def test_the_inversion_is_reused_across_lambda_masks_seeds_and_prompts(
    run_node, sample, load_adapters, encode_prompt, unet_calls
):
    def count_passes(mask=None, **inputs):
        unet_calls.clear()
        sample(load_adapters(roles=[SSE], mask=mask), steps=1, cfg=1, **inputs)
        return len(unet_calls)

    assert count_passes() == 2 + 9
    lambda_map = run_node("UltraStyleLambdaMask", mask=LEFT_HALF, background=0.3)
    changes = {
        "lambda_value": 0.6,
        "lambda_map": lambda_map,
        "mask": LEFT_HALF,
        "seed": 2,
        "colour": 0.5,
        "positive": encode_prompt("a cat"),
    }
    assert {count_passes(**{name: value}) for name, value in changes.items()} == {2}


@pytest.mark.parametrize("node_id", ["FreeU_V2", "ModelSamplingDiscrete", "LoraLoaderModelOnly"])
def test_another_model_does_not_reuse_the_inversion(
    run_node, sample, style_model, trainer_outputs, node_id
):
    lora = {"lora_name": f"ultrastyle/{trainer_outputs.spa.name}"} if "Lora" in node_id else {}
    patched = run_node(node_id, model=style_model, **lora)
    cache.CACHE.entries.clear()
    expected = sample(patched)
    cache.CACHE.entries.clear()
    sample(style_model)
    assert_latents_close(sample(patched), expected)


def test_the_cache_evicts_the_least_recently_used_entry(monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTE_COUNT", 80)
    lru_cache = cache.LruCache()
    for key in "abac":
        lru_cache.get_or_compute(key, lambda: torch.zeros(10))
    assert list(lru_cache.entries) == ["a", "c"]


@pytest.mark.parametrize("name", ["euler_ancestral", "dpmpp_2m_sde", "heun", "lcm", "euler_cfg_pp"])
def test_every_kind_of_sampler_keeps_the_content(sample, style_model, content_latent, name):
    inputs = {"steps": 8, "cfg": 1.0, "colour": 0.0}
    euler, other, free = (
        measure_distance(sample(style_model, **inputs | changes), content_latent)
        for changes in ({}, {"sampler_name": name}, {"lambda_value": 0})
    )
    assert other < 1.5 * euler < free


def test_the_seed_varies_the_result_less_at_a_higher_lambda(sample, style_model):
    free, default, near_content = (
        measure_distance(*(sample(style_model, lambda_value=value, seed=seed) for seed in (1, 2)))
        for value in (0, 0.5, 0.8)
    )
    assert free > default > 0.05 > near_content


def test_lambda_0_is_free_of_the_content(run_node, sample, style_model, trainer_outputs):
    inputs = {"latent_image": run_node("EmptyLatentImage", width=96, height=96), "lambda_value": 0}
    actual = sample(style_model, content_latent=trainer_outputs.latent, **inputs)
    assert_latents_close(actual, sample(style_model, **inputs))


def test_a_single_step_is_styled(sample, style_model, content_latent):
    assert_latents_differ(sample(style_model, steps=1, colour=0), content_latent)


def test_a_schedule_without_steps_returns_the_noised_latent(
    run_node, standard_nodes, model, style_model, trainer_outputs
):
    inputs = {"sigmas": torch.tensor([2.0]), "latent_image": trainer_outputs.latent}
    inputs["sampler"] = run_node("KSamplerSelect", sampler_name="euler")
    actual, expected = (
        standard_nodes.run_sampler(item, "SamplerCustom", **inputs)[0]["samples"]
        for item in (run_node("UltraStyleDICModel", model=style_model), model)
    )
    assert_latents_close(actual, expected)


def test_a_lower_denoise_stays_closer_to_the_content(sample, style_model, content_latent):
    distances = [
        measure_distance(sample(style_model, denoise=value), content_latent)
        for value in (0.1, 0.4, 1.0)
    ]
    assert distances == sorted(distances)


def test_each_style_keeps_its_result_away_from_the_border(
    standard_nodes, sample, style_model, images
):
    reference = {"image": images["content_image"].flip(-1)}
    left, right = sample(standard_nodes.add_reference(**reference)), sample(style_model)
    actual = sample(standard_nodes.add_reference(model=style_model, mask=LEFT_HALF, **reference))
    for columns, expected, other in ((slice(4), left, right), (slice(8, None), right, left)):
        distance, control = (
            measure_distance(actual[..., columns], item[..., columns]) for item in (expected, other)
        )
        assert distance < control / 3


def test_with_spa_lambda_1_is_the_content_latent(sample, load_adapters, content_latent):
    assert_latents_close(sample(load_adapters(), lambda_value=1), content_latent)


def test_spa_generates_the_content_of_an_empty_latent(
    run_node, sample, load_adapters, trainer_outputs
):
    model, latent = load_adapters(), run_node("EmptyLatentImage", width=128, height=64)
    generated = {"samples": sample(model, latent_image=latent, blend="paper", lambda_value=1)}
    expected = sample(model, latent_image=latent, content_latent=generated)
    assert_latents_close(sample(model, latent_image=latent), expected)
    # A content latent of another aspect ratio cannot be inverted.
    actual = sample(model, latent_image=latent, content_latent=trainer_outputs.latent)
    assert_latents_close(actual, expected)


def test_any_source_of_a_vae_gives_about_the_same_colors(
    standard_nodes, sample, style_model, content_latent
):
    def measure_mean_color(**inputs):
        latent = {"samples": sample(style_model, **inputs)}
        return standard_nodes.decode_latent(latent).mean((0, 1, 2))

    expected, inputs = measure_mean_color(), {"latent_image": {"samples": content_latent.clone()}}
    shift = (expected - measure_mean_color(colour=0)).norm()
    assert (measure_mean_color(vae=standard_nodes.vae, **inputs) - expected).norm() < shift / 5
    assert (measure_mean_color(**inputs) - expected).norm() < shift / 2
