"""Racing: candidates get more samples in stages, and only while no other is seen to beat them."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from fgrpo.evaluation.selection import reach
from fgrpo.evaluation.store import Benchmark

Results = Sequence[Benchmark]  # one candidate's, on the validation problems of equally weighted benchmarks


def stages(first: int, last: int) -> list[int]:
    """Return the samples per problem at each stage. They double."""
    return [*(first << n for n in range(last.bit_length()) if first << n < last), last]


def can_win(own: Results, rivals: Iterable[Results], k: int) -> bool:
    return not any(beats(rival, own, k) for rival in rivals if rival is not own)


def beats(first: Results, second: Results, k: int) -> bool:
    """Return whether the first leads by a standard error now, and would at `k` if both kept their trends.

    The trend is the gain from the last doubling of the samples. It only drops candidates, and is never
    reported.
    """
    now = min(k, reach(first), reach(second))
    doublings = math.log2(k / now) if now > 1 else 0
    shared = [[key for key in a.tallies if key in b.tallies] for a, b in zip(first, second, strict=True)]
    ahead, behind = (
        [b.curves(now, keys)[:, [max(0, now // 2 - 1), -1]] for b, keys in zip(side, shared, strict=True)]
        for side in (first, second)
    )
    leads = [a - b for a, b in zip(ahead, behind, strict=True)]
    if not all(_is_positive([lead @ [-n, 1 + n] for lead in leads]) for n in (0, doublings)):
        return False
    # A score that is still near 0 grows by a factor with each doubling, and not by a number of points.
    return _compounded(ahead, doublings) >= _compounded(behind, doublings)


def _is_positive(values: Sequence[np.ndarray]) -> bool:
    error = math.sqrt(sum(own.var() / len(own) for own in values))
    return bool(sum(own.mean() for own in values) > error + 1e-12)


def _compounded(scores: Sequence[np.ndarray], doublings: float) -> float:
    before, now = 1e-9 - np.log((1 - np.mean([own.mean(0) for own in scores], 0)).clip(min=1e-9))
    return float(now * (now / before) ** doublings)


def sampling_variance(results: Results) -> float:
    """Of pass@1 on these particular problems."""
    variance = 0.0
    for benchmark in results:
        rates, (samples, _) = benchmark.curves(1)[:, 0], benchmark.counts(list(benchmark.tallies))
        variance += np.mean(rates * (1 - rates) / (samples - 2).clip(min=1)) / len(rates)
    return float(variance) / len(results) ** 2
