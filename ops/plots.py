"""Image grids and loss plots, drawn with Pillow. Its default font has no Greek letters."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from PIL import Image, ImageDraw, ImageOps
from torch import Tensor

GRID_PADDING = 8
PLOT_WIDTH, SUBPLOT_HEIGHT = 640, 220
MARGIN_LEFT, MARGIN_RIGHT, MARGIN_TOP, MARGIN_BOTTOM = 84, 24, 44, 36
PLOT_FONT_SIZE = 18
# A single step's loss depends mostly on its sigma, so steps are averaged in bins.
LOSS_BIN_COUNT = 25


def make_image_grid(
    title: str, rows: Sequence[Mapping[str, Path | Image.Image]], tile_size: tuple[int, int]
) -> Image.Image:
    """Draw rows of labeled images, each scaled to fit `tile_size` (width, height)."""
    font_size = max(tile_size[0] // 20, 12)
    label_height = 2 * font_size
    column_width, row_height = tile_size[0] + GRID_PADDING, tile_size[1] + label_height
    width = GRID_PADDING + column_width * max(map(len, rows))
    grid = Image.new("RGB", (width, label_height + row_height * len(rows) + GRID_PADDING), "white")
    draw = ImageDraw.Draw(grid)
    draw.text((GRID_PADDING, font_size), title, "black", anchor="lm", font_size=font_size)
    for row, tiles in enumerate(rows):
        for column, (label, source) in enumerate(tiles.items()):
            left, top = GRID_PADDING + column * column_width, label_height + row * row_height
            draw.text((left, top + font_size), label, "black", anchor="lm", font_size=font_size)
            image = Image.open(source) if isinstance(source, Path) else source
            grid.paste(ImageOps.contain(image, tile_size), (left, top + label_height))
    return grid


def plot_losses(losses_by_title: dict[str, Tensor]) -> Image.Image:
    plot = Image.new("RGB", (PLOT_WIDTH, SUBPLOT_HEIGHT * len(losses_by_title)), "#222")
    draw = ImageDraw.Draw(plot)
    left, right = MARGIN_LEFT, PLOT_WIDTH - MARGIN_RIGHT

    def draw_label(x: float, y: float, text: str, anchor: str) -> None:
        draw.text((x, y), text, "#ddd", anchor=anchor, font_size=PLOT_FONT_SIZE)

    for index, (title, losses) in enumerate(losses_by_title.items()):
        top = index * SUBPLOT_HEIGHT + MARGIN_TOP
        bottom = (index + 1) * SUBPLOT_HEIGHT - MARGIN_BOTTOM
        bins = losses.tensor_split(min(LOSS_BIN_COUNT, len(losses)))
        means = [float(values.mean()) for values in bins]
        maximum = max(means) or 1
        x_scale, y_scale = (right - left) / len(means), (bottom - top) / maximum
        points = [(left + x_scale * (x + 0.5), bottom - y_scale * y) for x, y in enumerate(means)]
        draw.line([(left, top), (left, bottom), (right, bottom)], "#888")
        draw.line(points, "#6cf", width=3, joint="curve")
        draw_label(left, top - 12, title, "ls")
        draw_label(left - 8, top, f"{maximum:.3g}", "rm")
        draw_label(left - 8, bottom, "0", "rm")
        draw_label(right, bottom + 6, f"step {len(losses)}", "ra")
    return plot
