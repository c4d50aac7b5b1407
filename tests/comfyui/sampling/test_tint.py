"""The final color correction of a monochrome style."""

from dataclasses import replace

import pytest
import torch
from ultrastyle.config import SSE
from ultrastyle.metrics.image import compute_mean_chroma
from ultrastyle.tests.assertions import LEFT_HALF, assert_latents_close, assert_latents_differ


@pytest.fixture
def load_gray_style(standard_nodes, trainer_outputs):
    sse = trainer_outputs.sse
    adapter = replace(sse, palette=sse.palette.mean(1, keepdim=True).expand(-1, 3))
    return lambda **inputs: standard_nodes.load_adapters({SSE: adapter}, **inputs)


@pytest.fixture
def sample_pair(sample, monkeypatch):
    """Returns the result with the correction and without it. The VAE is the trainer's."""

    def run_samplers(model, **inputs):
        corrected = sample(model, **inputs)
        monkeypatch.setattr("ultrastyle.comfyui.sampling.tint.is_monochrome", lambda _: False)
        return corrected, sample(model, **inputs)

    return run_samplers


@pytest.mark.parametrize("lambda_value", [0, 0.5])
def test_a_gray_palette_gives_a_gray_image(
    standard_nodes, sample_pair, load_gray_style, lambda_value
):
    corrected, control = (
        compute_mean_chroma(standard_nodes.decode_latent({"samples": latent}))
        for latent in sample_pair(load_gray_style(), lambda_value=lambda_value)
    )
    assert corrected < control / 2


@pytest.mark.parametrize("source", ["lambda mask", "style mask", "noise mask"])
def test_protected_areas_are_not_corrected(
    run_node, sample_pair, load_gray_style, trainer_outputs, source
):
    inputs = {}
    if source == "lambda mask":
        inputs["lambda_map"] = run_node("UltraStyleLambdaMask", mask=1 - LEFT_HALF, feather=0)
    if source == "noise mask":
        latent = trainer_outputs.latent
        inputs["latent_image"] = run_node("SetLatentNoiseMask", samples=latent, mask=LEFT_HALF)
    model = load_gray_style(mask=LEFT_HALF if source == "style mask" else None)
    corrected, control = sample_pair(model, **inputs)
    assert torch.equal(corrected[..., 7:], control[..., 7:])
    assert_latents_differ(corrected[..., :5], control[..., :5])


@pytest.mark.parametrize("inputs", [{"blend": "paper"}, {"colour": 0}], ids=str)
def test_it_is_part_of_the_palette_shift(sample_pair, load_gray_style, inputs):
    assert_latents_close(*sample_pair(load_gray_style(), **inputs))


def test_a_colored_palette_is_not_corrected(sample_pair, style_model):
    assert torch.equal(*sample_pair(style_model))
