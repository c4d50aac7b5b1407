"""Paired comparisons between methods. Each has one value per pair that has the rows it needs."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from .methods import (
    CONTROLS,
    DEFAULT,
    EMPTY_LATENT,
    INSTANT,
    PAPER_SWEEP,
    SSE_SWEEP,
    STYLE_ID,
    STYLE_IMAGE,
    STYLE_ONLY,
    SWEEPS,
    WITH_SPA,
    ZEROED,
)
from .scoring import PairScores, Scores

# About the smallest visible difference in CIELAB.
MAX_ACHROMATIC_CHROMA = 1.0


class Comparison(NamedTuple):
    title: str
    metric: str
    values: list[float]


def has_score(pair: PairScores, label: str, metric: str) -> bool:
    return metric in pair.get(label, {})


def get_sweep_labels(pair: PairScores, sweep_name: str) -> dict[float, str]:
    """Return the sweep's rows that were run, by ascending λ."""
    return {value: label for value, label in SWEEPS[sweep_name].labels.items() if label in pair}


def subtract_scores(label: str, control: str, pair: PairScores, metric: str) -> float:
    if not (has_score(pair, label, metric) and has_score(pair, control, metric)):
        return math.nan
    return pair[label][metric] - pair[control][metric]


def interpolate_sweep(
    pair: PairScores, sweep_name: str, content_metric: str, content_score: float, metric: str
) -> float:
    """Return the sweep's `metric` at `content_score`, or at the nearest end of its range."""
    rows = (pair[label] for label in get_sweep_labels(pair, sweep_name).values())
    points = sorted((scores[content_metric], scores[metric]) for scores in rows)
    content_scores, values = zip(*points, strict=True)
    return float(np.interp(content_score, content_scores, values))


def interpolate_paper_distance(layout: float, pair: PairScores) -> float:
    return interpolate_sweep(pair, PAPER_SWEEP, "layout", layout, "style distance")


def match_style_id_content(pair: PairScores, name: str, metric: str) -> float:
    """Return `metric` of StyleID, or of the sweep `name` at StyleID's DINO content."""
    if not (has_score(pair, STYLE_ID, "DINO content") and has_score(pair, STYLE_ID, metric)):
        return math.nan
    if name == STYLE_ID:
        return pair[STYLE_ID][metric]
    target = pair[STYLE_ID]["DINO content"]
    scores = [pair[label]["DINO content"] for label in get_sweep_labels(pair, name).values()]
    if len(scores) < 2 or not min(scores) <= target <= max(scores):
        return math.nan
    return interpolate_sweep(pair, name, "DINO content", target, metric)


def subtract_matched_scores(name: str, control: str, pair: PairScores, metric: str) -> float:
    value, control_value = (match_style_id_content(pair, item, metric) for item in (name, control))
    return value - control_value


def get_achromatic_style_score(label: str, pair: PairScores, metric: str) -> float:
    if not has_score(pair, label, metric) or pair[STYLE_IMAGE]["chroma"] > MAX_ACHROMATIC_CHROMA:
        return math.nan
    return pair[label][metric]


def iter_comparison_specs() -> Iterator[tuple[str, str, Callable[[PairScores, str], float]]]:
    """Yield a title, a metric, and a function that returns a pair's value or NaN to omit it."""
    for label, control, metrics in (
        (DEFAULT, ZEROED, ["DINO style", "Gram distance"]),
        (DEFAULT, WITH_SPA, ["layout", "DINO content"]),
        # Without SPA, an empty latent has no content, like λ 0. Layout needs aligned images.
        (EMPTY_LATENT, STYLE_ONLY, ["DINO content"]),
        (EMPTY_LATENT, WITH_SPA, ["DINO content"]),
    ):
        for metric in metrics:
            yield f"{label} minus {control}", metric, partial(subtract_scores, label, control)
    for name, control in ((INSTANT, STYLE_ID), (SSE_SWEEP, STYLE_ID), (SSE_SWEEP, INSTANT)):
        title = f"{name} minus {control}, at StyleID's DINO content"
        for metric in ("style distance", "Gram distance"):
            yield title, metric, partial(subtract_matched_scores, name, control)
    for label in (DEFAULT, WITH_SPA, INSTANT):
        title = f"{label}, black-and-white styles"
        yield title, "chroma", partial(get_achromatic_style_score, label)


def compute_comparisons(pairs: list[PairScores]) -> Iterator[Comparison]:
    for title, metric, compute_value in iter_comparison_specs():
        values = [compute_value(pair, metric) for pair in pairs]
        if values := [value for value in values if not math.isnan(value)]:
            yield Comparison(title, metric, values)


def subtract_controls(pair: PairScores) -> dict[str, Scores]:
    """Return each ablation's scores minus its control's, by title."""
    return {
        f"{label} minus {control}": {
            metric: subtract_scores(label, control, pair, metric) for metric in pair[label]
        }
        for label, control in CONTROLS.items()
        if label in pair and control in pair
    }
