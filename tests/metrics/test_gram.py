import sys

import pytest
import torch
from ultrastyle.metrics.gram import compute_gram_matrix, create_gram_scorer
from ultrastyle.metrics.perceptual import METRICS, PerceptualMetrics
from ultrastyle.ops.image import get_image_size


def create_gray_image(level, side=16):
    return torch.full((1, side, side, 3), level)


def test_the_gram_matrix_is_the_mean_outer_product():
    features = torch.tensor([[1.0, 3.0], [2.0, -4.0]]).reshape(1, 2, 1, 2)
    assert compute_gram_matrix(features).tolist() == [[5, -5], [-5, 10]]


def test_each_stage_is_normalized_by_the_distance_of_the_content_image():
    def encode_image(image):
        return [image.mean(), 1000 * image.mean() ** 2]

    score = create_gram_scorer(encode_image, create_gray_image(1.0), create_gray_image(0.0), 1)
    distances = [score(create_gray_image(level))["distance"] for level in (0.0, 0.5, 1.0)]
    assert distances == pytest.approx([0, (0.5 + 0.25) / 2, 1])


@pytest.mark.parametrize(("crop_fraction", "style_side"), [(1, 16), (0.5, 32)])
def test_the_references_are_encoded_once_at_the_scale_of_the_result(crop_fraction, style_side):
    sides = []

    def encode_image(image):
        sides.append(get_image_size(image)[0])
        return [image.mean()]

    references = create_gray_image(1.0, side=100), create_gray_image(0.0, side=200)
    score = create_gram_scorer(encode_image, *references, crop_fraction)
    for _ in range(2):
        score(create_gray_image(0.5))
    assert sides == [16, 16, style_side, 16]


@pytest.mark.parametrize("shape", [(1, 8, 8, 3), (1, 16, 600, 4), (1, 64, 64, 1)])
def test_identical_references_of_any_shape_have_a_finite_distance(dino_metrics, shape):
    score = dino_metrics.create_scorer(torch.zeros(shape), torch.zeros(shape))
    assert torch.tensor(score(torch.ones(shape))["Gram distance"]).isfinite()


def test_without_timm_the_metric_is_unavailable(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    monkeypatch.setattr("ultrastyle.metrics.perceptual.METRICS", {"Gram": METRICS["Gram"]})
    assert PerceptualMetrics().unavailable_names == ["Gram"]
