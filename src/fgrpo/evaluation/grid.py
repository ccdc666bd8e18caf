"""Evaluations of several models, each at several temperatures: their folder, and what is read from it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fgrpo.analysis.statistics import Estimate, paired_bootstrap
from fgrpo.evaluation.selection import Candidate, Selection, nearest_first, reach, select, split_keys
from fgrpo.evaluation.store import SUMMARY, Benchmark, Evaluation, Tally, TemporalBenchmark, read_evaluation
from fgrpo.storage.folders import read_config
from fgrpo.storage.labels import number_name

KIND = "evaluation grid"


@dataclass(frozen=True)
class Model:
    """One model's evaluations."""

    fixed: Evaluation
    by_temperature: Mapping[float, Evaluation] = field(default_factory=dict)  # empty if that is unknown
    run: str | None = None  # the label of the run that it is a checkpoint of


@dataclass(frozen=True)
class BestScores:
    """Scores on the problems that no choice was made on, by each model's label."""

    problems: int
    validation_problems: int
    fixed: dict[str, Selection]
    best: dict[str, Selection]  # also has the best checkpoint of each run
    tuned: list[str]  # the labels that had something to choose among

    def change(self, label: str, base: str) -> Estimate:
        """Return the paired change at k = 1, 2, 3..., with both at their best for each k."""
        largest = min(len(self.best[name].chosen) for name in (label, base))
        pairs = zip(self.best[label].curves, self.best[base].curves, strict=True)
        return paired_bootstrap([own[:, :largest] - other[:, :largest] for own, other in pairs])


def evaluation_folder(grid: Path, model: str, temperature: float) -> Path:
    return grid / model / f"temperature-{number_name(temperature)}"


def as_model(evaluation: Evaluation) -> Model:
    known = "temperature" in evaluation.config
    return Model(evaluation, {evaluation.config["temperature"]: evaluation} if known else {})


def read_grid(folder: Path) -> dict[str, Model]:
    """Return the models by label. An unfinished grid gives the evaluations that have ended."""
    config, models = read_config(folder), {}
    fixed = config["temperature"]
    for label, entry in config["models"].items():
        paths = {t: evaluation_folder(folder, entry["folder"], t) for t in config["temperatures"]}
        found = {t: read_evaluation(path) for t, path in paths.items() if (path / SUMMARY).exists()}
        if (own := entry["temperature"] or fixed) in found:
            models[label] = Model(found[own], found, entry["run"])
    for run, labels in _runs(models).items() if config["temporal_sampling"] else ():
        checkpoints = [models[label].by_temperature for label in reversed(labels)]
        shared = [t for t in checkpoints[0] if all(t in checkpoint for checkpoint in checkpoints)]
        found = {t: _temporal([checkpoint[t] for checkpoint in checkpoints]) for t in shared}
        models[f"{run}, temporal sampling"] = Model(found[fixed], found)
    return models


def best_scores(
    models: Mapping[str, Model], members: Sequence[str], validation: int | None
) -> BestScores | None:
    """Return None if there is nothing to choose among, or too few problems that all models share."""
    found = {
        Candidate(label, temperature): [benchmarks[name] for name in members]
        for label, model in models.items()
        for temperature in nearest_first(model.by_temperature, model.fixed.config.get("temperature", 1))
        if (benchmarks := model.by_temperature[temperature].benchmarks)
        and all(name in benchmarks and benchmarks[name].tallies for name in members)
    }
    groups = {label: [c for c in found if c.label == label] for label in models}
    groups = {label: group for label, group in groups.items() if group}
    fixed = {label: group[:1] for label, group in groups.items()}
    for run, labels in _runs(models).items():
        if group := [candidate for label in reversed(labels) for candidate in groups.get(label, ())]:
            groups[f"{run}, best checkpoint"] = group
    if not (tuned := [label for label, group in groups.items() if len(group) > 1]):
        return None
    common = [
        set.intersection(*(set(b.tallies) for b in column)) for column in zip(*found.values(), strict=True)
    ]
    if min(map(len, common)) <= (validation or 1):
        return None
    splits = [split_keys(keys, validation) for keys in common]

    def selections(among: Mapping[str, list[Candidate]]) -> dict[str, Selection]:
        return {
            label: select({c: found[c] for c in group}, splits, max(reach(found[c]) for c in group))
            for label, group in among.items()
        }

    set_aside, reported = (sum(map(len, keys)) for keys in zip(*splits, strict=True))
    return BestScores(reported, set_aside, selections(fixed), selections(groups), tuned)


def _runs(models: Mapping[str, Model]) -> dict[str, list[str]]:
    """Return the labels of each run's checkpoints, oldest first, if it has several."""
    counts = Counter(model.run for model in models.values())
    return {
        run: [label for label, model in models.items() if model.run == run]
        for run, count in counts.items()
        if run and count > 1
    }


def _temporal(checkpoints: Sequence[Evaluation]) -> Evaluation:
    benchmarks: dict[str, Benchmark] = {}
    for name, newest in checkpoints[0].benchmarks.items():
        parts = [checkpoint.benchmarks[name] for checkpoint in checkpoints]
        tallies = {
            key: Tally(
                tally.id,
                tally.offset,
                tally.exact,
                min(part.tallies[key].samples for part in parts),
                read_as=tally.read_as,
            )
            for key, tally in newest.tallies.items()
            if all(key in part.tallies for part in parts)
        }
        totals = sum((part.totals for part in parts), Counter[str]())
        for count in ("left_out", "lower_bounds", "trained_on"):  # of problems, which the parts share
            totals[count] = newest.totals[count]
        most = min(filter(None, (part.max_successes for part in parts)), default=None)
        benchmarks[name] = TemporalBenchmark(
            tallies, totals, newest.reasons, newest.longest, most, reach(parts), parts
        )
    return Evaluation(
        checkpoints[0].folder, {**checkpoints[0].config, "model": None, "seed": None}, benchmarks
    )
