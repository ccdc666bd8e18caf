"""Compare the choice of a sampled `fgrpo recover` with that of an exhaustive search on exact scores.

Each argument is a run on mazes. Both choices are scored exactly, on the problems that the searches used.
"""

import argparse
from pathlib import Path
from statistics import fmean

import fgrpo


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, nargs="+")
    parser.add_argument("--out", type=Path, required=True)
    given = parser.parse_args()
    print(
        "| Run | Exhaustive: weight, T | pass@1 / pass@256 | Sampled: weight, T | pass@1 / pass@256 | "
        "Samples |"
    )
    print("|---|---|---|---|---|---|")
    results = []
    for run in given.runs:
        exact = fgrpo.recover(run, exact=True, out=given.out / run.name / "exact")
        seed = fgrpo.load(run).config["seed"]
        sampled = fgrpo.recover(
            run, samples=256, seed=seed, sampling_batch_size=1024, out=given.out / run.name / "sampled"
        )
        trials = {(trial["weight"], trial["temperature"]): trial for trial in exact["trials"]}
        best, chosen = (trials[found["weight"], found["temperature"]] for found in (exact, sampled))
        cells = [
            f"{t['weight']:g}, {t['temperature']:g} | {100 * t['pass_at_1']:.1f} / {100 * t['pass_at_k']:.1f}"
            for t in (best, chosen)
        ]
        print(f"| {run.name} | {' | '.join(cells)} | {sampled['samples_drawn']:,} |", flush=True)
        results.append(
            [100 * (chosen[key] - best[key]) for key in ("pass_at_1", "pass_at_k")]
            + [sampled["samples_drawn"]]
        )
    means = map(fmean, zip(*results, strict=True))
    print("Mean: pass@1 {:+.2f} points, pass@256 {:+.2f} points, {:,.0f} samples".format(*means))


if __name__ == "__main__":
    main()
