"""A study's `summary.json`: each run's scores, and their means and intervals over seeds."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from fgrpo.disk import FORMAT_VERSION, read_config, read_rows, write_text
from fgrpo.errors import InputError
from fgrpo.evaluation.passk import doublings
from fgrpo.evaluation.solutions import retention
from fgrpo.evaluation.statistics import over_seeds
from fgrpo.evaluation.store import SUMMARY, Benchmark, read_evaluation
from fgrpo.study.settings import BASE, Study
from fgrpo.training.folder import RunFolder
from fgrpo.training.settings import TrainSettings

KIND = "study"
_PRIVATE = {"out", "device"}  # of the machine, and not of the study


def split(study: Study) -> tuple[list[str], list[str]]:
    """The keys of the held-out problems that choose among arms, and of those that are reported."""
    benchmark, count = _benchmark(RunFolder(study.folder / BASE)), study.design.validation
    keys = sorted(benchmark.tallies)  # hashes, so the split ignores the file's order
    if count >= len(keys):
        raise InputError(f"validation is {count}, which leaves none of the {len(keys)} held-out problems.")
    if study.design.choose_by > benchmark.largest_k:
        raise InputError(f"choose_by is {study.design.choose_by}, but k goes up to {benchmark.largest_k}.")
    return keys[:count], keys[count:]


def summarise_study(study: Study) -> dict[str, Any]:
    validation, reported = split(study)
    base, k = RunFolder(study.folder / BASE), study.design.choose_by
    start = _benchmark(base)
    arms = {BASE: _arm([_scores(base, start, base, reported)])}
    marks = {}
    for name, changes in study.arms.items():
        runs = [RunFolder(study.run_folder(name, seed)) for seed in study.seeds]
        found = [_benchmark(run) for run in runs]
        arms[name] = {
            "settings": _typed(study, changes),
            **_arm([_scores(*run, base, reported) for run in zip(runs, found, strict=True)]),
        }
        if validation:
            marks[name] = fmean(benchmark.curves(k, validation)[:, -1].mean() for benchmark in found)
    choices = {}
    for name, candidates in study.choose.items():
        best = max(candidates, key=marks.__getitem__)
        choices[name] = {"arm": best, "k": k, "validation": {c: _rounded(marks[c]) for c in candidates}}
        arms[name] = arms[best]
    against = study.design.against if study.design.against in arms else next(iter(study.arms))
    summary = {
        "format_version": FORMAT_VERSION,
        "kind": KIND,
        "study": study.name,
        "settings": {key: v for key, v in _typed(study, {}, study.given).items() if key not in _PRIVATE},
        "seeds": study.seeds,
        "problems": len(reported),
        "validation_problems": len(validation),
        "samples": None if start.exact else start.largest_k,
        "against": against,
        "choices": choices,
        "arms": arms,
        "versions": read_config(study.folder)["versions"],
    }
    write_text(study.folder / SUMMARY, _compact(summary) + "\n")
    return summary


def _benchmark(run: RunFolder) -> Benchmark:
    (benchmark,) = read_evaluation(run.last_evaluation).benchmarks.values()
    return benchmark


def _scores(run: RunFolder, benchmark: Benchmark, base: RunFolder, keys: Sequence[str]) -> dict[str, float]:
    passes = benchmark.curves(benchmark.largest_k, keys).mean(0)
    scores = {f"pass@{k}": passes[k - 1] for k in doublings(benchmark.largest_k)}
    scores |= retention(
        base.last_evaluation, run.last_evaluation, {benchmark.tallies[key].id for key in keys}
    )
    if rises := read_rows(run.forgetting):
        scores["rare_nll_rise"] = rises[-1]["nll_rise"]
    if steps := read_rows(run.metrics):
        scores["rollouts"] = sum(row["rollouts"] for row in steps)
        scores["clip_share"] = fmean(row["clip_share"] for row in steps)
    return {name: _rounded(value) for name, value in scores.items()}


def _arm(runs: Sequence[Mapping[str, float]]) -> dict[str, Any]:
    by_seed = {name: [run[name] for run in runs] for name in runs[0]}
    means = {name: over_seeds(values) for name, values in by_seed.items()}
    passes = {name.removeprefix("pass@"): found for name, found in means.items() if name.startswith("pass@")}
    return {
        "pass_at_k": {k: _rounded(mean) for k, (mean, _) in passes.items()},
        "intervals": {
            k: None if reach is None else [_rounded(max(0, mean - reach)), _rounded(min(1, mean + reach))]
            for k, (mean, reach) in passes.items()
        },
        "by_seed": by_seed,
    }


def _typed(study: Study, changes: Mapping[str, Any], keys: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """A file goes by its name alone, so that a summary can be published."""
    settings = TrainSettings.from_values({**study.given, **changes})
    values = {key: getattr(settings, key) for key in keys or changes}
    return {k: Path(v).name if isinstance(v, str) and Path(v).is_absolute() else v for k, v in values.items()}


def _rounded(value: float) -> float:
    return value if isinstance(value, int) else float(f"{value:.6g}")


def _compact(value: Any, depth: int = 0) -> str:
    """JSON with a line for each part of each arm, which keeps a committed file short."""
    if not isinstance(value, dict) or not value or depth == 3:
        return json.dumps(value)
    indent = " " * (depth + 1)
    lines = [f"{indent}{json.dumps(key)}: {_compact(item, depth + 1)}" for key, item in value.items()]
    return "{\n" + ",\n".join(lines) + f"\n{indent[1:]}}}"
