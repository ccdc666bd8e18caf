"""Time training steps under `recommended`, alone and with each setting that changes a step's work."""

import argparse
from collections import defaultdict
from itertools import product
from statistics import fmean, median
from tempfile import TemporaryDirectory

from fgrpo.runtime.machine import set_torch_defaults

set_torch_defaults()

import fgrpo  # noqa: E402

_WARM_UP = 2  # steps, in which the replay's store fills
ARMS = {
    "plain": {},
    "roulette": {"negligible_weight": 0.05},
    "replay": {"replay_coef": 0.1},
    "kl": {"kl_coef": 0.1},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe")
    parser.add_argument("--model", required=True, help="a model that solves some of the recipe's problems")
    parser.add_argument("--steps", type=int, default=10, help="that are timed in each turn")
    parser.add_argument("--turns", type=int, default=5, help="that each arm takes")
    given = parser.parse_args()
    # With a rate of 0, every arm samples the same model.
    job = {"model": given.model, "algorithm": "recommended", "lr": 0, "steps": _WARM_UP + given.steps}
    job |= {"sft_steps": 0, "eval_limit": 1, "eval_every": 0, "eval_at_start": False, "save_every": 0}
    seconds = defaultdict(list)
    for turn, name in product(range(given.turns), ARMS):
        with TemporaryDirectory() as out:
            rows = fgrpo.train(given.recipe, **job, **ARMS[name], seed=turn, out=out).metrics[_WARM_UP:]
        seconds[name].append(fmean(row["seconds"] for row in rows))
    for name in ARMS:
        ratios = [own / usual for own, usual in zip(seconds[name], seconds["plain"], strict=True)]
        print(
            f"{name}: {median(seconds[name]):.2f} s a step, "
            f"{median(ratios):.2f} times ({min(ratios):.2f} to {max(ratios):.2f})"
        )


if __name__ == "__main__":
    main()
