"""Count the simulated healthy runs in which a collapse or an exploit is reported at any step.

They are as noisy as can be: most problems are always or never solved, and many failures are cut off.
"""

import argparse
from itertools import cycle, islice

import numpy as np

from fgrpo.analysis.diagnosis import find_collapse, find_exploits

TRENDS = [(0.02, 0.05), (0.1, 0.6), (0.5, 0.5), (0.6, 0.99), (0.5, 0.35)]  # the first and last success rate


def alarms(prompts: int, runs: int, steps: int, seed: int = 0) -> dict[str, int]:
    rng, config = np.random.default_rng([seed, prompts]), {"group_size": 8, "lr": 1e-6}
    counts = {"collapse": 0, "exploit": 0}
    for first, last in islice(cycle(TRENDS), runs):
        rows, collapse, exploit = [], False, False
        for step, level in enumerate(np.linspace(first, last, steps), 1):
            rates = rng.binomial(8, rng.beta(0.3 * level, 0.3 * (1 - level), prompts)) / 8
            cut_off = (1 - rates) * (rng.random(prompts) < 0.5)
            metrics = {
                "success_rate": rates,
                "truncated": cut_off,
                "length_mean": rng.lognormal(5, 0.5, prompts),
            }
            rows.append(
                {"step": step, "rollouts": 8 * prompts} | {k: float(v.mean()) for k, v in metrics.items()}
            )
            collapse |= bool(find_collapse(rows, config))
            exploit |= bool(find_exploits(rows, config))
        counts["collapse"] += collapse
        counts["exploit"] += exploit
    return counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    given = parser.parse_args()
    for prompts in (4, 8, 32):
        print(f"{prompts} prompts a step: {alarms(prompts, given.runs, given.steps, given.seed)}", flush=True)
