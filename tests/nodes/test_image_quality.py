"""Short trainings on the miniature must have their intended effect on the image."""

import functools

import pytest
import torch
from PIL import Image
from ultrastyle.comfyui.headless.workspace import PACK_DIRECTORY
from ultrastyle.config import SPA, SSE
from ultrastyle.evaluation.ablations import zero_adapter
from ultrastyle.metrics.image import (
    compute_content_leakage,
    compute_layout_similarity,
    compute_mean_chroma,
    create_texture_metric,
)
from ultrastyle.metrics.scale import get_geometric_mean_size
from ultrastyle.ops.filters import apply_gaussian_blur
from ultrastyle.ops.image import pil_to_tensor, resize_to_resolution

pytestmark = pytest.mark.xdist_group("image quality")
OPTIONS = {"resolution": 160, "sse_steps": 120, "rank": 16}


@functools.cache
def load_style_image(filename):
    return pil_to_tensor(Image.open(PACK_DIRECTORY / "evaluation/pictures/style" / filename))


@pytest.fixture
def stylize(standard_nodes, train, sample):
    def generate_image(filename, transform_adapter=lambda adapter: adapter, **inputs):
        outputs = train(OPTIONS, style_image=load_style_image(filename), train_spa=False)
        model = standard_nodes.load_adapters({SSE: transform_adapter(outputs.sse)})
        latent = {"samples": sample(model, latent_image=outputs.latent, steps=10, **inputs)}
        return standard_nodes.decode_latent(latent)

    return generate_image


def test_black_ink_gives_a_neutral_image_of_the_subject(stylize, images):
    result = stylize("ink.jpg")
    assert result.std() > load_style_image("ink.jpg").std() / 2
    assert result.mean() > 0.5
    assert compute_mean_chroma(result) < 1.5
    assert compute_layout_similarity(result, images["content_image"]) > 0.6


def test_the_adapter_decides_the_texture(stylize):
    """The control has the same palette and trigger."""
    style_image = resize_to_resolution(load_style_image("oil.jpg"), OPTIONS["resolution"])
    trained, zeroed = stylize("oil.jpg"), stylize("oil.jpg", zero_adapter)
    compute_distance = create_texture_metric(style_image, get_geometric_mean_size(trained))
    distances = [*map(compute_distance, (trained, zeroed))]
    assert distances[0] < 0.9 * distances[1]


@pytest.fixture
def strokes(stylize):
    """The adapter's effect on fine luminance detail, at `colour` 0 and 1."""

    def extract_strokes(strength):
        trained = stylize("oil.jpg", colour=strength)
        change = (trained - stylize("oil.jpg", zero_adapter, colour=strength)).mean(-1)[None]
        return (change - apply_gaussian_blur(change, 4)).flatten()

    return extract_strokes(0), extract_strokes(1)


def test_color_strength_0_keeps_the_amplitude_of_the_strokes(strokes):
    assert strokes[0].norm() > 0.8 * strokes[1].norm()


@pytest.mark.xfail(reason="the similarity is 0.38", raises=AssertionError)
def test_color_strength_0_keeps_the_position_of_the_strokes(strokes):
    assert torch.cosine_similarity(*strokes, dim=0) > 0.5


def test_the_subject_of_a_style_portrait_does_not_leak(stylize):
    style_image = load_style_image("oil.jpg")
    maximum = compute_content_leakage(style_image, style_image)
    assert compute_content_leakage(stylize("oil.jpg"), style_image) < maximum / 4


@pytest.fixture
def spa_outputs(train):
    return train({"spa_steps": 80, "rank": 16}, style_image=None)


def test_spa_halves_the_error_to_the_content(standard_nodes, model, spa_outputs, sample):
    inputs, content = {"blend": "paper", "lambda_value": 1, "cfg": 1}, spa_outputs.latent["samples"]
    before, after = (
        (sample(item, **inputs) - content).square().mean()
        for item in (model, standard_nodes.load_adapters({SPA: spa_outputs.spa}))
    )
    assert after < before / 2


OTHER_ASPECT_RATIO = pytest.mark.xfail(reason="the margin is 0.195", raises=AssertionError)


@pytest.mark.parametrize("width", [96, pytest.param(128, marks=OTHER_ASPECT_RATIO)])
def test_spa_draws_the_subject_from_an_empty_latent(
    run_node, standard_nodes, style_model, spa_outputs, sample, width
):
    latent = run_node("EmptyLatentImage", width=width, height=96)

    def measure_layout(adapter):
        model = standard_nodes.load_adapters({SPA: adapter}, style_model)
        result = {"samples": sample(model, latent_image=latent, steps=10, cfg=1)}
        # SPA stretches the subject to the aspect ratio.
        image = standard_nodes.decode_latent(result)
        image = run_node("ImageScale", image=image, upscale_method="area", width=96, height=96)
        return compute_layout_similarity(image, spa_outputs.content_image)

    assert measure_layout(spa_outputs.spa) > measure_layout(zero_adapter(spa_outputs.spa)) + 0.2
