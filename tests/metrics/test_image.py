"""Every metric ranks the reference images correctly, on each of the evaluation's pairs."""

from itertools import product

import pytest
import torch
from PIL import Image
from ultrastyle.comfyui.headless.workspace import PACK_DIRECTORY
from ultrastyle.evaluation.case import EvaluationCase
from ultrastyle.evaluation.methods import METHOD_GROUPS
from ultrastyle.metrics.image import compute_batch_metrics, compute_mean_chroma
from ultrastyle.miniature.preset import MINIATURE_PRESET
from ultrastyle.ops.image import pil_to_tensor

PAIRS = product(
    *(sorted(PACK_DIRECTORY.glob(f"evaluation/pictures/{name}/*")) for name in ("content", "style"))
)


@pytest.mark.parametrize("pair", list(PAIRS), ids=lambda pair: f"{pair[0].stem}-{pair[1].stem}")
def test_reference_images_are_ranked_correctly(dino_metrics, pair):
    images = [pil_to_tensor(Image.open(path)) for path in pair]
    case = EvaluationCase(None, MINIATURE_PRESET, {}, *images)
    references = [method(case) for method in METHOD_GROUPS["known"].values()]
    content, style, fade, recolored = compute_batch_metrics(references, *images, dino_metrics)
    for metric in ("layout", "DINO content"):
        assert content[metric] > recolored[metric] > style[metric]
        assert content[metric] > fade[metric] > style[metric]
    assert recolored["layout"] > 0.8 > 0.25 > style["layout"]
    if [path.stem for path in pair] == ["cat", "brush"]:
        # DINO embeds the dominant subject, so the thin bamboo over the cat leaves it at chance.
        assert max(abs(scores["DINO style"]) for scores in (fade, content)) < 0.05
        assert style["DINO style"] > 0.8
    else:
        assert style["DINO style"] > fade["DINO style"] > content["DINO style"]
    assert content["Gram distance"] == pytest.approx(1, abs=0.05)
    assert style["Gram distance"] < min(fade["Gram distance"], recolored["Gram distance"]) / 2
    assert style["texture"] < min(scores["texture"] for scores in (content, fade, recolored)) / 2
    assert style["palette"] < min(fade["palette"], recolored["palette"])
    assert max(fade["palette"], recolored["palette"]) < content["palette"]
    assert style["leak"] > fade["leak"] > 0.15 > max(content["leak"], recolored["leak"])


def test_mean_chroma_is_in_cielab_units_and_opposite_tints_do_not_cancel():
    image = torch.rand(1, 64, 64, 1).repeat(1, 1, 1, 3)
    assert compute_mean_chroma(image) == pytest.approx(0, abs=0.01)
    image[:, ::2], image[:, 1::2] = torch.tensor([1.0, 0, 0]), torch.tensor([0, 1.0, 1])
    # The chroma of sRGB's red and cyan.
    assert compute_mean_chroma(image) == pytest.approx((104.55 + 50.12) / 2, abs=0.05)


@pytest.mark.parametrize("shape", [(1, 8, 8, 3), (1, 16, 600, 3), (1, 64, 64, 4), (1, 64, 64, 1)])
def test_flat_images_of_any_shape_have_finite_metrics(shape):
    [scores] = compute_batch_metrics([torch.zeros(shape)], torch.zeros(shape), torch.ones(shape))
    assert torch.tensor(list(scores.values())).isfinite().all()
