import math

import pytest
from ultrastyle.config import SPA, SSE
from ultrastyle.training.schedule import build_cosine_step_schedule


@pytest.mark.parametrize("step_counts", [(1000, 1000), (7, 300), (5, 0), (0, 1)])
def test_each_adapter_gets_exactly_its_steps(step_counts):
    roles = build_cosine_step_schedule(*step_counts)
    assert (roles.count(SPA), roles.count(SSE)) == step_counts


def test_the_spa_fraction_follows_a_cosine():
    roles = build_cosine_step_schedule(1000, 1000)
    for start in range(0, 2000, 200):
        alpha = (1 + math.cos(math.pi * (start + 100) / 2000)) / 2
        assert roles[start : start + 200].count(SPA) / 200 == pytest.approx(alpha, abs=0.02)
