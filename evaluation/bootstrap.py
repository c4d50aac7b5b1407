"""Bootstrap confidence intervals of means over pairs."""

from collections.abc import Iterable

import numpy as np

RESAMPLE_COUNT = 10_000


def bootstrap_means(values: Iterable[float]) -> np.ndarray:
    """Return the mean, then the resampled means. Fixed resamples keep ratios paired."""
    array = np.fromiter(values, float)
    indices = np.random.default_rng(0).integers(len(array), size=(RESAMPLE_COUNT, len(array)))
    return np.append(array.mean(), array[indices].mean(1))


def format_confidence_interval(estimates: np.ndarray) -> str:
    digits = 1 if abs(estimates[0]) >= 3 else 2
    values = estimates[0], *np.percentile(estimates[1:], [2.5, 97.5])
    # Adding 0 converts −0 to 0.
    return "{} [{}, {}]".format(*(f"{round(value, digits) + 0:.{digits}f}" for value in values))


def format_mean(values: Iterable[float]) -> str:
    return format_confidence_interval(bootstrap_means(values))
