"""The `summary.json` of `fgrpo recover`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fgrpo.analysis.passk import powers_of_two_up_to
from fgrpo.analysis.statistics import mean_interval, paired_bootstrap
from fgrpo.errors import InputError
from fgrpo.evaluation.comparison import is_solved
from fgrpo.evaluation.store import SAMPLES, Benchmark, Evaluation
from fgrpo.recovery.settings import KIND, RecoverySettings
from fgrpo.storage.files import scan_rows
from fgrpo.storage.folders import library_versions
from fgrpo.storage.upgrade import FORMAT_VERSION


def summarise_recovery(
    folder: Path,
    options: RecoverySettings,
    evaluations: Mapping[str, Evaluation],
    trials: Sequence[Mapping[str, Any]],
    best: Mapping[str, Any],
    validation_problems: int,
) -> dict[str, Any]:
    """`evaluations` has those of base, trained and recovered. Benchmarks are weighted equally."""
    found = {label: evaluation.benchmarks for label, evaluation in evaluations.items()}
    common = {
        name: [
            key for key in benchmark.tallies if all(key in model[name].tallies for model in found.values())
        ]
        for name, benchmark in found["base"].items()
    }
    keys, k = {name: listed for name, listed in common.items() if listed}, options.k
    if any(model[name].largest_k < k for model in found.values() for name in keys):
        raise InputError(f"Some samples in {folder} are missing. The same command requests them again.")
    curves = {label: [model[name].curves(k, keys[name]) for name in keys] for label, model in found.items()}
    ks = powers_of_two_up_to(k)
    models: dict[str, Any] = {}
    for label, suite in curves.items():
        score = mean_interval(suite)
        models[label] = {
            "evaluation": evaluations[label].folder.relative_to(folder).as_posix(),
            "pass_at_k": {str(n): float(score.value[n - 1]) for n in ks},
            "intervals": {str(n): [float(score.low[n - 1]), float(score.high[n - 1])] for n in ks},
        }
    pairs = zip(curves["recovered"], curves["trained"], strict=True)
    change = paired_bootstrap([(after - before)[:, [0, -1]] for after, before in pairs])
    lost = models["base"]["pass_at_k"][str(k)] - models["trained"]["pass_at_k"][str(k)]
    changed = best is not trials[0]
    return {
        "format_version": FORMAT_VERSION,
        "kind": KIND,
        "weight": best["weight"],
        "temperature": best["temperature"],
        "k": k,
        "max_pass1_drop": options.max_pass1_drop,
        # Exact scores can make a gain of 0.001 points significant.
        "helped": bool(changed and round(100 * change.low[1], 1) > 0),
        "share_regained": float(change.value[1] / lost) if lost > 0 else None,
        "problems": sum(map(len, keys.values())),
        "validation_problems": validation_problems,
        "samples_drawn": sum(1 for path in folder.glob(f"*/*/*/{SAMPLES}") for _ in scan_rows(path)),
        "models": models,
        "changes": {
            str(n): {
                "value": float(change.value[i]),
                "interval": [float(change.low[i]), float(change.high[i])],
            }
            for i, n in enumerate((1, k))
        },
        **_problems(found, keys),
        "trials": list(trials),
        "versions": library_versions(),
    }


def _problems(found: Mapping[str, Mapping[str, Benchmark]], keys: Mapping[str, list[str]]) -> dict[str, Any]:
    """List the problems that training lost, those of them that are solved again, and any newly lost."""
    lists: dict[str, list[list[str]]] = {"lost": [], "regained": [], "newly_lost": []}
    for name, listed in keys.items():
        for key in listed:
            base, trained, recovered = (found[m][name].tallies[key] for m in ("base", "trained", "recovered"))
            lost = is_solved(base) and not is_solved(trained)
            belongs = (lost, lost and is_solved(recovered), is_solved(trained) and not is_solved(recovered))
            for problems, inside in zip(lists.values(), belongs, strict=True):
                problems += [[name, base.id]] * inside
    return lists
