"""Peak memory of `fgrpo report` on two evaluations of 500 problems x 1,024 samples of 2 kB (1 GB each)."""

import resource
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from fgrpo.data.problem import Problem
from fgrpo.evaluation import store
from fgrpo.rollout.rollout import Rollout
from fgrpo.storage.files import append_rows, write_rows
from fgrpo.storage.folders import write_config
from fgrpo.verifiers.verdict import Verdict


def write(folder: Path, rates: np.ndarray, rng: np.random.Generator) -> None:
    folder.mkdir()
    problems = [Problem(str(number), f"Problem {number}", "1") for number in range(len(rates))]
    write_config(folder, store.KIND, {})
    write_rows(folder / store.PROBLEMS, [store.problem_row("large", p) for p in problems])
    for problem, rate in zip(problems, rates, strict=True):
        # Every wrong answer differs, which is the most that the majority vote can be made to hold.
        verdicts = [
            Verdict.binary(right, "1" if right else f"x{i}")
            for i, right in enumerate((rng.random(1024) < rate).tolist())
        ]
        rows = (
            store.sample_row("large", problem, i, Rollout(rng.bytes(1024).hex()), v)
            for i, v in enumerate(verdicts)
        )
        append_rows(folder / store.SAMPLES, rows)


def main() -> None:
    rng = np.random.default_rng(0)
    rates = rng.beta(0.3, 0.8, 500)
    with TemporaryDirectory() as scratch:
        write(base := Path(scratch) / "base", rates, rng)
        write(trained := Path(scratch) / "trained", np.minimum(1, 2 * rates**1.5), rng)
        began = time.perf_counter()
        subprocess.run([sys.executable, "-m", "fgrpo", "report", base, trained], check=True)
        peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / (
            2**20 if sys.platform == "darwin" else 2**10
        )
        print(f"Peak memory {peak:.0f} MiB, {time.perf_counter() - began:.0f} s")


if __name__ == "__main__":
    main()
