"""Intervals and tests for pass@k.

A benchmark is a matrix `[problems, k]`, and a suite is a list of them, equally weighted.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import betaincinv, gammaln, nctdtrinc, softmax, stdtrit

from fgrpo.analysis.passk import pass_curves

TAILS = (0.025, 0.975)
BOOTSTRAPS = 4_000
SUBSAMPLES = 50_000  # as in the paper
_UNSEEN = 0.5  # the weight of each pseudo-problem that is added as a prior


@dataclass(frozen=True)
class Estimate:
    """Arrays with a value for each k."""

    value: np.ndarray
    low: np.ndarray
    high: np.ndarray
    p_value: np.ndarray | None = None

    def as_json(self, name: str, ks: Iterable[int] | None = None) -> dict[str, Any]:
        """Return the values under `name`, the `intervals` and any `p_values`, each by k."""
        columns = {
            name: self.value,
            "intervals": np.stack([self.low, self.high], 1),
            "p_values": self.p_value,
        }
        keys = [str(k) for k in ks or range(1, len(self.value) + 1)]
        return {
            column: dict(zip(keys, values.tolist(), strict=True))
            for column, values in columns.items()
            if values is not None
        }


def mean_interval(suite: Sequence[np.ndarray]) -> Estimate:
    """The mean over problems, with a 95% interval for the population that they were drawn from.

    This is the Bayesian bootstrap with half a never-solved and half an always-solved problem added,
    approximated by a beta distribution. On 0/1 scores it is Jeffreys' interval, which holds near 0 and 1.
    """
    means, variances = [], []
    unseen = _UNSEEN / len(suite)  # divided, so that a suite gets the prior once and not once per benchmark
    for curves in suite:
        weight = len(curves) + 2 * unseen
        mean = (curves.sum(0) + unseen) / weight
        means.append(mean)
        variances.append(((np.square(curves).sum(0) + unseen) / weight - mean**2) / (weight + 1))
    mean, variance = np.mean(means, 0), np.mean(variances, 0) / len(suite)
    size = mean * (1 - mean) / variance - 1
    low, high = (betaincinv(mean * size, (1 - mean) * size, tail) for tail in TAILS)
    value = np.mean([curves.mean(0) for curves in suite], 0)
    return Estimate(value, np.minimum(low, value), np.maximum(high, value))


def paired_bootstrap(
    differences: Sequence[np.ndarray], draws: int = BOOTSTRAPS, all_k_at_once: bool = False
) -> Estimate:
    """A Bayesian bootstrap over problems, of each problem's difference between two models.

    Half a problem is added at plus and at minus the largest difference, for cases that a small set may miss.
    Without that, three lost problems and none gained would look certain.
    With `all_k_at_once`, the result is a simultaneous band, which holds the whole curve in 95% of cases.
    """
    rng = np.random.default_rng(0)
    means = []
    for values in differences:
        extreme = np.abs(values).max(0)
        if all_k_at_once:  # where nearly every problem is solved, the differences seen at some k are all tiny
            extreme = np.full_like(extreme, extreme.max())
        extreme = np.where(extreme > 0, extreme, 1)
        rows = np.vstack([values, extreme, -extreme])
        prior = np.r_[np.ones(len(values)), [_UNSEEN / len(differences)] * 2]
        means.append(np.vstack([rng.dirichlet(prior, 500) @ rows for _ in range(draws // 500)]))
    value, drawn = np.mean([values.mean(0) for values in differences], 0), np.mean(means, 0)
    return _from_draws(value, drawn, _simultaneous_tails(drawn) if all_k_at_once else TAILS)


def _simultaneous_tails(draws: np.ndarray) -> tuple[float, float]:
    """Return the quantiles between which 95% of the drawn curves stay at every k (Besag et al., 1995)."""
    ranks = draws.argsort(0).argsort(0) / (len(draws) - 1)
    tail = float(np.quantile(np.minimum(ranks, 1 - ranks).min(1), 2 * TAILS[0]))
    return tail, 1 - tail


def subsampled(
    suite: Sequence[tuple[np.ndarray, np.ndarray]], size: int, ks: Sequence[int], seed: int
) -> np.ndarray:
    """pass@k of `size` samples drawn from each problem's n, many times: `[SUBSAMPLES, ks]`.

    `suite` holds each benchmark's sample counts and success counts.
    """
    rng = np.random.default_rng(seed)
    table = pass_curves(np.full(size + 1, size), np.arange(size + 1), max(ks))[:, np.array(ks) - 1]
    total, order = np.zeros((SUBSAMPLES, len(ks))), rng.permutation(SUBSAMPLES)
    for samples, successes in suite:
        weighted = (table / (len(samples) * len(suite))).astype(np.float32)
        for (n, c), count in Counter(zip(samples.tolist(), successes.tolist(), strict=True)).items():
            if c in (0, n):
                total += count * table[size * c // n] / (len(samples) * len(suite))
                continue
            # Drawing anew for each problem is slow. Equal problems read one shuffled list of draws, each from
            # a random place of its own.
            draws = weighted.take(_hypergeometric_quantiles(n, c, size)[order], 0)
            for start in rng.integers(SUBSAMPLES, size=count):
                total[: SUBSAMPLES - start] += draws[start:]
                total[SUBSAMPLES - start :] += draws[:start]
    return total


def _hypergeometric_quantiles(n: int, c: int, size: int) -> np.ndarray:
    """Return SUBSAMPLES evenly spaced quantiles of the number of successes among `size` of n samples."""
    found = np.arange(max(0, size - (n - c)), min(c, size) + 1)
    logits = -sum(gammaln(part + 1) for part in (found, c - found, size - found, n - c - size + found))
    ends = np.rint(softmax(logits).cumsum() * SUBSAMPLES).astype(int)
    return found.repeat(np.diff(ends, prepend=0))


def subsampling_test(base: np.ndarray, other: np.ndarray) -> Estimate:
    """The paper's test, on two results of `subsampled`."""
    return _from_draws((other - base).mean(0), other - base)


def clustered_mean(clusters: Sequence[Sequence[float]]) -> tuple[float, list[float] | None]:
    """The mean of all values, with a 95% interval from a bootstrap over clusters, unless they are too few."""
    sums, sizes = np.array([(sum(values), len(values)) for values in clusters]).T
    mean = float(sums.sum() / sizes.sum())
    if len(clusters) < 5:
        return mean, None
    weights = np.random.default_rng(0).dirichlet(np.ones(len(clusters)), BOOTSTRAPS)
    return mean, np.quantile(weights @ sums / (weights @ sizes), TAILS).tolist()


def mean_over_seeds(values: Sequence[float]) -> tuple[float, float | None]:
    """The mean, and half the width of Student's 95% interval, which one seed cannot give."""
    count = len(values)
    half_width = stdtrit(count - 1, TAILS[1]) * np.std(values, ddof=1) / count**0.5 if count > 1 else None
    return float(np.mean(values)), None if half_width is None else float(half_width)


def detectable_difference(deviation: float, seeds: int) -> float:
    """The difference that a paired t-test finds with 80% power, given its standard deviation over seeds."""
    return float(nctdtrinc(seeds - 1, 0.2, stdtrit(seeds - 1, TAILS[1])) * deviation / seeds**0.5)


def seeds_needed(deviation: float, difference: float) -> int:
    """The fewest seeds with which `detectable_difference` is at most `difference`."""
    return next(
        seeds for seeds in itertools.count(2) if detectable_difference(deviation, seeds) <= difference
    )


def crossover(difference: np.ndarray) -> int | None:
    """Return the k from which a model stays below its base, given their difference at k = 1, 2, 3..."""
    level_or_above = np.flatnonzero(difference > -1e-12)
    start = level_or_above[-1] + 1 if len(level_or_above) else 0
    return int(start) + 1 if start < len(difference) else None


def k_ranges(holds: np.ndarray) -> list[list[int]]:
    """Return the first and last k of each stretch in which something holds, given that at k = 1, 2, 3..."""
    edges = np.flatnonzero(np.diff(np.r_[False, holds, False])).reshape(-1, 2)
    return [[int(start) + 1, int(stop)] for start, stop in edges]


def _from_draws(value: np.ndarray, draws: np.ndarray, tails: Sequence[float] = TAILS) -> Estimate:
    low, high = np.quantile(draws, tails, axis=0)
    beyond = np.minimum((draws <= 1e-12).sum(0), (draws >= -1e-12).sum(0))
    p_value = np.minimum(1, 2 * (beyond + 1) / (len(draws) + 1))
    return Estimate(value, np.minimum(low, value), np.maximum(high, value), p_value)
