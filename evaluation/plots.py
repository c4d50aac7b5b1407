"""The evaluation's figures: content against style over λ, and a grayscale image grid."""

from itertools import cycle
from statistics import fmean
from typing import Any

from PIL import Image

from ..ops.plots import make_image_grid
from .comparisons import get_sweep_labels
from .methods import DEFAULT, METHOD_GROUPS, RECOLORED, STYLE_IMAGE, SWEEPS, WITH_REFERENCE
from .scoring import PairResult, PairScores

LOWER_IS_BETTER = ("style distance", "texture", "palette", "leak", "DreamSim", "Gram")
STYLE_METRICS = ("style distance", "DINO style", "Gram distance")
POINT_LABELS = (WITH_REFERENCE, RECOLORED, *METHOD_GROUPS["baselines"])
POINT_MARKERS = "*PsDX^v<>"
# In inches.
SUBPLOT_SIZE, LEGEND_WIDTH = 4.6, 2.0
GRAYSCALE_TILE_SIZE = (384, 384)


def format_metric_name(name: str) -> str:
    """Append the direction in which the metric is better. Chroma has none."""
    if name == "chroma":
        return name
    return f"{name} {'↓' if name.startswith(LOWER_IS_BETTER) else '↑'}"


def draw_tradeoff(axes: Any, pairs: list[PairScores], metrics: tuple[str, str]) -> None:
    """Draw the means of `metrics`, which are the horizontal and the vertical axis."""

    def compute_point(label: str) -> list[float]:
        return [fmean(pair[label][metric] for pair in pairs) for metric in metrics]

    for index, name in enumerate(SWEEPS):
        labels = get_sweep_labels(pairs[0], name)
        # λ 0 alone can be another sweep's row.
        if not any(labels.keys()):
            continue
        points, color = [compute_point(label) for label in labels.values()], f"C{index}"
        axes.plot(*zip(*points, strict=True), "o-", color=color, markersize=4, label=name)
        for value, point in zip(labels, points, strict=True):
            axes.annotate(
                f"{value:g}", point, (3, 4), textcoords="offset points", color=color, fontsize=7
            )
    for label, marker in zip(POINT_LABELS, cycle(POINT_MARKERS)):
        if label in pairs[0]:
            axes.plot(*compute_point(label), marker, color="0.2", markersize=7, label=label)
    axes.set(xlabel=format_metric_name(metrics[0]), ylabel=format_metric_name(metrics[1]))
    axes.grid(alpha=0.3)


def plot_tradeoff(title: str, pairs: list[PairScores]) -> Any:
    """Return a matplotlib figure with a subplot per style metric, or None without any method."""
    from matplotlib.figure import Figure

    available = pairs[0][STYLE_IMAGE]
    content_metric = "DINO content" if "DINO content" in available else "layout"
    style_metrics = [metric for metric in STYLE_METRICS if metric in available]
    size = SUBPLOT_SIZE * len(style_metrics) + LEGEND_WIDTH, SUBPLOT_SIZE
    figure = Figure(size, dpi=120, layout="constrained")
    [subplots] = figure.subplots(ncols=len(style_metrics), squeeze=False)
    for axes, style_metric in zip(subplots, style_metrics, strict=True):
        draw_tradeoff(axes, pairs, (content_metric, style_metric))
    if not subplots[0].lines:
        return None
    figure.legend(handles=subplots[0].lines, loc="outside right center")
    figure.suptitle(f"{title} Pairs: {len(pairs)}. The numbers are λ.", parse_math=False)
    return figure


def make_grayscale_grid(title: str, results: list[PairResult]) -> Image.Image:
    """Draw the style images, then a row of default results per content image."""
    style_row = {result.style_name: result.image_paths[STYLE_IMAGE] for result in results}
    # With --pairs, a row can lack some styles.
    blank_row = dict.fromkeys(style_row, Image.new("RGB", (1, 1), "white"))
    rows: dict[str, dict[str, Any]] = {result.content_name: dict(blank_row) for result in results}
    for result in results:
        rows[result.content_name][result.style_name] = result.image_paths[DEFAULT]
    return make_image_grid(title, [style_row, *rows.values()], GRAYSCALE_TILE_SIZE).convert("L")
