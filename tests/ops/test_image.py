import random

import pytest
import torch
from ultrastyle.errors import UltraStyleError
from ultrastyle.ops.image import SIZE_MULTIPLE, compute_target_size, resize_to_resolution


def test_the_target_size_preserves_area_and_aspect_ratio():
    rng = random.Random(0)
    for _ in range(500):
        height, width = rng.randint(400, 4000), rng.randint(400, 4000)
        target_height, target_width = compute_target_size(height, width, 1024)
        assert target_height % SIZE_MULTIPLE == target_width % SIZE_MULTIPLE == 0
        assert 0.85 < target_height * target_width / 1024**2 < 1.15
        assert target_height / target_width == pytest.approx(height / width, rel=0.035)


@pytest.mark.parametrize(("channels", "expected"), [(1, 0.25), (3, 0.25), (4, 0.25**2 + 0.75)])
def test_gray_and_rgba_images_become_rgb_on_white(channels, expected):
    resized = resize_to_resolution(torch.full((1, 667, 1001, channels), 0.25), 256)
    assert torch.allclose(resized, torch.full((1, 224, 320, 3), expected))


def test_an_extreme_aspect_ratio_is_rejected():
    with pytest.raises(UltraStyleError, match="2000×10 exceeds the aspect ratio limit"):
        compute_target_size(10, 2000, 1024)
