"""The report of `fgrpo recover`."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fgrpo.errors import InputError
from fgrpo.evaluation.comparison import EXACT_SOLVED_WITHIN
from fgrpo.evaluation.grid import Model
from fgrpo.evaluation.sections import Compared, compare_models
from fgrpo.evaluation.store import SUMMARY, Evaluation, read_evaluation
from fgrpo.reporting import comparison, scores
from fgrpo.reporting.blocks import (
    Block,
    Cell,
    Glossary,
    Heading,
    Number,
    Problems,
    Table,
    Text,
    count,
    in_terminal,
    note,
    on_page,
    percent,
)
from fgrpo.reporting.figures import BASE_LINE, COLOURS, Axes, Figure, Panel, Style, label_points, style
from fgrpo.storage.upgrade import check_format

_LISTS = {"regained": "Regained", "lost": "Still lost", "newly_lost": "Lost by the recovery"}
_CHOSEN: Style = {"color": COLOURS[-1], "linestyle": "none", "marker": "D"}
_TERMS = {
    "Intervals": "They cover the choice of problems and sampling noise, and not the training seed. Changes "
    "are paired by problem.",
    "Lost and regained": "A problem is lost if the base solves it and the trained model does not, and "
    "regained if the recovered model solves it again. Solved means by at least one sample, or with exact "
    f"probabilities, more likely than not within {EXACT_SOLVED_WITHIN} tries. With samples, some problems "
    "are lost and regained by chance alone.",
}


def outline(recovery: RecoveryReport, contents: Compared) -> list[Block]:
    conclusions, styles = Text(recovery.conclusions()), comparison.model_styles(contents.models)
    details: list[Block] = []
    for section in contents.sections:
        details += [Heading(section.title), scores.limits(section), scores.figure(section, styles, "base")]
        if len(contents.sections) > 1:
            details.append(scores.table(section))
        details += [scores.changes(section, "base"), scores.counts(section)]
        details += recovery.problems(section.name, contents.evaluations)
    caution = note(
        "These scores are from the problems that the search used, so the chosen one is likely to be too high."
    )
    return [
        Heading("fgrpo recovery", 1),
        on_page(conclusions),
        note(recovery.method()),
        recovery.scores(),
        in_terminal(conclusions),
        on_page(*details, Heading("The search"), caution, recovery.search_figure(), recovery.search()),
        Heading("How to read this"),
        Glossary(_TERMS),
        *comparison.settings(contents.evaluations),
    ]


class RecoveryReport:
    def __init__(self, folder: Path, summary: Mapping[str, Any]) -> None:
        self._folder, self.summary, self._k = folder, dict(summary), str(summary["k"])
        self._models = dict(summary["models"])
        if self._models["recovered"] == self._models["trained"]:
            del self._models["recovered"]

    def compared(self) -> Compared:
        folders = {name: self._folder / own["evaluation"] for name, own in self._models.items()}
        return compare_models({name: Model(read_evaluation(folder)) for name, folder in folders.items()})

    def method(self) -> str:
        summary = self.summary
        return (
            f"Scores are in percent with 95% intervals, on {summary['problems']:,} problems. "
            f"The search used {summary['validation_problems']:,} others."
        ) + (f" In all, {drawn:,} samples were drawn." if (drawn := summary.get("samples_drawn")) else "")

    def scores(self) -> Table:
        ks = list(dict.fromkeys(k for k in ("1", "8", self._k) if k in self._models["base"]["pass_at_k"]))
        fixed = self.summary["trials"][0]["temperature"]
        rows: list[list[Cell]] = [
            [
                f"{label}, T = {self.summary['temperature'] if label == 'recovered' else fixed:g}",
                *(percent(model["pass_at_k"][k], model["intervals"][k]) for k in ks),
            ]
            for label, model in self._models.items()
        ]
        return Table("scores", ["", *(f"pass@{k}" for k in ks)], rows)

    def conclusions(self) -> list[str]:
        summary, k = self.summary, self._k
        lines = []
        if summary["share_regained"] is None:
            lines.append(f"Training lost no pass@{k} on these problems, so there was nothing to get back.")
        base, result = (summary["models"][label]["pass_at_k"] for label in ("base", "recovered"))
        if all(round(100 * base[n], 1) > round(100 * result[n], 1) for n in ("1", k)):
            scores = " and ".join(f"pass@{n}" for n in dict.fromkeys(["1", k]))
            lines.insert(0, f"The base beats the written model in {scores} here, so prefer the base.")
        if "recovered" not in self._models:
            return [
                *lines,
                f"Nothing helped: no blend or temperature raised pass@{k} while keeping pass@1 within the "
                f"allowed drop of {summary['max_pass1_drop']:g}. The written model is the trained one.",
            ]
        choice = (
            f"a blend with weight {summary['weight']:g}" if summary["weight"] < 1 else "the trained weights"
        )
        lines.append(f"The search chose {choice}, sampled at temperature {summary['temperature']:g}.")
        changes = " and ".join(
            f"pass@{n} by {_change(summary['changes'][n])}" for n in dict.fromkeys([k, "1"])
        )
        lines.append(f"Compared with the trained model, that changes {changes} points.")
        if not summary["helped"]:
            lines.append(f"It has not been shown to help: the interval for pass@{k} does not lie above 0.")
        elif (share := summary["share_regained"]) is not None:
            lines.append(f"That is {share:.0%} of the pass@{k} that training lost.")
        if -100 * summary["changes"]["1"]["value"] > summary["max_pass1_drop"]:
            lines.append(
                f"On these problems pass@1 fell by more than the allowed {summary['max_pass1_drop']:g}, "
                "although it did not on those of the search."
            )
        lost, regained, newly = (len(summary[name]) for name in ("lost", "regained", "newly_lost"))
        lines.append(f"Problems lost in training: {lost}. Regained: {regained}. Newly lost: {newly}.")
        return lines

    def problems(self, benchmark: str, evaluations: Mapping[str, Evaluation]) -> Iterator[Problems]:
        found = [evaluation.benchmarks.get(benchmark) for evaluation in evaluations.values()]
        by_id = [{tally.id: tally for tally in one.tallies.values()} for one in found if one]
        ids = {key: [i for name, i in self.summary[key] if name == benchmark] for key in _LISTS}
        ids["lost"] = [i for i in ids["lost"] if i not in ids["regained"]]
        for key, listed in ids.items():
            yield comparison.problems(_LISTS[key], [[own[i] for own in by_id] for i in listed], evaluations)

    def search(self) -> Table:
        rows: list[list[Cell]] = []
        raced = "samples" in self.summary["trials"][0]
        for trial in sorted(self.summary["trials"], key=lambda t: (-t["weight"], t["temperature"])):
            label = f"weight {trial['weight']:g}, T = {trial['temperature']:g}"
            top: list[Cell] = [None if trial["pass_at_k"] is None else percent(trial["pass_at_k"])]
            if raced:
                top = [count(trial["samples"]), percent(trial["pass_at_samples"])]
            too_low = 100 * trial["pass_at_1"] < self._floor
            result = "chosen" if self._is_chosen(trial) else "pass@1 too low" if too_low else "behind" * raced
            rows.append([label, percent(trial["pass_at_1"]), *top, result])
        header = ["k reached", "pass@k"] if raced else [f"pass@{self._k}"]
        return Table("search", ["", "pass@1", *header, "result"], rows)

    def search_figure(self) -> Figure:
        """A search that drops candidates has pass@1 for all of them, and pass@k for few."""
        raced = "samples" in self.summary["trials"][0]
        trials = [trial for trial in self.summary["trials"] if raced or trial["pass_at_k"] is not None]
        trials.sort(key=lambda trial: trial["temperature"])
        weights = sorted({trial["weight"] for trial in trials}, reverse=True)

        def points(own: Iterable[Mapping[str, Any]]) -> np.ndarray:
            if raced:
                return np.array([(trial["temperature"], 100 * trial["pass_at_1"]) for trial in own])
            return 100 * np.array([(trial["pass_at_1"], trial["pass_at_k"]) for trial in own])

        def draw(axes: Axes) -> None:
            (axes.axhline if raced else axes.axvline)(max(0, self._floor), **BASE_LINE)
            for number, weight in enumerate(weights, 1):
                own = [trial for trial in trials if trial["weight"] == weight]
                axes.plot(*points(own).T, **style(number))
                if number == 1 and not raced:  # more labels would overlap
                    label_points(axes, points(own), [f"T = {t['temperature']:g}" for t in own], style(number))
            axes.plot(*points(filter(self._is_chosen, trials)).T, **_CHOSEN)

        legend = [(f"weight {weight:g}", style(number)) for number, weight in enumerate(weights, 1)]
        legend += [("chosen", _CHOSEN), ("lowest allowed pass@1", BASE_LINE)]
        x, y = ("temperature", "pass@1 (%)") if raced else ("pass@1 (%)", f"pass@{self._k} (%)")
        return Figure("The search", [Panel("Blends and temperatures", x, y, draw)], legend)

    @property
    def _floor(self) -> float:
        return 100 * self.summary["trials"][0]["pass_at_1"] - self.summary["max_pass1_drop"]

    def _is_chosen(self, trial: Mapping[str, Any]) -> bool:
        return all(trial[key] == self.summary[key] for key in ("weight", "temperature"))


def read_recovery(folder: Path) -> RecoveryReport:
    if not (path := folder / SUMMARY).exists():
        raise InputError(f"The search in {folder} has not ended. Run its `fgrpo recover` command again.")
    try:
        summary = json.loads(path.read_bytes())
        check_format(summary["format_version"], path)
        return RecoveryReport(folder, summary)
    except InputError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged: a field is missing or invalid ({error}).") from None


def _change(change: Mapping[str, Any]) -> Number:
    return percent(change["value"], change["interval"], "+.1f")
