"""A study's scores at each temperature, and at the best one for each k."""

from collections.abc import Mapping, Sequence

import numpy as np

from fgrpo.analysis.passk import powers_of_two_up_to
from fgrpo.evaluation.selection import best_for_each_k
from fgrpo.evaluation.store import Benchmark

Scores = dict[str, float]


def pass_scores(benchmark: Benchmark, keys: Sequence[str]) -> Scores:
    passes = benchmark.curves(benchmark.largest_k, keys).mean(0)
    return {f"pass@{k}": float(passes[k - 1]) for k in powers_of_two_up_to(benchmark.largest_k)}


def best_temperatures(
    runs: Mapping[float, Sequence[Benchmark]], validation: Sequence[str]
) -> dict[str, float]:
    """Return an arm's temperature for each pass@k, from its mean over seeds on the validation problems."""
    scores = {t: [pass_scores(run, validation) for run in seeds] for t, seeds in runs.items()}
    names = list(next(iter(scores.values()))[0])
    means = {t: np.mean([[run[name] for name in names] for run in seeds], 0) for t, seeds in scores.items()}
    return dict(zip(names, best_for_each_k(means), strict=True))
