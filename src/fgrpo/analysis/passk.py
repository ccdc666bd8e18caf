"""pass@k, estimated from samples or exact from a probability."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from fgrpo.errors import InputError


def pass_at_k(n: int, c: int, k: int) -> float:
    """The unbiased estimate `1 - C(n-c, k) / C(n, k)`, from `n` samples of which `c` are correct."""
    if any(value != int(value) for value in (n, c, k)):
        raise InputError(f"n, c and k must be whole numbers, not {n}, {c} and {k}.")
    if not 0 <= c <= n:
        raise InputError(f"c must lie between 0 and n = {n}, not {c}.")
    if not 1 <= k <= n:
        raise InputError(f"k must lie between 1 and n = {n}, not {k}: a larger k needs more samples.")
    if n - c < k:
        return 1.0
    return abs(math.expm1(np.log1p(-k / np.arange(n - c + 1, n + 1)).sum()))


def pass_curves(
    samples: np.ndarray, successes: np.ndarray, largest_k: int, max_successes: int | None = None
) -> np.ndarray:
    """`pass_at_k` of each problem at every k from 1: `[problems, largest_k]`.

    A problem whose sampling stopped at `max_successes` ends with a success by design. Leaving that one
    out keeps the estimate unbiased (Girshick, Mosteller and Savage, 1946).
    """
    stopped = successes == max_successes
    drawn = np.arange(largest_k)
    wrong, left = (samples - successes)[:, None] - drawn, (samples - stopped)[:, None] - drawn
    return 1 - np.cumprod(wrong.clip(min=0) / left.clip(min=1), axis=1)


def stop_at(outcomes: Sequence[bool], max_successes: int | None) -> tuple[int, int]:
    """Return the samples and the successes up to that many successes, or of all the outcomes."""
    successes = 0
    for samples, correct in enumerate(outcomes, 1):
        successes += correct
        if successes == max_successes:
            return samples, successes
    return len(outcomes), successes


@lru_cache(maxsize=4096)
def chance_unsolved(samples: int, successes: int, first: tuple[int, ...], second: tuple[int, ...]) -> float:
    """The chance that only the first of two equal models solves a problem, given the totals of both.

    Each model's rule is its most samples and its most successes. All orders of the outcomes that the rules
    can produce are then equally likely.
    """
    orders = {
        (m, c): ways * _orders(*second).get((samples - m, successes - c), 0)
        for (m, c), ways in _orders(*first).items()
    }
    return sum(ways for (_, c), ways in orders.items() if 0 < c == successes) / sum(orders.values())


@lru_cache(maxsize=8)
def _orders(cap: int, most: int) -> dict[tuple[int, int], int]:
    """Count the sequences of outcomes with which sampling ends at each number of samples and successes."""
    stopped = {(m, most): math.comb(m - 1, most - 1) for m in range(most, cap + 1)}
    return stopped | {(cap, c): math.comb(cap, c) for c in range(min(most, cap + 1))}


def exact_pass_at_k(success: np.ndarray, k: int | np.ndarray) -> np.ndarray:
    """`1 - (1 - success)^k`, accurate for tiny probabilities too."""
    with np.errstate(divide="ignore"):
        return np.abs(np.expm1(k * np.log1p(-success)))


def temporal_pass_curves(curves: Sequence[np.ndarray]) -> np.ndarray:
    """pass@k when checkpoints take turns, in this order, to give the k samples, from their own curves."""
    ks, count = np.arange(1, curves[0].shape[1] + 1), len(curves)
    # With a column for no samples at all, which always misses.
    misses = (1 - np.pad(curve, ((0, 0), (1, 0))) for curve in curves)
    return 1 - np.prod([miss[:, (ks + count - 1 - turn) // count] for turn, miss in enumerate(misses)], 0)


def powers_of_two_up_to(n: int) -> list[int]:
    """Return 1, 2, 4 and so on, and finally n."""
    return sorted({*(2**power for power in range(n.bit_length())), n})
