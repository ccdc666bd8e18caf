import math

import numpy as np
import pytest

from fgrpo.analysis.retention import retention


def stored(probs):
    return [
        {"problem_id": str(i), "solutions": [{"tokens": 5, "logprob": math.log(p)} for p in problem]}
        for i, problem in enumerate(probs)
    ]


def test_retention_by_hand():
    start = stored([[0.38, 0.02], [0.1, 0.1]])
    end = stored([[0.9, 0.005], [0.05, 0.3]])
    assert retention(start, end) == pytest.approx(
        {
            "retained_mass": ((1 - 0.015 / 0.4) + (1 - 0.05 / 0.2)) / 2,
            "rare_mass": 0.005 / 2,
            "rare_retained": 0.25,
            "rare_nll_rise": math.log(4) / 5,
        }
    )
    assert retention(start, end, {"1"})["retained_mass"] == pytest.approx(0.75)


def test_the_nll_rise_is_the_papers_diagnostic_with_endless_rollouts():
    rng = np.random.default_rng(0)
    first, last = rng.dirichlet([0.5] * 6, (2, 40))[..., :5]
    drawn = rng.choice(first.size, 1_000_000, p=first.ravel() / first.sum())
    rarest = drawn[np.argsort(first.ravel()[drawn])[:10_000]]
    found = retention(stored(first), stored(last))
    assert found["rare_nll_rise"] == pytest.approx(np.log(first / last).ravel()[rarest].mean() / 5, abs=0.02)
