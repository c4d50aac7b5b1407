"""The blend against its oracles: the built-in LoRA loader and built-in masked hook LoRAs."""

import pytest
import torch
from ultrastyle.config import SPA, SSE
from ultrastyle.errors import UltraStyleError
from ultrastyle.tests.assertions import LEFT_HALF, assert_latents_close, assert_latents_differ


@pytest.fixture(params=["v_prediction", "eps"])
def base_model(request, run_node, model):
    return run_node("ModelSamplingDiscrete", model=model, sampling=request.param, zsnr=False)


def test_the_endpoints_equal_the_builtin_loader(
    base_model, sample, load_adapters, trainer_outputs, sample_merged
):
    model = load_adapters(base_model)
    content, style = (sample(model, blend="paper", lambda_value=value) for value in (1, 0))
    assert_latents_close(sample(model, blend="layered", lambda_value=0), style)
    assert_latents_close(content, sample_merged(base_model, trainer_outputs.spa))
    assert_latents_close(style, sample_merged(base_model, trainer_outputs.sse))
    assert_latents_differ(content, style)


def test_strength_equals_the_builtin_loaders_strength(
    model, sample, load_adapters, trainer_outputs, sample_merged
):
    actual = sample(load_adapters(strength=0.4), lambda_value=0)
    assert_latents_close(actual, sample_merged(model, trainer_outputs.sse, 0.4))
    assert_latents_differ(actual, sample_merged(model, trainer_outputs.sse))


def test_the_masked_paper_blend_equals_builtin_hook_loras(
    run_node, base_model, sample, load_adapters, trainer_outputs, content_latent, encode_prompt
):
    generator = torch.Generator().manual_seed(0)
    mask = 0.1 + 0.8 * torch.rand(1, *content_latent.shape[-2:], generator=generator)
    mask[:, :3], mask[:, -3:] = 1, 0
    prompts = {"positive": [], "negative": []}
    for role, region in ((SPA, mask), (SSE, 1 - mask)):
        lora_name = f"ultrastyle/{trainer_outputs.adapters[role].name}"
        inputs = {"hooks": run_node("CreateHookLoraModelOnly", lora_name=lora_name), "mask": region}
        conds = encode_prompt("a bird", [role.trigger]), encode_prompt("blurry")
        for name, cond in zip(prompts, conds, strict=True):
            prompts[name] += run_node("ConditioningSetProperties", cond_NEW=cond, **inputs)
    model, lambda_map = load_adapters(base_model), run_node("UltraStyleLambdaMask", mask=mask)
    actual = sample(model, blend="paper", lambda_map=lambda_map)
    assert_latents_close(actual, sample(base_model, "KSampler", **prompts))
    assert_latents_differ(actual, sample(model, blend="paper"))


@pytest.mark.parametrize(("lambda_value", "branch_count"), [(0, 1), (1, 1), (0.5, 2)])
def test_a_branch_with_zero_weight_is_skipped(
    sample, load_adapters, unet_calls, lambda_value, branch_count
):
    sample(load_adapters(), blend="paper", lambda_value=lambda_value, steps=4, cfg=1)
    assert len(unet_calls) == 4 * branch_count


def test_a_nearly_white_mask_skips_the_style(run_node, sample, load_adapters, unet_calls):
    lambda_map = run_node("UltraStyleLambdaMask", mask=torch.full((50, 50), 0.98))
    sample(load_adapters(), blend="paper", lambda_map=lambda_map, steps=4, cfg=1)
    assert len(unet_calls) == 4


def test_an_upstream_lora_applies_to_both_branches(
    run_node, model, sample, load_adapters, trainer_outputs, sample_merged
):
    lora_name = f"ultrastyle/{trainer_outputs.sse.name}"
    model = run_node("LoraLoaderModelOnly", model=model, lora_name=lora_name)
    for adapter, value in zip(trainer_outputs[:2], (1, 0), strict=True):
        actual = sample(load_adapters(model), blend="paper", lambda_value=value)
        assert_latents_close(actual, sample_merged(model, adapter))


def test_without_spa_the_content_is_the_latent(sample, style_model, content_latent):
    assert_latents_close(sample(style_model, lambda_value=1), content_latent)


def test_an_empty_latent_without_spa_is_rejected(sample, style_model):
    with pytest.raises(UltraStyleError, match="latent_image is empty"):
        sample(style_model, latent_image={"samples": torch.zeros(1, 4, 8, 8)})


def test_batches_of_odd_size_preserve_the_content_at_lambda_1(run_node, sample, style_model):
    latents = torch.randn(2, 4, 11, 13, generator=torch.Generator().manual_seed(0))
    lambda_map = run_node("UltraStyleLambdaMask", mask=(torch.arange(104) < 48).expand(88, 104))
    result = sample(style_model, latent_image={"samples": latents}, lambda_map=lambda_map)
    assert_latents_close(result[..., :6], latents[..., :6])
    assert_latents_differ(result[..., 6:], latents[..., 6:])


def test_each_style_fills_its_mask(standard_nodes, sample, train, trainer_outputs, images):
    first, content = trainer_outputs.sse, trainer_outputs.latent["samples"]
    second = train(content_image=None, style_image=images["content_image"]).sse

    def sample_one_step(*styles):
        model = None
        for adapter, mask in styles:
            model = standard_nodes.load_adapters({SSE: adapter}, model, mask=mask)
        return sample(model, blend="paper", steps=1)

    left, right = (sample_one_step((adapter, None)) for adapter in (first, second))
    is_left = torch.arange(12) < 6
    assert_latents_differ(left, right)
    for styles in (
        [(first, LEFT_HALF), (second, None)],
        [(second, None), (first, LEFT_HALF)],
        [(second, LEFT_HALF + 1), (first, LEFT_HALF)],
    ):
        assert_latents_close(sample_one_step(*styles), torch.where(is_left, left, right))
    assert_latents_close(sample_one_step((first, LEFT_HALF)), torch.where(is_left, left, content))


def patch_cross_attention(query, key, value, options):
    """Reads the batch axis as cond and uncond, as IPAdapter does."""
    groups = options["cond_or_uncond"]
    assert len(query) == len(groups)
    return query, key, value + torch.tensor(groups).to(value).view(-1, 1, 1)


@pytest.mark.parametrize("feature", ["FreeU", "IPAdapter", "area", "mask", "CFG 1"])
def test_other_nodes_apply_to_both_branches(
    run_node, model, encode_prompt, trainer_outputs, sample, sample_merged, load_adapters, feature
):
    model, inputs = model.clone(), {"steps": 1, "cfg": 1.0 if feature == "CFG 1" else 3.0}
    if feature == "FreeU":
        model = run_node("FreeU_V2", model=model)
    if feature == "IPAdapter":
        model.set_model_attn2_patch(patch_cross_attention)

    def build_prompt(*triggers):
        bird, cat = (encode_prompt(text, triggers) for text in ("a bird", "a cat"))
        if feature == "area":
            return bird + run_node("ConditioningSetArea", conditioning=cat, width=64, height=64)
        if feature == "mask":
            return bird + run_node("ConditioningSetMask", conditioning=cat, mask=LEFT_HALF)
        return bird

    content, style = (
        sample_merged(model, adapter, positive=build_prompt(role.trigger), **inputs)
        for role, adapter in trainer_outputs.adapters.items()
    )
    # The result of a single step is its prediction, so it is linear in λ.
    for value in (0, 0.3, 1):
        blend = {"blend": "paper", "lambda_value": value, "positive": build_prompt()}
        actual = sample(load_adapters(model), **blend, **inputs)
        assert_latents_close(actual, style.lerp(content, value))


def test_outside_a_style_mask_is_the_content_at_lambda_0(sample, load_adapters, content_latent):
    result = sample(load_adapters(roles=[SSE], mask=LEFT_HALF), lambda_value=0)
    assert_latents_close(result[..., 6:], content_latent[..., 6:])


def test_without_content_the_base_model_fills_the_outside_of_a_style_mask(
    model, sample, load_adapters
):
    inputs = {"latent_image": {"samples": torch.zeros(1, 4, 12, 12)}, "steps": 1}
    masked, expected = load_adapters(roles=[SSE], mask=LEFT_HALF), sample(model, **inputs)
    for actual in (sample(masked, "KSampler", **inputs), sample(masked, lambda_value=0, **inputs)):
        assert_latents_close(actual[..., 6:], expected[..., 6:])


def test_strength_0_removes_the_weights_the_trigger_and_the_palette(model, sample, load_adapters):
    for role in (SPA, SSE):
        actual = sample(load_adapters(roles=[role], strength=0), "KSampler")
        assert_latents_close(actual, sample(model, "KSampler"))
    for strength in (0, 1e-5):
        style_model = load_adapters(roles=[SSE], strength=strength)
        assert_latents_close(sample(style_model, colour=1), sample(style_model, colour=0))
