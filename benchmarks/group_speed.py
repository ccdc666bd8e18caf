"""Time training steps with fixed groups and with groups that stop early, for the same rollouts."""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

from fgrpo.runtime.machine import set_torch_defaults

set_torch_defaults()

import fgrpo  # noqa: E402
from fgrpo.training.recipe import resolve_settings  # noqa: E402

_SETTLING = 3  # steps, in which the number of problems finds its level


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe")
    parser.add_argument("--model", required=True, help="a model that solves some of the recipe's problems")
    parser.add_argument("--steps", type=int, default=20)
    given = parser.parse_args()
    job = {"model": given.model, "algorithm": "recommended", "steps": given.steps, "sft_steps": 0, "lr": 0}
    job |= {
        "eval_limit": 1,
        "eval_every": 0,
        "eval_at_start": False,
        "save_every": 0,
        "negligible_weight": 0.05,
    }
    budget = resolve_settings(given.recipe, {}, resume=False).batch_rollouts
    arms = {"groups of 8": {}, "the same without roulette": {"negligible_weight": 0}} | {
        f"max_successes {most}": {"max_successes": most, "group_size": 32, "rollouts_per_step": budget}
        for most in (1, 2)
    }
    fixed = 0.0
    with TemporaryDirectory() as folder:
        for name, changes in arms.items():
            rows = fgrpo.train(given.recipe, **job, **changes, out=Path(folder, name)).metrics[_SETTLING:]
            rollouts = sum(row["rollouts"] for row in rows)
            seconds = budget * sum(row["seconds"] for row in rows) / rollouts
            fixed, size = fixed or seconds, rollouts / sum(r.get("problems", budget / 8) for r in rows)
            print(
                f"{name}: {seconds:.2f} s a step, {seconds / fixed:.2f} times, mean group {size:.1f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
