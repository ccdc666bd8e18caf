"""A run's held-out evaluations. They are stored in the format of `fgrpo eval`, so reports read both alike."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fgrpo.analysis.passk import powers_of_two_up_to
from fgrpo.analysis.retention import retention
from fgrpo.analysis.statistics import paired_bootstrap
from fgrpo.data.problem import Problem
from fgrpo.evaluation import store
from fgrpo.rollout.collector import GroupRequest, RolloutCollector
from fgrpo.rollout.settings import SeedPurpose
from fgrpo.storage.files import atomic_directory, read_rows, write_rows
from fgrpo.storage.folders import write_config
from fgrpo.training.folder import RunFolder
from fgrpo.verifiers.verdict import GRADER_VERSION

log = logging.getLogger(__name__)

_NOTABLE_FALL = 0.01  # exact scores can make a trifling fall significant


@dataclass
class HeldOutEvaluator:
    folder: RunFolder
    name: str  # of the benchmark in the stored evaluation
    problems: Sequence[Problem]
    collector: RolloutCollector
    samples: int
    seed: int
    source: str  # the data's name for the verifier
    score_exactly: Callable[[], list[dict[str, Any]]] | None  # replaces sampling where the task allows it
    conditions: Mapping[str, Any]  # the settings that the stored evaluation records
    watched_k: int | None = None  # a k to log and to warn about, in place of 256 or the largest

    def __post_init__(self) -> None:
        self._rows = [
            store.problem_row(self.name, problem, self.collector.render(problem).messages)
            for problem in self.problems
        ]
        self._rows_at_start = read_rows(self.folder.first_evaluation / store.PROBLEMS)  # if resuming
        self._start: store.Benchmark | None = None
        if self._rows_at_start:
            self._start = store.read_evaluation(self.folder.first_evaluation).benchmarks.get(self.name)
        self._warned = False

    def evaluate(self, step: int) -> dict[str, Any] | None:
        """Store an evaluation and return its row for evals.jsonl. Other ranks sample and return None."""
        groups = [] if self.score_exactly else self.collector.collect(self._requests(), step)
        if not self.collector.distributed.is_main:
            return None
        rows = self._rows
        if self.score_exactly:
            rows = [row | scores for row, scores in zip(rows, self.score_exactly(), strict=True)]
        samples = [row for group in groups for row in store.sample_rows(self.name, group)]
        with atomic_directory(
            self.folder.latest_evaluation if step else self.folder.first_evaluation
        ) as draft:
            if samples:
                write_rows(draft / store.SAMPLES, samples)
            write_rows(draft / store.PROBLEMS, rows)
            write_config(
                draft, store.KIND, {"step": step, **self.conditions, "grader_version": GRADER_VERSION}
            )
        if step == 0:
            self._rows_at_start = rows

        counter = store.SampleCounter(rows)
        for sample in samples:
            counter.add_sample(sample)
        benchmark = counter.benchmarks()[self.name]
        passes = benchmark.curves(benchmark.largest_k).mean(0)
        ks = sorted({*powers_of_two_up_to(benchmark.largest_k), self.watched_k or 1})
        if step == 0:
            self._start = benchmark
        elif self._start and not self._warned:
            self._warned = _warn_of_fall(self._start, benchmark, self.watched_k or 256, step)
        return {
            "problems": len(rows),
            "samples": None if self.score_exactly else self.samples,
            "pass_at_k": {str(k): float(passes[k - 1]) for k in ks},
            **{count: benchmark.totals[count] for count in ("truncated", "verifier_failures")},
            **(retention(self._rows_at_start, rows) if step else {}),
        }

    def _requests(self) -> list[GroupRequest]:
        # Every evaluation of a run uses the same random numbers, so any change is due to the model.
        return [
            GroupRequest(
                problem, range(self.samples), (self.seed, SeedPurpose.EVALUATION, number), self.source
            )
            for number, problem in enumerate(self.problems)
        ]


def _warn_of_fall(start: store.Benchmark, now: store.Benchmark, k: int, step: int) -> bool:
    """Warn, and return True, if the 95% interval of the change in pass@k lies below 0."""
    k, keys = min(k, start.largest_k, now.largest_k), [key for key in now.tallies if key in start.tallies]
    if not keys:
        return False
    change = paired_bootstrap([(now.curves(k, keys) - start.curves(k, keys))[:, -1:]])
    if fell := bool(change.high[0] < 0 and change.value[0] <= -_NOTABLE_FALL):
        log.warning(
            "At step %d, held-out pass@%d is %.1f points below its start (95%% interval: %.1f to %.1f). "
            "A lower lr or a higher gamma slows that, and `fgrpo recover` may get some of it back.",
            *(step, k, *(-100 * part[0] for part in (change.value, change.high, change.low))),
        )
    return fell
