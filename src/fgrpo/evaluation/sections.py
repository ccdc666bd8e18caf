"""Several models' evaluations, with each compared with the first on every benchmark and suite."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from fgrpo.analysis.statistics import Estimate
from fgrpo.evaluation import grid
from fgrpo.evaluation.comparison import (
    Comparison,
    LostAndGained,
    compare,
    headline_ks,
    lost_and_gained,
    mismatches,
    obstacle,
    pair,
)
from fgrpo.evaluation.store import Evaluation
from fgrpo.evaluation.summary import summarise_evaluation
from fgrpo.storage.labels import number_name

Row = Mapping[str, Any]


@dataclass
class Section:
    """One benchmark or suite. Each mapping is keyed by the evaluations' labels."""

    name: str
    members: list[str]
    summaries: dict[str, Row] = field(default_factory=dict)
    comparisons: dict[str, Comparison] = field(default_factory=dict)
    lost_and_gained: dict[str, LostAndGained] = field(default_factory=dict)
    obstacles: dict[str, str] = field(default_factory=dict)  # why it is not compared with the base
    temperatures: dict[str, float] = field(default_factory=dict)  # where they are known
    best: grid.BestScores | None = None
    best_changes: dict[str, Estimate] = field(default_factory=dict)  # with both sides at their best

    @property
    def title(self) -> str:
        return self.name + (f" (mean of {', '.join(self.members)})" if len(self.members) > 1 else "")

    @property
    def ks(self) -> list[int]:
        sizes = [len(summary["pass_at_k"]) for summary in self.summaries.values()]
        return sorted({*headline_ks(min(sizes)), *headline_ks(max(sizes))})

    def comparisons_as_json(self) -> dict[str, Any]:
        found: dict[str, Any] = {label: {"not_compared": why} for label, why in self.obstacles.items()}
        found |= {label: compared.as_json() for label, compared in self.comparisons.items()}
        for label, changed in self.lost_and_gained.items():
            found[label] |= {
                "lost": [base.id for base, _ in changed.lost],
                "gained": [base.id for base, _ in changed.gained],
                "lost_by_chance": changed.lost_by_chance,
            }
        return found


@dataclass
class Compared:
    models: dict[str, grid.Model] = field(default_factory=dict)
    sections: list[Section] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def evaluations(self) -> dict[str, Evaluation]:
        """Each model's evaluation at its fixed temperature."""
        return {label: model.fixed for label, model in self.models.items()}

    @property
    def base(self) -> str:
        return next(iter(self.models))

    def as_json(self) -> dict[str, Any]:
        models = {
            label: {
                "temperatures": {
                    number_name(t): summarise_evaluation(e) for t, e in model.by_temperature.items()
                }
            }
            for label, model in self.models.items()
        }
        return {
            "models": models,
            "base": self.base if self.models else None,
            "scores": {section.name: section.summaries for section in self.sections},
            "comparisons": {section.name: section.comparisons_as_json() for section in self.sections},
            "best": {s.name: _best_as_json(s.best, s.best_changes) for s in self.sections if s.best},
            "warnings": self.warnings,
        }


def _best_as_json(best: grid.BestScores, changes: Mapping[str, Estimate]) -> dict[str, Any]:
    return {
        "problems": best.problems,
        "validation_problems": best.validation_problems,
        "models": {label: selection.as_json() for label, selection in best.best.items()},
        "fixed": {label: selection.as_json() for label, selection in best.fixed.items()},
        "changes": {label: change.as_json("change") for label, change in changes.items()},
    }


def compare_models(models: Mapping[str, grid.Model], validation: int | None = None) -> Compared:
    """`validation` is the number of problems that choose a temperature or a checkpoint."""
    if not models:
        return Compared()
    compared, base = Compared(), next(iter(models.values())).fixed
    for label, model in models.items():
        by_temperature = {t: _aligned(found, base) for t, found in model.by_temperature.items()}
        compared.models[label] = grid.Model(_aligned(model.fixed, base), by_temperature, model.run)
    sections: dict[tuple[str, ...], Section] = {}
    for label, evaluation in compared.evaluations.items():
        summary = summarise_evaluation(evaluation)
        if evaluation is not base:
            notes = mismatches(base, evaluation)
            compared.warnings += [f"{label} against {compared.base}: {note}." for note in notes]
        for name, members in evaluation.scopes.items():
            # A suite with different benchmarks has a different mean, so it gets its own section.
            section = sections.setdefault((name, *members), Section(name, members))
            section.summaries[label] = summary["suites" if len(members) > 1 else "benchmarks"][name]
            if "temperature" in evaluation.config:
                section.temperatures[label] = evaluation.config["temperature"]
            if evaluation is not base and compared.base in section.summaries:
                _add_comparison(section, label, base, evaluation)
    compared.sections = list(sections.values())
    for section in compared.sections:
        own = {label: compared.models[label] for label in section.summaries}
        section.best = best = grid.best_scores(own, section.members, validation)
        if best and compared.base in best.best:
            section.best_changes = {
                label: best.change(label, compared.base)
                for label, selection in best.best.items()
                if label != compared.base and not any(c.label in section.obstacles for c in selection.chosen)
            }
    return compared


def _add_comparison(section: Section, label: str, base: Evaluation, other: Evaluation) -> None:
    pairs = [paired for member in section.members if (paired := pair(base, other, member))]
    if why := next(filter(None, (obstacle(base, other, paired) for paired in pairs)), None):
        section.obstacles[label] = why
    elif len(pairs) == len(section.members):
        section.comparisons[label] = compare(pairs)
        if len(pairs) == 1 and pairs[0].counts_lost:
            section.lost_and_gained[label] = lost_and_gained(pairs[0])


def _aligned(evaluation: Evaluation, base: Evaluation) -> Evaluation:
    """Rename a benchmark to match the base's, if the same problems came from a file with another name."""
    benchmarks = dict(evaluation.benchmarks)
    for name in [name for name in benchmarks if name not in base.benchmarks]:
        for other, theirs in base.benchmarks.items():
            if other not in benchmarks and theirs.tallies.keys() & benchmarks[name].tallies.keys():
                benchmarks[other] = benchmarks.pop(name)
                break
    return evaluation if evaluation is base else replace(evaluation, benchmarks=benchmarks)
