"""The search on pixels. tests/comfyui/sampling/test_localization.py has it on real latents."""

import random

import pytest
import torch
from ultrastyle.ops.image import resize_images
from ultrastyle.ops.window import Window
from ultrastyle.sampling.alignment import locate_image

SIDE = 400


def create_preview(image, size=(50, 50)):
    return 2 * resize_images(image, size).movedim(-1, 1) - 1


@pytest.fixture(scope="module")
def image(images):
    return resize_images(images["style_image"], (SIDE, SIDE))


@pytest.mark.parametrize("seed", range(6))
def test_a_crop_is_located_in_the_right_reference(images, image, seed):
    rng = random.Random(seed)
    height, width = (8 * rng.randint(16, 40) for _ in range(2))
    top, left = rng.randint(0, SIDE - height), rng.randint(0, SIDE - width)
    crop = create_preview(
        image[:, top : top + height, left : left + width], (height // 4, width // 4)
    )
    unrelated = create_preview(images["content_image"])
    index, [window] = locate_image(crop, [unrelated, create_preview(image)])
    assert index == 1
    assert [SIDE * value for value in window] == pytest.approx([top, left, height, width], abs=2)
    assert locate_image(crop, [unrelated]) is None


def test_a_centered_trim_is_the_whole_frame_and_a_shifted_one_is_not(image):
    references = [create_preview(image, (100, 100))]
    centered, shifted = (create_preview(image[:, top : top + 388], (97, 100)) for top in (6, 0))
    assert locate_image(centered, references) == (0, [Window()])
    _, [window] = locate_image(shifted, references)
    assert window == pytest.approx((0, 0, 0.97, 1), abs=0.003)


def test_a_flat_crop_has_several_windows_of_its_color():
    reference = torch.ones(1, 3, 50, 50)
    reference[..., :10] = -1
    _, windows = locate_image(torch.ones(1, 3, 20, 20), [reference])
    assert len(windows) > 1
    assert min(window.left for window in windows) > 0.15
