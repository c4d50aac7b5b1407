"""The DIC nodes agree with each other, and their color input works."""

from dataclasses import replace

import pytest
import torch
from ultrastyle.config import SPA, SSE
from ultrastyle.errors import UltraStyleError
from ultrastyle.tests.assertions import assert_latents_close


@pytest.mark.parametrize("roles", [(SSE,), (SPA, SSE)], ids=["latent", "spa"])
def test_the_model_and_the_guider_equal_the_sampler(
    run_node, sample, sample_guided, load_adapters, roles
):
    model, blend = load_adapters(roles=roles), {"lambda_value": 0.6, "colour": 0.5}
    expected, patched = sample(model, **blend), run_node("UltraStyleDICModel", model=model, **blend)
    assert_latents_close(sample(patched, "KSampler"), expected)
    # Without the guider, the layered blend runs SPA at CFG 1.
    assert_latents_close(sample_guided(model, content_cfg=1.0, **blend), expected)


@pytest.mark.parametrize(("content_cfg", "style_cfg"), [(1.0, 4.0), (4.0, 2.0), (1.0, 1.0)])
def test_each_branch_gets_its_prompt_and_cfg(
    sample, sample_guided, load_adapters, encode_prompt, content_cfg, style_cfg
):
    model, cat = load_adapters(), encode_prompt("a cat")
    inputs = {"content_cfg": content_cfg, "style_cfg": style_cfg, "content_positive": cat}
    inputs["blend"] = "paper"
    content, style = (sample_guided(model, lambda_value=value, **inputs) for value in (1, 0))
    expected = sample(model, blend="paper", positive=cat, cfg=content_cfg, lambda_value=1)
    assert_latents_close(content, expected)
    assert_latents_close(style, sample(model, cfg=style_cfg, lambda_value=0))


def test_a_content_prompt_without_spa_is_rejected(sample_guided, style_model, encode_prompt):
    with pytest.raises(UltraStyleError, match="Load SPA"):
        sample_guided(style_model, content_positive=encode_prompt("a cat"))


@pytest.mark.parametrize("roles", [(SSE,), (SPA, SSE)], ids=["latent", "spa"])
def test_color_strength_moves_the_mean_toward_the_palette(
    standard_nodes, sample, load_adapters, trainer_outputs, roles
):
    def measure_distance(strength):
        latent = sample(load_adapters(roles=roles), colour=strength)
        image = standard_nodes.decode_latent({"samples": latent})
        return (image.mean((0, 1, 2)) - trainer_outputs.sse.palette.mean(0)).norm()

    assert measure_distance(0) > measure_distance(0.5) > measure_distance(1)


@pytest.mark.parametrize("strength", [0, 1])
def test_lambda_1_preserves_the_content_at_any_color_strength(
    run_node, sample, style_model, content_latent, strength
):
    mask = torch.ones(1, *content_latent.shape[-2:]).tril()
    lambda_map = run_node("UltraStyleLambdaMask", mask=mask, background=0.5)
    result = sample(style_model, lambda_map=lambda_map, colour=strength)
    assert ((result - content_latent) * mask).abs().max() < 1e-3


def test_a_style_without_a_palette_ignores_color_strength(standard_nodes, sample, trainer_outputs):
    model = standard_nodes.load_adapters({SSE: replace(trainer_outputs.sse, palette=None)})
    assert torch.equal(sample(model, colour=0), sample(model, colour=1))
