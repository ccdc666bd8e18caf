"""Two evaluations, paired problem by problem."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fgrpo.analysis.passk import chance_unsolved, pass_at_k
from fgrpo.analysis.statistics import (
    Estimate,
    crossover,
    k_ranges,
    paired_bootstrap,
    subsampled,
    subsampling_test,
)
from fgrpo.config import MAY_CHANGE, Affects
from fgrpo.evaluation.settings import EvalSettings, is_text_only
from fgrpo.evaluation.store import Benchmark, Evaluation, Tally, TemporalBenchmark
from fgrpo.runtime.user_code import is_user_function

EXACT_SOLVED_WITHIN = (
    256  # with exact probabilities, solved means more likely than not within this many tries
)


@dataclass(frozen=True)
class Pair:
    """A benchmark in both evaluations, and the problems that both have a result for."""

    base: Benchmark
    other: Benchmark
    keys: list[str]

    @property
    def temporal(self) -> bool:
        return isinstance(self.base, TemporalBenchmark) or isinstance(self.other, TemporalBenchmark)

    @property
    def stopped_early(self) -> bool:
        return bool(self.base.max_successes or self.other.max_successes)

    @property
    def counts_lost(self) -> bool:
        """A checkpoint that a search dropped has too few samples to say which problems it cannot solve."""
        return not (self.temporal or (self.stopped_early and self.base.largest_k != self.other.largest_k))


@dataclass(frozen=True)
class Comparison:
    problems: int
    difference: Estimate  # at k = 1, 2, 3..., with the bootstrap over problems
    band: Estimate  # the same, valid for all k at once
    tested_ks: list[int]  # the k of the paper's subsampling test; empty if that does not apply
    test: Estimate | None  # at those k

    @property
    def crossover(self) -> int | None:
        """The k from which the band stays below 0."""
        return crossover(self.band.high)

    @property
    def ahead(self) -> list[list[int]]:
        return k_ranges(self.band.low > 1e-12)

    @property
    def behind(self) -> list[list[int]]:
        return k_ranges(self.band.high < -1e-12)

    def as_json(self) -> dict[str, Any]:
        return {
            "problems": self.problems,
            **self.difference.as_json("change"),
            "band": self.band.as_json("change")["intervals"],
            **{name: getattr(self, name) for name in ("ahead", "behind", "crossover")},
            "subsampling_test": self.test and self.test.as_json("change", self.tested_ks),
        }


@dataclass(frozen=True)
class LostAndGained:
    lost: list[tuple[Tally, Tally]]  # in the base and in the other, the largest loss first
    gained: list[tuple[Tally, Tally]]
    lost_by_chance: float | None  # expected if the two models were the same


def pair(base: Evaluation, other: Evaluation, name: str) -> Pair | None:
    if name not in other.benchmarks:
        return None
    first, second = base.benchmarks[name], other.benchmarks[name]
    keys = [key for key in first.tallies if key in second.tallies]
    return Pair(first, second, keys) if keys else None


def headline_ks(largest: int) -> list[int]:
    return sorted({k for k in (1, 8, 64, 256) if k <= largest} | {largest})


def compare(pairs: Sequence[Pair]) -> Comparison:
    largest = min(side.largest_k for p in pairs for side in (p.base, p.other))
    changes = [p.other.curves(largest, p.keys) - p.base.curves(largest, p.keys) for p in pairs]
    # The paper draws 256 of 1,024, which needs all of each problem's samples.
    size = (
        0
        if any(p.base.exact or p.other.exact or p.temporal or p.stopped_early for p in pairs)
        else largest // 4
    )
    ks, test = headline_ks(size) if size else [], None
    if size:
        base = subsampled([p.base.counts(p.keys) for p in pairs], size, ks, seed=0)
        test = subsampling_test(base, subsampled([p.other.counts(p.keys) for p in pairs], size, ks, seed=1))
    difference, band = paired_bootstrap(changes), paired_bootstrap(changes, all_k_at_once=True)
    return Comparison(sum(len(p.keys) for p in pairs), difference, band, ks, test)


def lost_and_gained(paired: Pair) -> LostAndGained:
    """Find the problems that one model solves and the other does not."""
    both = [(paired.base.tallies[key], paired.other.tallies[key]) for key in paired.keys]
    lost = sorted((p for p in both if is_solved(p[0]) and not is_solved(p[1])), key=lambda p: -_rate(p[0]))
    gained = sorted((p for p in both if is_solved(p[1]) and not is_solved(p[0])), key=lambda p: -_rate(p[1]))
    if paired.base.exact or paired.other.exact:
        return LostAndGained(lost, gained, None)
    if paired.stopped_early:
        return LostAndGained(lost, gained, _lost_by_chance_stopping_early(paired))
    # The chance that shuffling a problem's samples between the models gives the other one no success.
    probs = [
        1 - pass_at_k(a.samples + b.samples, a.successes + b.successes, b.samples)
        for a, b in both
        if a.successes + b.successes
    ]
    return LostAndGained(lost, gained, float(np.sum(probs)))


def _lost_by_chance_stopping_early(paired: Pair) -> float:
    total = 0.0
    for key in paired.keys:
        sides = [(side, side.tallies[key]) for side in (paired.base, paired.other)]
        rules = [(b.max_samples, b.max_successes) if b.max_successes else (t.samples,) * 2 for b, t in sides]
        total += chance_unsolved(sum(t.samples for _, t in sides), sum(t.successes for _, t in sides), *rules)
    return total


def obstacle(base: Evaluation, other: Evaluation, paired: Pair) -> str | None:
    """Return why a difference in scores would say nothing about the models, or None if it would."""
    first, second = base.config_of(paired.base), other.config_of(paired.other)
    for key in EvalSettings.tagged(Affects.LENGTH):
        if first.get(key) and second.get(key) and first[key] != second[key]:
            short = paired.base if first[key] < second[key] else paired.other
            too_long = max(paired.base.longest, paired.other.longest) > min(first[key], second[key])
            if short.totals["truncated"] or (short.exact and too_long):
                return f"{key} is {second[key]} instead of {first[key]}, and the lower limit cut answers off"
    sampled = not (paired.base.exact or paired.other.exact)
    for key in paired.keys:
        a, b = _grading(first, paired.base.tallies[key]), _grading(second, paired.other.tallies[key])
        for name in a:
            if name in b and a[name] != b[name] and (sampled or name == "verifier"):
                return _STALE.get(name) or f"{name} is {b[name]!r} instead of {a[name]!r}"
    return None


_STALE = {
    "verifier_code": "the verifier was edited between the two. The older one's command grades it again",
    "grader_version": "they were graded by different versions of the built-in verifiers. The older one's "
    "command grades it again",
}


def _grading(config: Mapping[str, Any], tally: Tally) -> dict[str, Any]:
    """Return what decided a problem's verdicts, as far as that is known."""
    known = {
        key: config[key] for key in EvalSettings.tagged(Affects.GRADING, but=MAY_CHANGE) if key in config
    }
    if not (verifier := config.get("verifier") or tally.read_as.get("verifier")):
        return {"grader_version": config["grader_version"]}
    if not is_user_function(verifier):
        tolerance = config.get("tolerance")
        tolerance = tally.read_as.get("tolerance", 0) if tolerance is None else tolerance
        return {"verifier": verifier, "tolerance": tolerance, "grader_version": config["grader_version"]}
    if "success_threshold" in known and known["success_threshold"] is None:
        known["success_threshold"] = 1.0
    # Where the code is known, the name of its file does not matter.
    fingerprint = config.get("sources_code", {}).get(tally.read_as.get("source"), config["verifier_code"])
    code = {"verifier_code": fingerprint} if fingerprint else {}
    return known | {"verifier": verifier.rpartition(":")[2].strip()} | code


def mismatches(base: Evaluation, other: Evaluation) -> list[str]:
    """Describe the other ways in which two evaluations differ, which a user may have meant to compare."""
    first, second = base.config, other.config
    notes = _other_settings(first, second)
    if ("temperature" in first) != ("temperature" in second):
        notes.append("one was sampled by another tool, with unknown settings")
    elif is_text_only(first) != is_text_only(second):
        notes.append("one was sampled by a server and one locally")
    for name, benchmark in base.benchmarks.items():
        notes += [f"{name}: {note}" for note in _benchmark_mismatches(benchmark, pair(base, other, name))]
        if name in other.benchmarks:
            own = _other_settings(base.config_of(benchmark), other.config_of(other.benchmarks[name]))
            notes += [f"{name}: {note}" for note in own if note not in notes]
        if (a := _rules(first, name)) and (b := _rules(second, name)) and a != b:
            notes.append(f"{name}: the benchmark's own template or tolerance was applied to only one")
    return notes


def _other_settings(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[str]:
    return [
        f"{key} is {second[key]!r} instead of {first[key]!r}"
        for key in EvalSettings.tagged(Affects.PROMPTS, Affects.SAMPLING, but=MAY_CHANGE)
        if key in first and key in second and not EvalSettings.same(key, first[key], second[key])
    ]


def _benchmark_mismatches(benchmark: Benchmark, paired: Pair | None) -> list[str]:
    if paired is None:
        return ["no problems in common"] if benchmark.tallies else []
    notes = []
    if not len(paired.keys) == len(paired.base.tallies) == len(paired.other.tallies):
        notes.append(f"only the {len(paired.keys)} problems that both have are compared")
    if paired.counts_lost and paired.base.largest_k != paired.other.largest_k:
        notes.append(
            f"k goes up to {paired.other.largest_k} instead of {paired.base.largest_k}, which biases the "
            "counts of lost and gained problems"
        )
    return notes


def _rules(config: Any, name: str) -> Any:
    return config.get("benchmarks", {}).get(name, {}).get("rules")


def _rate(tally: Tally) -> float:
    return tally.successes / tally.samples if tally.exact is None else tally.exact


def is_solved(tally: Tally) -> bool:
    return tally.successes > 0 if tally.exact is None else (1 - tally.exact) ** EXACT_SOLVED_WITHIN < 0.5
