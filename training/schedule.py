"""ATS, adaptive transition scheduling: the cosine transition from SPA to SSE."""

import numpy as np

from ..config import SPA, SSE, AdapterRole


def build_cosine_step_schedule(spa_step_count: int, sse_step_count: int) -> list[AdapterRole]:
    """Return the role that is trained at each step.

    The paper's loss is α·L_SPA + (1 − α)·L_SSE with α = (1 + cos πt) / 2. Adam is invariant to
    the scale of a loss on separate parameters, so α is applied as SPA's fraction of the steps.
    """
    time = np.linspace(0, 1, 4096)
    offset = np.sin(np.pi * time) / np.pi
    steps: list[tuple[float, AdapterRole]] = []
    # A role's progress is the normalized integral of its fraction.
    for role, count, progress in (
        (SPA, spa_step_count, time + offset),
        (SSE, sse_step_count, time - offset),
    ):
        step_times = np.interp((np.arange(count) + 0.5) / max(count, 1), progress, time)
        steps += [(step_time, role) for step_time in step_times]
    return [role for _, role in sorted(steps, key=lambda step: step[0])]
