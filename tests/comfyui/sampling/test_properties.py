"""Seeded properties of DIC, through the real samplers and guidance nodes."""

import random
from types import SimpleNamespace

import comfy.samplers
import pytest
import torch
from torch.nn.functional import interpolate
from ultrastyle.config import SPA, SSE
from ultrastyle.tests.assertions import TOLERANCE, assert_latents_close, assert_latents_differ

LATENT_SIDE = 12
GUIDANCE_NODES = {
    "PerturbedAttentionGuidance": {},
    "SelfAttentionGuidance": {},
    "RescaleCFG": {},
    "CFGNorm": {},
    "CFGZeroStar": {},
    "APG": {},
    "TCFG": {},
    "FreSca": {},
    "Mahiro": {},
    "Epsilon Scaling": {"scaling_factor": 1.2},
    "TemporalScoreRescaling": {},
}
# dpm_adaptive chooses its own step count, which is hundreds.
SAMPLER_NAMES = [name for name in comfy.samplers.KSampler.SAMPLERS if name != "dpm_adaptive"]
ROLE_SETS = pytest.mark.parametrize("roles", [(SSE,), (SPA, SSE)], ids=["latent", "spa"])


def create_mask(seed):
    """Returns random blocks of 2×2 latent pixels, half of them white."""
    order = torch.randperm(36, generator=torch.Generator().manual_seed(seed))
    return interpolate((order < 18).float().view(1, 1, 6, 6), scale_factor=2)[0]


def measure_distance(actual, expected):
    return float((actual - expected).square().mean().sqrt() / expected.std())


@pytest.fixture
def create_layout(run_node, load_adapters):
    """Returns a random model and blend, and the latent pixels that must equal the content."""

    def sample_layout(seed):
        rng, masks = random.Random(seed), [create_mask(3 * seed + index) for index in range(3)]
        model, is_styled = None, torch.zeros_like(masks[0])
        for mask in rng.choice([[None], masks[:1], masks[:2], [masks[0], None]]):
            model = load_adapters(model, roles=[SSE], mask=mask)
            is_styled = is_styled + (1 if mask is None else mask)
        background = rng.choice([0, 0.3, 0.6])
        inputs = {
            "lambda_map": run_node("UltraStyleLambdaMask", mask=masks[2], background=background),
            "blend": rng.choice(["layered", "paper"]),
            "colour": rng.random(),
        }
        return model, inputs, ((masks[2] == 1) | (is_styled == 0))[0]

    return sample_layout


def assert_preserves_content(result, content_latent, is_preserved):
    assert_latents_close(result[..., is_preserved], content_latent[..., is_preserved])
    assert_latents_differ(result[..., ~is_preserved], content_latent[..., ~is_preserved])


@pytest.mark.filterwarnings("ignore:Should have t")
@pytest.mark.parametrize("name", SAMPLER_NAMES)
def test_lambda_1_is_the_content_with_any_sampler(sample, create_layout, content_latent, name):
    model, inputs, is_preserved = create_layout(SAMPLER_NAMES.index(name))
    result = sample(model, sampler_name=name, steps=3, cfg=1.5, **inputs)
    assert_preserves_content(result, content_latent, is_preserved)


@pytest.mark.parametrize("node_id", GUIDANCE_NODES)
def test_lambda_1_is_the_content_with_any_guidance_patch(
    run_node, sample, create_layout, content_latent, node_id
):
    model, inputs, is_preserved = create_layout(100 + [*GUIDANCE_NODES].index(node_id))
    model = run_node(node_id, model=model, **GUIDANCE_NODES[node_id])
    assert_preserves_content(sample(model, steps=2, **inputs), content_latent, is_preserved)
    assert_latents_close(sample(model, steps=2, lambda_value=1), content_latent)
    nearly_content = sample(model, steps=2, lambda_value=0.999)
    assert measure_distance(nearly_content, content_latent) < 0.02


def test_sag_gets_the_negative_pass_of_a_branch_at_cfg_1(run_node, load_adapters, sample_guided):
    model = run_node("SelfAttentionGuidance", model=load_adapters())
    actual, expected = (
        sample_guided(model, lambda_value=1, content_cfg=cfg) for cfg in (1, 1.00001)
    )
    assert_latents_close(actual, expected)


@ROLE_SETS
@pytest.mark.parametrize("blend", ["layered", "paper"])
@pytest.mark.parametrize("mask", [None, create_mask(0)], ids=["whole", "masked"])
def test_the_result_is_continuous_at_both_ends(sample, load_adapters, roles, blend, mask):
    model = load_adapters(load_adapters(roles=roles[:-1]), roles=[SSE], mask=mask)
    for end, near_end in ((0, 1e-4), (1, 1 - 1e-4)):
        expected, actual = (
            sample(model, blend=blend, colour=0.5, lambda_value=value, steps=3, cfg=1.0)
            for value in (end, near_end)
        )
        assert measure_distance(actual, expected) < 10 * TOLERANCE


@ROLE_SETS
def test_frames_and_together_agree_given_the_same_noise(
    run_node, load_adapters, sampler_inputs, content_latent, roles
):
    noise = torch.randn(content_latent.shape, generator=torch.Generator().manual_seed(0))
    video = torch.cat([content_latent, content_latent.flip(3), content_latent.roll(3, 2)])
    masks = torch.cat([create_mask(seed) for seed in range(3)])
    lambda_map = run_node("UltraStyleLambdaMask", mask=masks, foreground=0.8)
    lambda_map = run_node("UltraStyleLambdaFrames", keyframes="0: 0, 2: 0.5", lambda_map=lambda_map)

    def sample_video(batch):
        model = load_adapters(roles=roles)
        model = run_node("UltraStyleDICModel", model=model, lambda_map=lambda_map, batch=batch)
        return run_node(
            "SamplerCustomAdvanced",
            noise=SimpleNamespace(seed=0, generate_noise=lambda _: noise.expand_as(video)),
            guider=run_node("BasicGuider", model=model, conditioning=sampler_inputs["positive"]),
            sampler=run_node("KSamplerSelect", sampler_name="euler"),
            sigmas=run_node("BasicScheduler", model=model, scheduler="normal", steps=3),
            latent_image={"samples": video},
        )[0]["samples"]

    assert_latents_close(sample_video("frames"), sample_video("together"))


@ROLE_SETS
@pytest.mark.parametrize("lambda_value", [0.4, 0.7])
def test_a_repeated_pass_gives_the_same_prediction(sample, load_adapters, roles, lambda_value):
    pairs = []

    def repeat_pass(arguments):
        model, conds = arguments["model"], [arguments["cond"], arguments["uncond"]]
        x, sigma, options = (arguments[key] for key in ("input", "sigma", "model_options"))
        comfy.samplers.calc_cond_batch(model, conds[::-1], -x, sigma, options)
        repeated, _ = comfy.samplers.calc_cond_batch(model, conds, x, sigma, options.copy())
        pairs.append((repeated, arguments["cond_denoised"]))
        return arguments["denoised"]

    model, inputs = load_adapters(roles=roles), {"lambda_value": lambda_value, "colour": 0.5}
    expected = sample(model, **inputs)
    model.set_model_sampler_post_cfg_function(repeat_pass)
    assert_latents_close(sample(model, **inputs), expected)
    assert len(pairs) == 4
    for repeated, first in pairs:
        assert_latents_close(repeated, first)


@pytest.mark.parametrize("lambda_value", [0.5, 0.7])
def test_pag_moves_the_blend_no_more_than_it_moves_one_branch(
    run_node, sample, load_adapters, lambda_value
):
    model = load_adapters()
    guided = run_node("PerturbedAttentionGuidance", model=model)
    content, style, blend = (
        measure_distance(sample(guided, lambda_value=value), sample(model, lambda_value=value))
        for value in (1, 0, lambda_value)
    )
    assert blend < 2 * max(content, style) + TOLERANCE
