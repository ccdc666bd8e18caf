"""How often the 95% intervals cover the truth, in simulation.

Each trial draws problems from a population whose pass@k is known, then samples from two models.
The second is sharper than the first, as after RL: likelier on easy problems, less so on hard ones.
"""

import argparse

import numpy as np
from scipy.special import expit, logit

from fgrpo.analysis.passk import exact_pass_at_k, pass_curves, stop_at
from fgrpo.analysis.statistics import Estimate, mean_interval, paired_bootstrap

POPULATIONS = {"hard": (0.2, 1.5), "mixed": (0.4, 0.4), "easy": (1.2, 0.4)}  # beta laws of the success rate
SAMPLES, KS = 64, np.array([1, 8, 64])


def coverage(
    population: str, problems: int, trials: int, benchmarks: int = 1, max_successes: int | None = None
) -> np.ndarray:
    """Shares covered: the score at each of `KS`, the change at each, and the band at all k at once."""
    rng, every_k = np.random.default_rng([1, problems]), np.arange(1, SAMPLES + 1)
    base = rng.beta(*POPULATIONS[population], 200_000).clip(1e-12, 1 - 1e-12)
    trained = expit(1.5 * logit(base) + 1 + rng.normal(size=len(base)))
    truth, trained_truth = (exact_pass_at_k(rates[:, None], every_k).mean(0) for rates in (base, trained))

    def curves(rates: np.ndarray) -> np.ndarray:
        outcomes = (rng.random((problems, SAMPLES)) < rates[:, None]).tolist()
        samples, successes = np.array([stop_at(row, max_successes) for row in outcomes]).T
        return pass_curves(samples, successes, SAMPLES, max_successes)

    def holds(estimate: Estimate, value: np.ndarray) -> np.ndarray:
        return (estimate.low <= value) & (value <= estimate.high)

    covered = []
    for _ in range(trials):
        drawn = rng.integers(len(base), size=(benchmarks, problems))
        before = [curves(base[chosen]) for chosen in drawn]
        changes = [curves(trained[chosen]) - own for chosen, own in zip(drawn, before, strict=True)]
        score = holds(mean_interval(before), truth)
        change = holds(
            paired_bootstrap([c[:, KS - 1] for c in changes], 1000), (trained_truth - truth)[KS - 1]
        )
        band = holds(paired_bootstrap(changes, 1000, all_k_at_once=True), trained_truth - truth)
        covered.append([*score[KS - 1], *change, band.all()])
    return np.mean(covered, 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1000)
    parser.add_argument("--max-successes", type=int)
    given = parser.parse_args()
    ks = ", ".join(map(str, KS))
    print(f"| Problems | Population | Score, k = {ks} | Change, same k | Band |\n|---|---|---|---|---|")
    results = []
    for benchmarks, problems in [(1, 30), (1, 200), (4, 30)]:
        for population in POPULATIONS:
            results.append(coverage(population, problems, given.trials, benchmarks, given.max_successes))
            cells = [
                ", ".join(f"{100 * share:.1f}" for share in part) for part in np.split(results[-1], [3, 6])
            ]
            print(f"| {benchmarks} x {problems} | {population} | {' | '.join(cells)} |", flush=True)
    means = (part.mean() for part in np.split(np.mean(results, 0), [3, 6]))
    print("Mean: score {:.1%}, change {:.1%}, band {:.1%}".format(*means))


if __name__ == "__main__":
    main()
