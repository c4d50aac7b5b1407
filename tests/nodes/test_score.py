import pytest
import torch
from ultrastyle.errors import UltraStyleError
from ultrastyle.metrics.image import compute_layout_similarity
from ultrastyle.ops.image import resize_to_resolution


def test_the_node_reports_batch_means_and_unavailable_metrics(run_node, images, dino_metrics):
    images = {name: resize_to_resolution(image, 256) for name, image in images.items()}
    content_image = images["content_image"]
    batch = torch.cat([content_image, content_image.flip(2)])
    report, layout, _ = run_node("UltraStyleScore", result=batch, learned_scores=True, **images)
    assert layout == pytest.approx(
        (1 + compute_layout_similarity(batch[1:], content_image)) / 2, abs=1e-4
    )
    first_line, _, *other_lines = report.splitlines()
    assert first_line.startswith("layout 1.00, style distance 1.00")
    assert "DINO content 1.00" in first_line
    assert first_line.endswith("Gram distance 1.00")
    assert other_lines == ["CLIP is unavailable.", "DreamSim is unavailable."]


def test_a_batch_of_references_is_rejected(run_node, images):
    batch = torch.rand(2, 64, 64, 3)
    with pytest.raises(UltraStyleError, match=r"style_image is a batch of 2.*ImageFromBatch"):
        run_node("UltraStyleScore", result=batch, **images | {"style_image": batch})
