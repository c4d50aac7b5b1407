"""The sliced Wasserstein distance between sets of feature vectors, [B, N, D]."""

import torch
from torch import Tensor
from torch.nn.functional import interpolate, normalize


def sample_projections(dimension_count: int, count: int, generator: torch.Generator) -> Tensor:
    """Return `count` random unit vectors as the columns of [dimension_count, count]."""
    return normalize(torch.randn(dimension_count, count, generator=generator), dim=0)


def compute_quantiles(projected: Tensor, count: int) -> Tensor:
    """Return `count` evenly spaced quantiles along N of [B, N, K]."""
    return interpolate(projected.mT.sort().values, count, mode="linear").mT


def compute_sliced_wasserstein(first: Tensor, second: Tensor, projections: Tensor) -> Tensor:
    """Return the squared 2-Wasserstein distance, averaged over `projections`."""
    count = min(first.shape[1], second.shape[1])
    first, second = (compute_quantiles(points @ projections, count) for points in (first, second))
    return (first - second).square().mean()
