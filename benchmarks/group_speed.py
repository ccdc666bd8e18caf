"""Time training steps with fixed groups and with groups that stop early, for the same rollouts."""

import argparse
from collections import defaultdict
from itertools import product
from statistics import fmean, median
from tempfile import TemporaryDirectory

from fgrpo.runtime.machine import set_torch_defaults

set_torch_defaults()

import fgrpo  # noqa: E402
from fgrpo.training.recipe import resolve_settings  # noqa: E402

_SETTLING = 2  # steps, in which the number of problems finds its level
_STOPPING = {"max_successes": 1, "group_size": 32}
ARMS = {
    "fixed": {},
    "stop-1": _STOPPING,
    "stop-2": _STOPPING | {"max_successes": 2},
    "stop-1-doubling": _STOPPING | {"group_growth": 2},
    "fixed-roulette": {"negligible_weight": 0.05},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe")
    parser.add_argument("--model", required=True, help="a model that solves some of the recipe's problems")
    parser.add_argument("--steps", type=int, default=10, help="that are timed in each turn")
    parser.add_argument("--turns", type=int, default=5, help="that each arm takes")
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=ARMS)
    given = parser.parse_args()
    # With a rate of 0, every arm samples the same model.
    job = {"model": given.model, "algorithm": "recommended", "lr": 0, "steps": _SETTLING + given.steps}
    job |= {"sft_steps": 0, "eval_limit": 1, "eval_every": 0, "eval_at_start": False, "save_every": 0}
    fixed = resolve_settings(given.recipe, {}, resume=False)
    budget, arms = fixed.batch_rollouts, dict.fromkeys(["fixed", *given.arms])
    seconds, sizes = defaultdict(list), defaultdict(list)
    for turn, name in product(range(given.turns), arms):
        changes = ARMS[name] | ({"rollouts_per_step": budget} if "max_successes" in ARMS[name] else {})
        with TemporaryDirectory() as out:
            rows = fgrpo.train(given.recipe, **job, **changes, seed=turn, out=out).metrics[_SETTLING:]
        rollouts = sum(row["rollouts"] for row in rows)
        seconds[name].append(budget * sum(row["seconds"] for row in rows) / rollouts)
        sizes[name].append(rollouts / sum(row.get("problems", fixed.prompts_per_step) for row in rows))
    for name in arms:
        ratios = [own / usual for own, usual in zip(seconds[name], seconds["fixed"], strict=True)]
        print(
            f"{name}: mean group {fmean(sizes[name]):.1f}, {median(seconds[name]):.2f} s a step, "
            f"{median(ratios):.2f} times ({min(ratios):.2f} to {max(ratios):.2f})"
        )


if __name__ == "__main__":
    main()
