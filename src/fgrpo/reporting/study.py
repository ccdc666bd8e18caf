"""A study's outline, with its tables and sentences, from its `summary.json` alone."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from fgrpo.analysis.statistics import detectable_difference, mean_over_seeds, seeds_needed
from fgrpo.errors import InputError
from fgrpo.evaluation.store import SUMMARY
from fgrpo.reporting import study_figures
from fgrpo.reporting.blocks import (
    Block,
    Cell,
    Glossary,
    Heading,
    Number,
    Range,
    Table,
    Text,
    count,
    in_terminal,
    note,
    on_page,
)
from fgrpo.reporting.scores import COUNT_LABELS
from fgrpo.storage.upgrade import upgrade
from fgrpo.study.learning_rates import curve_scores, largest_shown_k
from fgrpo.study.settings import BASE, KIND
from fgrpo.training.settings import TrainSettings

# Each measure's label, scale factor and number of decimals.
_MEASURES = {
    "retained_mass": ("retained mass", 100, 1),
    "rare_mass": ("mass on rare", 100, 1),
    "rare_retained": ("rare retained", 100, 1),
    "rare_nll_rise": ("rare NLL rise", 1, 3),
}


def outline(study: StudyReport) -> list[Block]:
    differences, power = study.differences(), note(study.power_note())
    blocks: list[Block] = [
        Heading(f"fgrpo study: {study.summary['study']}", 1),
        note(*study.notes()),
        Heading("The frontier"),
        study_figures.frontier(study.views()),
        study_figures.group_sizes(study),
        study.scores(),
        on_page(study.limits()),
    ]
    if differences.rows:
        heading = Heading(f"Difference from {study.summary['against']}, paired by seed")
        blocks += [heading, differences, on_page(power)]
    blocks.append(in_terminal(study.limits()))
    if best := study.at_best:
        blocks += [Heading("At the best temperatures"), note(study.temperature_note())]
        blocks += [study_figures.temperatures(study), best.scores(), best.differences()]
    if study.control:
        gaps, method = study.control_differences(), study.control_note()
        blocks += [
            Heading("Is it more than a lower learning rate?"),
            on_page(note(f"{method} Each point is marked with its rate.")),
            in_terminal(note(method if gaps.rows else "")),
            study_figures.learning_rates(study.control_views()),
            gaps,
        ]
    for name, other in study.on_extra_data.items():
        size = other.notes()[0]
        blocks += [Heading(f"On {name}"), on_page(note(size)), in_terminal(Text([f"On {name}: {size}"]))]
        blocks += [other.scores(), other.differences(), on_page(other.limits())]
    blocks += [in_terminal(power), Heading("How to read this"), _glossary(study)]
    return [*blocks, Heading("Settings"), on_page(study.methods(), study.settings())]


def _glossary(study: StudyReport) -> Glossary:
    terms = {
        "Intervals": "They cover the training seed: the order of the problems and sampling noise. They do "
        "not cover the starting model or the choice of held-out problems, which all runs share, and are not "
        "widened for the number of comparisons."
    }
    if "retained_mass" in study.measures:
        terms |= {
            "Retained mass": "The share of their starting probability that a problem's correct solutions "
            "still have, averaged over problems. A gain in one solution does not offset a loss in another.",
            "Mass on rare, rare retained": "A solution is rare if it starts with under a tenth of its "
            "problem's correct probability. Mass on rare is the probability of such solutions after "
            "training. Rare retained is the share of their starting probability that they kept.",
        }
    if "rare_nll_rise" in study.measures:
        terms["Rare NLL rise"] = (
            "The rise in negative log-likelihood per token of the starting model's least likely correct "
            "rollouts."
        )
    return Glossary(terms)


class StudyReport:
    """A study's scores on one set of problems, at the runs' temperature or at the best ones."""

    def __init__(self, summary: Mapping[str, Any], prefix: str = "") -> None:
        self.summary = summary
        self._prefix = prefix  # of its tables' names
        self.arms = {name: arm for name, arm in summary["arms"].items() if name not in summary["choices"]}
        self.control: Mapping[str, Any] = summary.get("learning_rate_control", {})
        # The control's own arms would crowd the other plots.
        extra = tuple(f"{method},lr=" for method in self.control.get("curves", ()))
        self.plotted = [name for name in self.arms if not name.startswith(extra)]
        self.k = largest_shown_k(self.arms[BASE])
        self.top = f"pass@{self.k}"
        shown = ["pass@1", *["pass@8"] * ("8" in self.arms[BASE]["pass_at_k"]), self.top]
        self.measures = {name: (name, 100, 1) for name in shown} | {
            name: measure
            for name, measure in _MEASURES.items()
            if any(name in arm["by_seed"] for arm in self.arms.values())
        }
        if "rare_mass" not in self.measures:  # with one solution per problem, it adds no information
            self.measures.pop("retained_mass", None)

    @cached_property
    def at_best(self) -> StudyReport | None:
        """The same study with each arm at its best temperature for each k, if it has temperatures."""
        if "best_temperature" not in self.arms[BASE]:
            return None
        arms = {name: arm["best_temperature"] for name, arm in self.summary["arms"].items()}
        return StudyReport({**self.summary, "arms": arms}, "best")

    @cached_property
    def on_extra_data(self) -> dict[str, StudyReport]:
        """The same study on each source of `extra_eval_data`."""
        reports = {}
        for name, base in self.arms[BASE].get("extra_eval_data", {}).items():
            arms = {arm: found["extra_eval_data"][name] for arm, found in self.summary["arms"].items()}
            sizes = {key: base[key] for key in ("problems", "samples")}
            reports[name] = StudyReport({**self.summary, **sizes, "arms": arms}, name)
        return reports

    def views(self) -> dict[str, StudyReport]:
        """Return the study at the runs' temperature and at the best ones, under their names."""
        fixed = {f"temperature {self.summary['settings'].get('temperature', 1):g}": self}
        return fixed | ({"the best temperatures": self.at_best} if self.at_best else {})

    def control_views(self) -> dict[str, StudyReport]:
        """Return the views for which the learning-rate control has differences."""
        at_best = self.control.get("differences_at_best_temperature") is not None
        return {name: view for name, view in self.views().items() if view is self or at_best}

    def scores(self) -> Table:
        rows = []
        for name, arm in self.arms.items():
            chosen = {f"pass@{k}": temperature for k, temperature in arm.get("temperature", {}).items()}
            cells = {key: self._cell(arm["by_seed"].get(key), key) for key in self.measures}
            own = [cell and replace(cell, temperature=chosen.get(key)) for key, cell in cells.items()]
            rows.append([self._label(name), *own])
        return self._table("scores", "", rows)

    def differences(self, pairs: Sequence[tuple[str, str]] | None = None) -> Table:
        """Return differences paired by seed, since runs with one seed see the same problems in order."""
        arms, against = self.summary["arms"], self.summary["against"]
        usual = [(name, against) for name in self.arms if name not in (BASE, against)]
        rows = []
        for name, other in pairs or usual:
            ours, theirs = arms[name]["by_seed"], arms[other]["by_seed"]
            changes = {key: np.subtract(ours[key], theirs[key]) for key in ours.keys() & theirs.keys()}
            label = f"{name} minus {other}" if pairs else self._label(name)
            rows.append([label, *(self._cell(changes.get(key), key, "+") for key in self.measures)])
        return self._table("differences", "" if pairs else f"difference from {against}", rows)

    def control_differences(self) -> Table:
        """Return each method's gap to the reference at equal pass@1."""
        against = self.control["against"]
        rows: list[list[Cell]] = []
        for where, view in self.control_views().items():
            key = "differences" if view is self else "differences_at_best_temperature"
            for name, found in self.control[key].items():
                label = f"{name} minus {against}, at {where}"
                if found:
                    gap, (low, high) = 100 * found["difference"], found["pass_at_1"]
                    margin = 100 * found["interval"][1] - gap if found["interval"] else None
                    rows.append([label, Range(100 * low, 100 * high), Number(gap, "+z.1f", margin=margin)])
                else:
                    ours, theirs = (view.curve(method).mean(0)[:, 0].max() for method in (name, against))
                    side = "higher" if ours > theirs else "lower"
                    rows.append([label, "no overlap", f"unknown; its pass@1 is {side}"])
        header = ["", "shared pass@1", f"pass@{self.control['k']} at equal pass@1"]
        return Table("differences at equal pass@1", header, rows)

    def curve(self, method: str) -> np.ndarray:
        """Return a method's pass@1 and pass@k in the learning-rate control, as `[seeds, rates, 2]`."""
        return 100 * curve_scores(self.control["curves"][method], self.summary["arms"], self.control["k"])

    def limits(self) -> Table:
        """Return the cut-off samples, failed verdicts and problems left out, as means per run."""
        found = {name: arm.get("limits", {}) for name, arm in self.arms.items()}
        keys = [key for key in COUNT_LABELS if any(key in own for own in found.values())]
        rows = [[name, *(count(own.get(key, 0)) for key in keys)] for name, own in found.items() if keys]
        return Table(f"{self._prefix} counts", ["per run", *(COUNT_LABELS[key] for key in keys)], rows)

    def methods(self) -> Table:
        """Return each arm's method and gamma, with the defaults filled in."""
        rows = []
        for name, arm in self.arms.items():
            if name != BASE:
                stored = {**self.summary["settings"], **arm["settings"], "out": name}
                # Another version may have written settings that this one lacks. The next table has them all.
                known = {key: value for key, value in stored.items() if key in TrainSettings.model_fields}
                rows.append([name, TrainSettings.from_values(known).describe()])
        return Table("methods", ["arm", "method"], rows, prose=True)

    def settings(self) -> Table:
        own = {name: arm["settings"] for name, arm in self.arms.items() if name != BASE}
        rows = [
            [name, ", ".join(f"{key}: {value}" for key, value in values.items())]
            for name, values in ({"every run": self.summary["settings"]} | own).items()
        ]
        return Table("settings", ["", "settings"], rows, prose=True)

    def notes(self) -> list[str]:
        summary = self.summary
        limit = "up to " if summary["settings"].get("eval_max_successes") else ""
        how = f"with {limit}{summary['samples']} samples each" if summary["samples"] else "scored exactly"
        if any("lower_bounds" in arm.get("limits", ()) for arm in self.arms.values()):
            how = "whose scores are lower bounds, since not every tokenization of a solution is counted"
        seeds = ", ".join(map(str, summary["seeds"]))
        spread = (
            "± half of Student's 95% interval" if len(summary["seeds"]) > 1 else "which gives no interval"
        )
        notes = [
            f"There are {summary['problems']:,} held-out problems, {how}. "
            "The NLL is in nats per token, and all other values are in percent.",
            f"Values are means over the seed{'s' * (',' in seeds)} {seeds}, {spread}.",
        ]
        for name, choice in summary["choices"].items():
            marks = ", ".join(f"{arm} {100 * value:.1f}" for arm, value in choice["validation"].items())
            notes.append(
                f"{name} is {choice['arm']}, chosen by pass@{choice['k']} on "
                f"{summary['validation_problems']:,} other problems: {marks}."
            )
        return notes

    def power_note(self) -> str:
        """Say what difference the study could have seen, from the spread of its differences over seeds."""
        scores = {name: arm["by_seed"][self.top] for name, arm in self.summary["arms"].items()}
        against, seeds = scores[self.summary["against"]], len(self.summary["seeds"])
        changes = [
            np.subtract(scores[n], against) for n in self.plotted if n != BASE and scores[n] != against
        ]
        if seeds < 2 or not changes:
            return ""
        deviation = 100 * np.var(changes, 1, ddof=1).mean() ** 0.5
        return (
            f"A difference in {self.top} varies over seeds with a standard deviation of about "
            f"{deviation:.1f} points. With 80% power, {seeds} seeds show a difference of "
            f"{detectable_difference(deviation, seeds):.1f} points, and a difference of 3 points needs "
            f"{seeds_needed(deviation, 3)} seeds."
        )

    def temperature_note(self) -> str:
        problems, k = self.summary["validation_problems"], self.k
        text = f"Each arm's temperature T for each k was chosen on {problems:,} other problems."
        chosen = {name: arm["best_temperature"]["temperature"][k] for name, arm in self.arms.items()}
        highest = max(map(float, self.arms[BASE]["temperatures"]))
        if edge := ", ".join(name for name, temperature in chosen.items() if temperature == highest):
            text += f" For {edge}, the best at k = {k} is the highest tried, so a higher one may be better."
        return text

    def control_note(self) -> str:
        return (
            "A method's curve joins its learning rates, except those that another of its rates beats in both "
            f"scores. The difference in pass@{self.control['k']} is the mean gap between two curves, over "
            "the pass@1 that both cover. Nothing is extrapolated."
        )

    def _label(self, name: str) -> str:
        chosen = [alias for alias, choice in self.summary["choices"].items() if choice["arm"] == name]
        return f"{name} ({', '.join(chosen)})" if chosen else name

    def _cell(self, by_seed: Sequence[float] | None, key: str, sign: str = "") -> Number | None:
        if by_seed is None:
            return None
        (_, factor, decimals), (mean, margin) = self.measures[key], mean_over_seeds(by_seed)
        return Number(factor * mean, f"{sign}z.{decimals}f", margin=margin and factor * margin)

    def _table(self, name: str, corner: str, rows: Sequence[Sequence[Cell]]) -> Table:
        return Table(f"{self._prefix} {name}", [corner, *(own[0] for own in self.measures.values())], rows)


def read_summary(folder: Path) -> StudyReport | None:
    """Return the report of a study's folder, or None if the folder holds something else."""
    try:
        summary = json.loads((folder / SUMMARY).read_bytes())
    except (OSError, ValueError):
        return None
    if not isinstance(summary, dict) or summary.get("kind") != KIND:
        return None
    try:
        return StudyReport(upgrade(summary, folder / SUMMARY))
    except (KeyError, TypeError) as error:
        raise InputError(f"{folder / SUMMARY} is damaged: a field is missing or invalid ({error}).") from None
