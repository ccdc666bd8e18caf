"""The posterior distribution of each problem's success probability, given a few samples."""

import numpy as np
from scipy.special import betaln, expit, softmax

_DRAWS = 1000
_VALUES = 1_000_000  # the most values drawn in total, though each problem gets at least 100


def success_draws(samples: np.ndarray, successes: np.ndarray) -> np.ndarray:
    """Draws from the posterior, `[draws, problems]`.

    The problems share a beta prior whose mean and concentration are inferred too. The other problems
    therefore inform how likely a problem with no success is to be solvable.
    """
    mean, concentration = (
        axis.ravel() for axis in np.meshgrid(expit(np.linspace(-12, 12, 601)), np.geomspace(0.02, 2000, 101))
    )
    alpha, beta = mean * concentration, (1 - mean) * concentration
    # Jeffreys' prior on the mean, and a flat one on the concentration's logarithm.
    log_density = np.log(mean * (1 - mean)) / 2 - len(samples) * betaln(alpha, beta)
    for (n, c), count in zip(*np.unique(np.c_[samples, successes], axis=0, return_counts=True), strict=True):
        log_density += count * betaln(alpha + c, beta + n - c)
    rng = np.random.default_rng(0)
    draws = min(_DRAWS, max(100, _VALUES // len(samples)))
    chosen = rng.choice(len(alpha), draws, p=softmax(log_density))[:, None]
    return rng.beta(alpha[chosen] + successes, beta[chosen] + samples - successes)
