import pytest
import torch
from PIL import Image
from ultrastyle.comfyui.headless.workspace import PACK_DIRECTORY
from ultrastyle.ops.image import pil_to_tensor
from ultrastyle.ops.palette import (
    PALETTE_SIZE,
    compute_paper_weight,
    extract_palette,
    is_monochrome,
)


def load_palette(name):
    image = pil_to_tensor(Image.open(PACK_DIRECTORY / f"evaluation/pictures/style/{name}.jpg"))
    return extract_palette([image], [torch.ones(1, 1, 40, 40)])


def test_the_palette_follows_the_weights_of_all_images():
    black, white, weights = torch.zeros(1, 8, 8, 3), torch.ones(1, 8, 8, 3), torch.ones(1, 1, 8, 8)
    palette = extract_palette([white, black, black + 0.5], [3 * weights, weights, 0 * weights])
    expected = (torch.arange(PALETTE_SIZE) >= PALETTE_SIZE / 4).float()
    torch.testing.assert_close(palette, expected[:, None].expand(-1, 3))


@pytest.mark.parametrize(
    ("name", "expected"),
    [("ink", (True, 1)), ("brush", (True, 1)), ("wash", (False, 1)), ("oil", (False, 0))],
)
def test_styles_are_classified_by_chroma_and_by_ground(name, expected):
    palette = load_palette(name)
    assert (is_monochrome(palette), compute_paper_weight(palette)) == expected


def test_sepia_and_a_single_color_are_monochrome():
    ink, paper = torch.tensor([[0.3, 0.18, 0.08], [0.96, 0.92, 0.82]])
    assert is_monochrome(ink.lerp(paper, torch.linspace(0, 1, PALETTE_SIZE)[:, None]))
    assert is_monochrome(ink.expand(PALETTE_SIZE, 3))
