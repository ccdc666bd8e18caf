"""An evaluation's scores, as `--json` prints them and `summary.json` keeps them."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fgrpo.analysis.statistics import mean_interval
from fgrpo.errors import InputError
from fgrpo.evaluation.store import SUMMARY, Benchmark, Evaluation
from fgrpo.storage.files import write_json
from fgrpo.storage.folders import FORMAT_VERSION

log = logging.getLogger(__name__)

COUNTS = ("truncated", "verifier_failures", "missing_samples", "left_out")


def summarise_evaluation(evaluation: Evaluation) -> dict[str, Any]:
    summary: dict[str, Any] = {"format_version": FORMAT_VERSION, "benchmarks": {}, "suites": {}}
    for scope, names in evaluation.scopes.items():
        figures = _figures([evaluation.benchmarks[name] for name in names])
        if len(names) > 1:
            summary["suites"][scope] = {"benchmarks": names, **figures}
        else:
            summary["benchmarks"][scope] = figures | _ifeval(evaluation.benchmarks[scope])
    return summary


def write_summary(evaluation: Evaluation) -> dict[str, Any]:
    """Write the summary of a finished evaluation, and warn about missing, failed or truncated samples."""
    summary = summarise_evaluation(evaluation)
    for name, benchmark in evaluation.benchmarks.items():
        totals = benchmark.totals
        if missing := totals["missing_samples"]:
            log.warning(
                "%s: %d samples are missing, and do not count as wrong. The first reason: %s",
                name,
                missing,
                benchmark.reasons["error"],
            )
        if failed := totals["verifier_failures"]:
            log.warning(
                "%s: the verifier failed on %d samples, which count as wrong. The first: %s",
                name,
                failed,
                benchmark.reasons["failure"],
            )
        if totals["truncated"] > totals["samples"] / 10:
            log.warning(
                "%s: %.0f%% of the samples hit the token limit.",
                name,
                100 * totals["truncated"] / totals["samples"],
            )
    if not summary["benchmarks"]:
        reasons = [benchmark.reasons.get("error") for benchmark in evaluation.benchmarks.values()]
        raise InputError(f"No problem has a graded sample: {reasons[0]}")
    write_json(evaluation.folder / SUMMARY, summary)
    return summary


def is_complete(folder: Path) -> bool:
    """Return whether an evaluation has ended with no sample missing."""
    if not (path := folder / SUMMARY).exists():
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
    ks = [str(k) for k in range(1, largest + 1)]
    return {
        "problems": sum(len(benchmark.tallies) for benchmark in benchmarks),
        "samples": None if benchmarks[0].exact else largest,
        "pass_at_k": dict(zip(ks, passes.value.tolist(), strict=True)),
        "intervals": dict(zip(ks, np.stack([passes.low, passes.high], 1).tolist(), strict=True)),
        "majority": majority,
        "mean_tokens": tokens / counted if counted else None,
        **{name: sum(benchmark.totals[name] for benchmark in benchmarks) for name in COUNTS},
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
