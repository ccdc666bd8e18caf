"""An evaluation on disk. It is read in one pass that keeps counts and byte offsets, never completions."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from fgrpo.disk import read_config, read_rows, scan_rows
from fgrpo.errors import InputError
from fgrpo.evaluation.passk import exact_pass_at_k, pass_curves
from fgrpo.sampling.completion import Completion
from fgrpo.tasks.benchmarks import SUITES
from fgrpo.tasks.manifest import digest
from fgrpo.tasks.problem import Messages, Problem
from fgrpo.verifiers.verdict import Verdict

KIND = "evaluation"
PROBLEMS, SAMPLES, FAILURES, SUMMARY = "problems.jsonl", "samples.jsonl", "failures.jsonl", "summary.json"
EXACT_UP_TO = 1024
UNGRADABLE = "its answer is missing or unreadable"


def problem_row(benchmark: str, problem: Problem, messages: Messages | None = None) -> dict[str, Any]:
    """`key` pairs a problem across evaluations, whatever its id and the template around it."""
    key = digest(problem.key or problem.id)
    return {
        "benchmark": benchmark,
        "problem_id": problem.id,
        "key": key,
        "prompt": problem.prompt,
        "answer": problem.answer,
        "messages": messages,
    }


def sample_row(
    benchmark: str, problem: Problem, index: int, completion: Completion, verdict: Verdict
) -> dict[str, Any]:
    undecided = "it gave no verdict" if verdict.reward is None and verdict.correct is not None else None
    optional = {
        "extracted": verdict.extracted,
        "failure": verdict.failure or undecided,
        "scores": verdict.scores,
        "tokens": completion.tokens,
    }
    return {
        "benchmark": benchmark,
        "problem_id": problem.id,
        "index": index,
        "completion": completion.text,
        "correct": verdict.correct,
        "finished": completion.finished,
        **{name: value for name, value in optional.items() if value},
    }


@dataclass
class Tally:
    """One problem's samples."""

    id: str
    offset: int  # of its row in problems.jsonl
    exact: float | None  # its probability of success, where that is known and nothing was sampled
    samples: int = 0
    successes: int = 0
    examples: dict[bool, int] = field(default_factory=dict)  # offsets of a right and a wrong sample
    votes: Counter[int] = field(default_factory=Counter)
    right_votes: Counter[int] = field(default_factory=Counter)

    @property
    def majority(self) -> float:
        """Whether the commonest answer is right. Tied answers share the credit."""
        most = max(self.votes.values(), default=0)
        leaders = [self.right_votes[answer] / most for answer, count in self.votes.items() if count == most]
        return sum(leaders) / max(1, len(leaders))


@dataclass
class Benchmark:
    tallies: dict[str, Tally] = field(default_factory=dict)  # by key; only problems that have a result
    totals: Counter[str] = field(default_factory=Counter)
    reasons: dict[str, str] = field(default_factory=dict)  # the first `failure` and the first `error`

    @property
    def exact(self) -> bool:
        return any(tally.exact is not None for tally in self.tallies.values())

    @property
    def largest_k(self) -> int:
        return (
            EXACT_UP_TO if self.exact else min((tally.samples for tally in self.tallies.values()), default=0)
        )

    def counts(self, keys: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """Samples and successes."""
        samples, successes = np.array(
            [(self.tallies[key].samples, self.tallies[key].successes) for key in keys]
        ).T
        return samples, successes

    def curves(self, largest_k: int, keys: Sequence[str] | None = None) -> np.ndarray:
        """pass@1 to pass@largest_k of each problem."""
        keys = list(self.tallies) if keys is None else keys
        if self.exact:
            success = np.array([self.tallies[key].exact for key in keys])
            return exact_pass_at_k(success[:, None], np.arange(1, largest_k + 1))
        return pass_curves(*self.counts(keys), largest_k)


@dataclass(frozen=True)
class Evaluation:
    folder: Path
    config: Mapping[str, Any]
    benchmarks: dict[str, Benchmark]

    @property
    def scopes(self) -> dict[str, list[str]]:
        """What is reported on: each suite with several of its benchmarks here, then each benchmark."""
        present = [name for name, benchmark in self.benchmarks.items() if benchmark.tallies]
        suites = {suite: [name for name in members if name in present] for suite, members in SUITES.items()}
        return {suite: names for suite, names in suites.items() if len(names) > 1} | {
            name: [name] for name in present
        }


def read_evaluation(folder: Path) -> Evaluation:
    config = read_config(folder)
    if config["kind"] != KIND:
        raise InputError(f"{folder} is not an evaluation. Make one with `fgrpo eval` or `fgrpo score`.")
    benchmarks: dict[str, Benchmark] = {}
    by_id: dict[tuple[str, str], Tally] = {}
    try:
        for span, row in scan_rows(folder / PROBLEMS):
            tallies, key = benchmarks.setdefault(row["benchmark"], Benchmark()).tallies, row["key"]
            while key in tallies:  # the same prompt with another answer
                key += "+"
            tally = Tally(row["problem_id"], span.start, row.get("success"))
            tallies[key] = by_id[row["benchmark"], tally.id] = tally
        for span, row in scan_rows(folder / SAMPLES):
            benchmark = benchmarks[row["benchmark"]]
            benchmark.reasons = {
                key: row[key] for key in ("failure", "error") if key in row
            } | benchmark.reasons
            if row["correct"] is None:
                benchmark.totals["missing_samples"] += 1
            else:
                _count(by_id[row["benchmark"], row["problem_id"]], benchmark.totals, row, span.start)
        for row in read_rows(folder / FAILURES):
            benchmarks[row["benchmark"]].totals["missing_samples"] += row["samples"]
            benchmarks[row["benchmark"]].reasons.setdefault("error", row["error"])
    except (KeyError, TypeError) as error:
        raise InputError(f"{folder} is damaged: a row lacks or misnames {error}.") from None
    for benchmark in benchmarks.values():
        kept = {
            key: tally for key, tally in benchmark.tallies.items() if tally.samples or tally.exact is not None
        }
        benchmark.totals["left_out"] = len(benchmark.tallies) - len(kept)
        benchmark.tallies = kept
    return Evaluation(folder, config, benchmarks)


def _count(tally: Tally, totals: Counter[str], row: Mapping[str, Any], offset: int) -> None:
    tally.samples += 1
    tally.successes += row["correct"]
    tally.examples.setdefault(row["correct"], offset)
    if "extracted" in row:
        tally.votes[hash(row["extracted"])] += 1
        tally.right_votes[hash(row["extracted"])] += row["correct"]
    totals["samples"] += 1
    totals["truncated"] += not row["finished"]
    totals["verifier_failures"] += "failure" in row
    totals.update(row.get("scores"))
