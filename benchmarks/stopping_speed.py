"""Time an evaluation with and without `--max-successes`, in turns."""

import argparse
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from fgrpo.runtime.machine import set_torch_defaults

set_torch_defaults()

import fgrpo  # noqa: E402


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--samples", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--dtype", default="auto")
    given = parser.parse_args()
    job = {
        "model": given.run,
        "data": f"held-out={given.run}/heldout/start/problems.jsonl",
        "dtype": given.dtype,
    }
    seconds, drawn = {None: 0.0, 8: 0.0}, {}
    with TemporaryDirectory() as folder:
        fgrpo.evaluate(**job, samples=1, limit=2, out=Path(folder, "imports"))
        for number, most in enumerate([*seconds] * given.rounds):
            began = time.perf_counter()
            summary = fgrpo.evaluate(
                **job, samples=given.samples, max_successes=most, out=Path(folder, str(number))
            )
            seconds[most] += (took := time.perf_counter() - began)
            (found,) = summary["benchmarks"].values()
            drawn[most] = found["samples_drawn"]
            scores = ", ".join(f"pass@{k} {found['pass_at_k'][str(k)]:.1%}" for k in (1, given.samples))
            print(f"max_successes {most}: {drawn[most]:,} samples in {took:.0f} s, {scores}", flush=True)
    print(
        f"Saved: {1 - drawn[8] / drawn[None]:.1%} of the samples, and "
        f"{1 - seconds[8] / seconds[None]:.1%} of the time"
    )


if __name__ == "__main__":
    main()
