"""An evaluation's scores, as `--json` prints them and `summary.json` keeps them."""

import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fgrpo.analysis.statistics import mean_interval
from fgrpo.errors import InputError
from fgrpo.evaluation.store import SUMMARY, Benchmark, Evaluation
from fgrpo.storage.files import write_json
from fgrpo.storage.folders import read_config
from fgrpo.storage.upgrade import FORMAT_VERSION
from fgrpo.verifiers.verdict import GRADER_VERSION

log = logging.getLogger(__name__)

COUNTS = ("truncated", "verifier_failures", "missing_samples", "left_out", "lower_bounds", "trained_on")


def summarise_evaluation(evaluation: Evaluation) -> dict[str, Any]:
    summary: dict[str, Any] = {"format_version": FORMAT_VERSION, "benchmarks": {}, "suites": {}}
    for scope, names in evaluation.scopes.items():
        figures = _figures([evaluation.benchmarks[name] for name in names])
        if len(names) > 1:
            summary["suites"][scope] = {"benchmarks": names, **figures}
        else:
            summary["benchmarks"][scope] = figures | _ifeval(evaluation.benchmarks[scope])
    return summary


def write_summary(evaluation: Evaluation, warn: bool = True) -> dict[str, Any]:
    """Write the summary of a finished evaluation, and warn about whatever limits its scores."""
    summary = summarise_evaluation(evaluation)
    for name, figures in summary["benchmarks"].items() if warn else ():
        for sentence in describe_limits(figures):
            log.warning("%s: %s", name, sentence)
    if not summary["benchmarks"]:
        reasons = [
            benchmark.reasons.get("error") or benchmark.reasons.get("fault")
            for benchmark in evaluation.benchmarks.values()
        ]
        raise InputError(f"No problem has a graded sample: {reasons[0]}")
    write_json(evaluation.folder / SUMMARY, summary)
    return summary


def describe_limits(figures: Mapping[str, Any]) -> list[str]:
    """Return a sentence on each thing that limits a score. The terminal and the page show the same ones."""
    reasons, samples = figures["reasons"], figures["samples_drawn"]
    sentences = {
        "missing_samples": f"samples are missing, and do not count as wrong: {reasons.get('error')}",
        "verifier_failures": f"samples count as wrong, since the verifier failed: {reasons.get('failure')}",
        "truncated": "samples hit the token limit." if figures["truncated"] > samples / 10 else "",
        "left_out": f"problems are left out, such as {reasons['fault']}." if "fault" in reasons else "",
        "lower_bounds": "problems have solutions with more tokenizations than are scored, so the scores are "
        "lower bounds, and a change in them is approximate. `fgrpo eval` without --exact samples instead.",
        "trained_on": "problems, which is all of them, are training data. These are not held-out scores.",
    }
    return [f"{figures[count]:,} {text}" for count, text in sentences.items() if figures[count] and text]


def is_complete(folder: Path) -> bool:
    """Return whether an evaluation has ended with no sample missing, under today's graders."""
    if not (path := folder / SUMMARY).exists() or read_config(folder)["grader_version"] != GRADER_VERSION:
        return False
    return not any(found["missing_samples"] for found in json.loads(path.read_bytes())["benchmarks"].values())


def _figures(benchmarks: Sequence[Benchmark]) -> dict[str, Any]:
    largest = min(benchmark.largest_k for benchmark in benchmarks)
    passes = mean_interval([benchmark.curves(largest) for benchmark in benchmarks])
    majority = None
    if all(any(tally.votes for tally in benchmark.tallies.values()) for benchmark in benchmarks):
        voted = mean_interval(
            [np.array([[tally.majority] for tally in b.tallies.values()]) for b in benchmarks]
        )
        majority = {"value": float(voted.value[0]), "interval": [float(voted.low[0]), float(voted.high[0])]}
    tokens, counted = (sum(b.totals[name] for b in benchmarks) for name in ("tokens", "samples_with_tokens"))
    return {
        "problems": sum(len(benchmark.tallies) for benchmark in benchmarks),
        "samples": None if benchmarks[0].exact else largest,
        "max_successes": benchmarks[0].max_successes,
        "samples_drawn": sum(benchmark.totals["samples"] for benchmark in benchmarks),
        **passes.as_json("pass_at_k"),
        "majority": majority,
        "mean_tokens": tokens / counted if counted else None,
        **{name: sum(benchmark.totals[name] for benchmark in benchmarks) for name in COUNTS},
        "reasons": {kind: reason for b in reversed(benchmarks) for kind, reason in b.reasons.items()},
    }


def _ifeval(benchmark: Benchmark) -> dict[str, Any]:
    totals = benchmark.totals
    if not totals["instructions"]:
        return {}
    accuracies = {
        f"prompt_{kind}": totals[f"prompt_{kind}"] / totals["prompts"] for kind in ("strict", "loose")
    }
    for kind in ("strict", "loose"):
        accuracies[f"instruction_{kind}"] = totals[f"instructions_{kind}"] / totals["instructions"]
    return {"ifeval": accuracies}
