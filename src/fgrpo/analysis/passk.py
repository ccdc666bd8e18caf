"""pass@k, estimated from samples or exact from a probability."""

import math
from collections.abc import Sequence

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


def pass_curves(samples: np.ndarray, successes: np.ndarray, largest_k: int) -> np.ndarray:
    """`pass_at_k` of each problem at every k from 1: `[problems, largest_k]`."""
    left = samples[:, None] - np.arange(largest_k)
    return 1 - np.cumprod((1 - successes[:, None] / left).clip(min=0), axis=1)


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
