"""Writes reports from synthetic scores and images."""

import sys

import numpy as np
import pytest
from PIL import Image
from ultrastyle.evaluation.bootstrap import format_mean
from ultrastyle.evaluation.methods import DEFAULT, STYLE_ID, STYLE_IMAGE, STYLE_ONLY, ZEROED
from ultrastyle.evaluation.plots import GRAYSCALE_TILE_SIZE, make_grayscale_grid, plot_tradeoff
from ultrastyle.evaluation.report import write_report
from ultrastyle.evaluation.scoring import PairResult

METRICS = ("layout", "style distance", "DINO content", "DINO style", "Gram distance", "chroma")
BASE_SCORES = {"photo": 1, STYLE_IMAGE: 0, STYLE_ONLY: 0.1, DEFAULT: 0.5, STYLE_ID: 0.7}


def create_pair(values, offset=0.0, metrics=METRICS):
    """The metric at index i has the value of its row times i + 1, plus `offset`."""
    return {
        label: {metric: value * (index + 1) + offset for index, metric in enumerate(metrics)}
        for label, value in values.items()
    }


def create_result(directory, content_name, style_name, scores, color="white"):
    paths = {label: directory / f"{content_name}-{style_name}-{label}.png" for label in scores}
    for label, path in paths.items():
        Image.new("RGB", (8, 8), color if label == DEFAULT else "black").save(path)
    return PairResult(content_name, style_name, paths, scores, {})


def render_report(directory, values):
    results = [create_result(directory, name, "s", create_pair(values)) for name in "ab"]
    write_report(directory, [r"A model named $\x$."], {"ours": list(values)}, results)
    return [(directory / name).read_text("utf-8") for name in ("table.md", "sheet.html")]


def test_the_interval_spans_two_standard_errors():
    assert format_mean([0, 1] * 50) == "0.50 [0.40, 0.60]"


def test_the_plot_has_a_curve_per_sweep_and_a_point_per_baseline():
    figure = plot_tradeoff("", [create_pair(BASE_SCORES, offset) for offset in (-0.1, 0.1)])
    assert [(axes.get_xlabel(), axes.get_ylabel()) for axes in figure.axes] == [
        ("DINO content ↑", name) for name in ("style distance ↓", "DINO style ↑", "Gram distance ↓")
    ]
    lines = {line.get_label(): line.get_xydata() for line in figure.axes[1].lines}
    assert list(lines) == ["SSE", STYLE_ID]
    np.testing.assert_allclose(lines["SSE"], [[0.3, 0.4], [1.5, 2.0]])
    np.testing.assert_allclose(lines[STYLE_ID], [[2.1, 2.8]])


def test_without_dino_the_plot_uses_layout():
    [axes] = plot_tradeoff("", [create_pair(BASE_SCORES, metrics=METRICS[:2])]).axes
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("layout ↑", "style distance ↓")


def test_the_grayscale_grid_has_a_column_per_style_and_blanks_for_missing_pairs(tmp_path):
    colors = {("a", "x"): "#f00", ("b", "y"): "#00f", ("b", "x"): "#0f0"}
    results = [
        create_result(tmp_path, *names, create_pair(BASE_SCORES), color)
        for names, color in colors.items()
    ]
    grid = make_grayscale_grid("", results)
    assert grid.width // GRAYSCALE_TILE_SIZE[0] == 2
    centers = np.array(grid.resize((2, 3), Image.Resampling.NEAREST))
    assert centers.tolist() == [[0, 0], [76, 255], [150, 29]]


def test_the_report_links_its_figures_and_lists_the_comparisons_that_were_run(tmp_path):
    table, page = render_report(tmp_path, BASE_SCORES | {ZEROED: 0.45, "no curriculum": 0.75})
    for filename in ("tradeoff.png", "grayscale.jpg"):
        assert f"]({filename})" in table
        assert f'<img src="{filename}"' in page
        assert (tmp_path / filename).is_file()
    assert f"| {DEFAULT} minus {ZEROED} | DINO style ↑ | 2 of 2 | 0.20 [0.20, 0.20] |" in table
    assert f"| no curriculum minus {DEFAULT} | 2 | 0.25 [0.25, 0.25] | 0.50 [" in table
    assert "minus with SPA" not in table

    table, page = render_report(tmp_path, {"photo": 1, STYLE_IMAGE: 0})
    assert "minus" not in table
    assert "tradeoff.png" not in table + page
    assert not (tmp_path / "tradeoff.png").exists()


@pytest.fixture
def without_matplotlib(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)


def test_without_matplotlib_the_report_names_the_missing_plot(tmp_path, without_matplotlib):
    for text in render_report(tmp_path, BASE_SCORES):
        assert "The plot is unavailable: matplotlib did not load." in text
        assert "tradeoff.png" not in text
        assert "grayscale.jpg" in text
