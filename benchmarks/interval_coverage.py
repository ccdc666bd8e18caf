"""How often the 95% intervals cover the truth, in simulation.

Each trial draws problems from a population whose pass@k is known, then samples from two models.
The second is sharper than the first, as after RL: likelier on easy problems, less so on hard ones.
"""

import argparse

import numpy as np
from scipy.special import expit, logit

from fgrpo.analysis.passk import exact_pass_at_k, pass_curves
from fgrpo.analysis.statistics import mean_interval, paired_bootstrap

POPULATIONS = {"hard": (0.2, 1.5), "mixed": (0.4, 0.4), "easy": (1.2, 0.4)}  # beta laws of the success rate
SAMPLES, KS = 64, np.array([1, 8, 64])


def coverage(population: str, problems: int, trials: int, benchmarks: int = 1) -> np.ndarray:
    """Shares covered, `[score or change, k]`."""
    rng = np.random.default_rng([1, problems])
    base = rng.beta(*POPULATIONS[population], 200_000).clip(1e-12, 1 - 1e-12)
    trained = expit(1.5 * logit(base) + 1 + rng.normal(size=len(base)))
    truth, trained_truth = (exact_pass_at_k(rates[:, None], KS).mean(0) for rates in (base, trained))

    def curves(rates: np.ndarray) -> np.ndarray:
        return pass_curves(np.full(problems, SAMPLES), rng.binomial(SAMPLES, rates), SAMPLES)[:, KS - 1]

    covered = np.zeros((2, len(KS)))
    for _ in range(trials):
        drawn = rng.integers(len(base), size=(benchmarks, problems))
        before = [curves(base[chosen]) for chosen in drawn]
        changes = [curves(trained[chosen]) - own for chosen, own in zip(drawn, before, strict=True)]
        score, change = mean_interval(before), paired_bootstrap(changes, draws=1000)
        covered[0] += (score.low <= truth) & (truth <= score.high)
        covered[1] += (change.low <= trained_truth - truth) & (trained_truth - truth <= change.high)
    return covered / trials


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1000)
    trials = parser.parse_args().trials
    print(
        f"| Problems | Population | Score, k = {', '.join(map(str, KS))} | Change, same k "
        "|\n|---|---|---|---|"
    )
    results = []
    for benchmarks, problems in [(1, 30), (1, 200), (4, 30)]:
        for population in POPULATIONS:
            results.append(coverage(population, problems, trials, benchmarks))
            cells = [", ".join(f"{100 * share:.1f}" for share in row) for row in results[-1]]
            print(f"| {benchmarks} x {problems} | {population} | {' | '.join(cells)} |", flush=True)
    print("Mean: score {:.1%}, change {:.1%}".format(*np.mean(results, (0, 2))))


if __name__ == "__main__":
    main()
