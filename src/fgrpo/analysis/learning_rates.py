"""Compare two methods at equal pass@1, each along its curve over learning rates."""

from typing import NamedTuple

import numpy as np

from fgrpo.analysis.statistics import mean_over_seeds

_STEP = 1e-6
_GRID = np.linspace(0, 1, 201)[1::2]  # midpoints, which keep clear of the curves' ends


class CurveDifference(NamedTuple):
    pass_at_1: tuple[float, float]  # the range that both curves cover
    difference: float
    half_width: float | None  # of its 95% interval over seeds


def pareto_front(points: np.ndarray) -> np.ndarray:
    """Return the indices of the `[points, 2]` that no other beats in both values, by rising first value."""
    kept: list[int] = []
    for index in np.lexsort(points.T[::-1])[::-1]:
        if not kept or points[index, 1] > points[kept[-1], 1]:
            kept.append(index)
    return np.array(kept[::-1])


def difference_at_equal_pass_at_1(ours: np.ndarray, theirs: np.ndarray) -> CurveDifference | None:
    """Return the mean gap in pass@k over the pass@1 that both curves cover, or None if there is none.

    Each method is `[seeds, rates, 2]`, with pass@1 and pass@k. Its curve joins the means over seeds, without
    the rates that another of its rates beats in both. One seed's curves need not overlap, so the interval
    comes from the delta method: each seed counts with its first-order effect on the gap, in both values.
    """
    curves = [runs[:, pareto_front(runs.mean(0))] for runs in (ours, theirs)]
    means = [runs.mean(0) for runs in curves]
    low, high = _shared_range(means)
    if low > high:
        return None
    gap = _gap(means)
    moved = [
        _gap([mean + _STEP * (run - mean) for mean, run in zip(means, runs, strict=True)])
        for runs in zip(*curves, strict=True)
    ]
    return CurveDifference((low, high), gap, mean_over_seeds([(value - gap) / _STEP for value in moved])[1])


def _shared_range(curves: list[np.ndarray]) -> tuple[float, float]:
    return float(max(curve[0, 0] for curve in curves)), float(min(curve[-1, 0] for curve in curves))


def _gap(curves: list[np.ndarray]) -> float:
    low, high = _shared_range(curves)
    ours, theirs = (np.interp(low + _GRID * (high - low), *curve.T).mean() for curve in curves)
    return float(ours - theirs)
