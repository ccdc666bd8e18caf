"""An evaluation's stored rows, and the counts made from them. Completions are never kept in memory."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import numpy as np

from fgrpo.analysis.passk import exact_pass_at_k, pass_curves, stop_at, temporal_pass_curves
from fgrpo.data.benchmarks import SUITES
from fgrpo.data.manifest import digest
from fgrpo.data.problem import Messages, Problem
from fgrpo.data.stored import READ_AS, stored_fault, user_columns
from fgrpo.errors import InputError
from fgrpo.rollout.collector import Group
from fgrpo.rollout.rollout import Rollout
from fgrpo.storage.files import read_rows, scan_rows
from fgrpo.storage.folders import read_config
from fgrpo.verifiers.verdict import Verdict

KIND = "evaluation"
PROBLEMS, SAMPLES, FAILURES, SUMMARY = "problems.jsonl", "samples.jsonl", "failures.jsonl", "summary.json"
EXACT_UP_TO = 1024


def problem_key(problem: Problem) -> str:
    return digest(problem.key or problem.id)


def problem_row(benchmark: str, problem: Problem, messages: Messages | None = None) -> dict[str, Any]:
    """Return a row of problems.jsonl. Its `key` matches the problem across evaluations, whatever its id."""
    return {
        "benchmark": benchmark,
        "problem_id": problem.id,
        "key": problem_key(problem),
        "prompt": problem.prompt,
        "answer": problem.answer,
        "messages": messages,
        **user_columns(problem),
    }


def sample_row(
    benchmark: str, problem: Problem, index: int, rollout: Rollout, verdict: Verdict
) -> dict[str, Any]:
    undecided = "it gave no verdict" if verdict.reward is None and verdict.correct is not None else None
    optional = {
        "extracted": verdict.extracted,
        "failure": verdict.failure or undecided,
        "scores": verdict.scores,
        "messages": rollout.messages,
        "tokens": rollout.tokens,
        "completion_tokens": rollout.reported_length,
    }
    return {
        "benchmark": benchmark,
        "problem_id": problem.id,
        "index": index,
        "completion": rollout.text,
        "correct": verdict.correct,
        "finished": rollout.finished,
        **{name: value for name, value in optional.items() if value},
    }


def sample_rows(benchmark: str, group: Group) -> list[dict[str, Any]]:
    samples = zip(group.indices, group.rollouts, group.verdicts, strict=not group.error)
    return [sample_row(benchmark, group.problem, *sample) for sample in samples]


def failure_row(benchmark: str, problem: Problem, indices: Sequence[int], error: str) -> dict[str, Any]:
    place = {"benchmark": benchmark, "problem_id": problem.id}
    return place | {"samples": len(indices), "error": error, "indices": list(indices)}


@dataclass
class Tally:
    """The counts of one problem's samples. Offsets are 0 unless the evaluation was read from disk."""

    id: str
    offset: int  # of its row in problems.jsonl
    exact: float | None  # its probability of success, where that is known and nothing was sampled
    samples: int = 0
    successes: int = 0
    examples: dict[bool, int] = field(default_factory=dict)  # offsets of a right and a wrong sample
    votes: Counter[int] = field(default_factory=Counter)
    right_votes: Counter[int] = field(default_factory=Counter)
    read_as: Mapping[str, Any] = field(default_factory=dict)  # its own verifier and tolerance
    # Only if sampling stops early: each sample's verdict by its index, or None if its request failed.
    verdicts: dict[int, bool | None] = field(default_factory=dict)

    def outcomes(self) -> list[bool]:
        """Return the verdicts up to the first gap. Later samples may be there because they are short."""
        in_order = map(self.verdicts.get, takewhile(self.verdicts.__contains__, count()))
        return [correct for correct in in_order if correct is not None]

    @property
    def majority(self) -> float:
        """Return 1 if the most common answer is correct, and 0 if not. Tied answers share the credit."""
        most = max(self.votes.values(), default=0)
        winners = [self.right_votes[answer] / most for answer, count in self.votes.items() if count == most]
        return sum(winners) / max(1, len(winners))


@dataclass
class Benchmark:
    tallies: dict[str, Tally] = field(default_factory=dict)  # by key; only problems that have a result
    totals: Counter[str] = field(default_factory=Counter)
    reasons: dict[str, str] = field(default_factory=dict)  # the first `failure`, `error` and `fault`
    longest: int = 0  # of the completions and listed solutions, in tokens
    max_successes: int | None = None  # if sampling stopped there,
    max_samples: int = 0  # or else here

    @property
    def exact(self) -> bool:
        return any(tally.exact is not None for tally in self.tallies.values())

    @property
    def largest_k(self) -> int:
        if self.exact:
            return EXACT_UP_TO
        return self.max_samples or min((tally.samples for tally in self.tallies.values()), default=0)

    def on(self, keys: Iterable[str], samples: int) -> "Benchmark":
        """Keep these problems. If sampling stopped early, apply its rule to them, up to so many `samples`.

        A problem that has not ended lowers that limit for all, since the estimate needs one rule.
        """
        tallies, most = {key: self.tallies[key] for key in keys}, self.max_successes
        if not most:
            return replace(self, tallies=tallies)
        outcomes = {key: found for key, tally in tallies.items() if (found := tally.outcomes())}
        limit = min([samples, *(len(found) for found in outcomes.values() if sum(found) < most)])
        counts = {key: stop_at(found[:limit], most) for key, found in outcomes.items()}
        tallies = {key: replace(tallies[key], samples=n, successes=c) for key, (n, c) in counts.items()}
        return replace(self, tallies=tallies, max_samples=limit if tallies else 0)

    def counts(self, keys: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """Return each problem's number of samples and of successes."""
        samples, successes = np.array(
            [(self.tallies[key].samples, self.tallies[key].successes) for key in keys]
        ).T
        return samples, successes

    def curves(self, largest_k: int, keys: Sequence[str] | None = None) -> np.ndarray:
        """Return pass@1 to pass@largest_k of each problem."""
        keys = list(self.tallies) if keys is None else keys
        if self.exact:
            success = np.array([self.tallies[key].exact for key in keys])
            return exact_pass_at_k(success[:, None], np.arange(1, largest_k + 1))
        return pass_curves(*self.counts(keys), largest_k, self.max_successes)


@dataclass
class TemporalBenchmark(Benchmark):
    """Temporal sampling (arXiv 2505.20196). Its tallies count no successes, since each part has its own."""

    parts: Sequence[Benchmark] = ()  # of the checkpoints, newest first

    def curves(self, largest_k: int, keys: Sequence[str] | None = None) -> np.ndarray:
        keys = list(self.tallies) if keys is None else keys
        return temporal_pass_curves([part.curves(largest_k, keys) for part in self.parts])


@dataclass(frozen=True)
class Evaluation:
    folder: Path
    config: Mapping[str, Any]
    benchmarks: dict[str, Benchmark]

    def config_of(self, benchmark: Benchmark) -> Mapping[str, Any]:
        """Return the config, with the settings of the benchmark's own source in place."""
        source = next((tally.read_as.get("source") for tally in benchmark.tallies.values()), None)
        return {**self.config, **self.config.get("sources", {}).get(source, {})}

    @property
    def scopes(self) -> dict[str, list[str]]:
        """The benchmarks of each report section: first any suite that has several, then each one alone."""
        present = [name for name, benchmark in self.benchmarks.items() if benchmark.tallies]
        suites = {suite: [name for name in members if name in present] for suite, members in SUITES.items()}
        # The mean of a part of a suite must not pass for the suite's.
        named = {
            suite if names == SUITES[suite] else "+".join(names): names for suite, names in suites.items()
        }
        return {name: names for name, names in named.items() if len(names) > 1} | {
            name: [name] for name in present
        }


class SampleCounter:
    """Counts rows into tallies, whether they were just graded or are being read from disk."""

    def __init__(
        self, problem_rows: Iterable[Mapping[str, Any]] = (), config: Mapping[str, Any] | None = None
    ) -> None:
        self._max_successes = config.get("max_successes") if config else None
        self._samples = config.get("samples", 0) if config else 0
        self._benchmarks: dict[str, Benchmark] = {}
        self._by_id: dict[tuple[str, str], Tally | None] = {}  # None for a problem that is left out
        for row in problem_rows:
            self.add_problem(row)

    def add_problem(self, row: Mapping[str, Any], offset: int = 0) -> None:
        benchmark, key = self._benchmarks.setdefault(row["benchmark"], Benchmark()), row["key"]
        if fault := stored_fault(row):
            self._by_id[row["benchmark"], row["problem_id"]] = None
            benchmark.totals["left_out"] += 1
            benchmark.reasons.setdefault("fault", f"problem {row['problem_id']}, because {fault}")
            return
        while key in benchmark.tallies:  # the same prompt with another answer
            key += "+"
        read_as = row.get(READ_AS, {})
        own = {name: read_as[name] for name in ("verifier", "tolerance", "source") if name in read_as}
        tally = Tally(row["problem_id"], offset, row.get("success"), read_as=own)
        benchmark.tallies[key] = self._by_id[row["benchmark"], tally.id] = tally
        benchmark.totals.update(
            lower_bounds=int(tally.exact is not None and "lower_bound" in row),
            trained_on=int("trained_on" in read_as),
        )
        if tally.exact is not None:
            benchmark.longest = max([benchmark.longest, *(found["tokens"] for found in row["solutions"])])

    def add_sample(self, row: Mapping[str, Any], offset: int = 0) -> None:
        benchmark = self._benchmarks[row["benchmark"]]
        if not (tally := self._by_id[row["benchmark"], row["problem_id"]]):
            return
        if self._samples and row["index"] >= self._samples and not self._max_successes:
            return  # a search drew it, for some problems only
        benchmark.reasons = {key: row[key] for key in ("failure", "error") if key in row} | benchmark.reasons
        totals = benchmark.totals
        if row["correct"] is None:
            totals["missing_samples"] += 1
            return
        tally.samples += 1
        tally.successes += row["correct"]
        tally.examples.setdefault(row["correct"], offset)
        if self._max_successes:
            tally.verdicts[row["index"]] = row["correct"]
        elif "extracted" in row:
            tally.votes[hash(row["extracted"])] += 1
            tally.right_votes[hash(row["extracted"])] += row["correct"]
        totals["samples"] += 1
        totals["successes"] += row["correct"]
        totals["truncated"] += not row["finished"]
        totals["verifier_failures"] += "failure" in row
        length = row.get("completion_tokens") or len(row.get("tokens", ()))
        benchmark.longest = max(benchmark.longest, length)
        # Means take only the samples that every problem gets, or hard problems would outweigh the others.
        if not self._max_successes or row["index"] < min(self._max_successes, self._samples):
            totals.update(row.get("scores"))
            totals.update(tokens=length, samples_with_tokens=int(length > 0))

    def add_failures(self, rows: Iterable[Mapping[str, Any]]) -> None:
        for row in rows:
            benchmark = self._benchmarks[row["benchmark"]]
            benchmark.totals["missing_samples"] += row["samples"]
            benchmark.reasons.setdefault("error", row["error"])
            if self._max_successes and (tally := self._by_id[row["benchmark"], row["problem_id"]]):
                tally.verdicts = dict.fromkeys(row["indices"]) | tally.verdicts

    def progress(self) -> dict[str, Any]:
        """Return the number of graded samples so far, and the share of them that is correct."""
        samples, successes = (
            sum(b.totals[name] for b in self._benchmarks.values()) for name in ("samples", "successes")
        )
        return {"samples": samples, "success_rate": successes / max(1, samples)}

    def benchmarks(self) -> dict[str, Benchmark]:
        """Return the counts so far, leaving out the problems that have no result."""
        result = {}
        for name, benchmark in self._benchmarks.items():
            kept = {key: t for key, t in benchmark.tallies.items() if t.samples or t.exact is not None}
            found = replace(benchmark, max_successes=self._max_successes).on(kept, self._samples)
            left_out = Counter(left_out=len(benchmark.tallies) - len(found.tallies))
            result[name] = replace(found, totals=benchmark.totals + left_out)
        return result


def read_evaluation(folder: Path) -> Evaluation:
    config = read_config(folder)
    if config["kind"] != KIND:
        raise InputError(f"{folder} is not an evaluation. Make one with `fgrpo eval` or `fgrpo score`.")
    counter = SampleCounter(config=config)
    with explain_damage(folder):
        for span, row in scan_rows(folder / PROBLEMS):
            counter.add_problem(row, span.start)
        for span, row in scan_rows(folder / SAMPLES):
            counter.add_sample(row, span.start)
        counter.add_failures(read_rows(folder / FAILURES))
    return Evaluation(folder, config, counter.benchmarks())


@contextmanager
def explain_damage(folder: Path) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError) as error:
        raise InputError(f"{folder} is damaged: a row has a missing or invalid field ({error}).") from None
