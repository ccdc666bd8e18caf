"""A study's tables and figures, from its `summary.json` alone."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fgrpo.analysis.statistics import mean_over_seeds
from fgrpo.errors import InputError
from fgrpo.evaluation.store import SUMMARY
from fgrpo.objective.settings import describe_method
from fgrpo.reporting.figures import COLOURS, colour, size_axis, tidy
from fgrpo.reporting.page import templates
from fgrpo.reporting.tables import Table
from fgrpo.storage.files import write_text
from fgrpo.storage.folders import check_format
from fgrpo.study.settings import BASE
from fgrpo.study.summary import KIND
from fgrpo.training.settings import TrainSettings

# Each measure's label, scale factor and number of decimals.
_MEASURES = {
    "retained_mass": ("retained mass", 100, 1),
    "rare_mass": ("mass on rare", 100, 1),
    "rare_retained": ("rare retained", 100, 1),
    "rare_nll_rise": ("rare NLL rise", 1, 3),
}
_MARKERS = "osD^v"


class StudyReport:
    def __init__(self, summary: Mapping[str, Any]) -> None:
        self.summary = summary
        self.arms = {name: arm for name, arm in summary["arms"].items() if name not in summary["choices"]}
        ks = list(self.arms[BASE]["pass_at_k"])
        self.top = f"pass@{'256' if '256' in ks else ks[-1]}"
        shown = dict.fromkeys(["pass@1", *["pass@8"] * ("8" in ks), self.top])
        self.measures = {name: (name, 100, 1) for name in shown} | {
            name: style
            for name, style in _MEASURES.items()
            if any(name in arm["by_seed"] for arm in self.arms.values())
        }
        if "rare_mass" not in self.measures:  # with one solution per problem, it adds no information
            self.measures.pop("retained_mass", None)

    def scores(self) -> Table:
        rows = [
            [self._label(name), *(self._cell(arm["by_seed"].get(key), key) for key in self.measures)]
            for name, arm in self.arms.items()
        ]
        return Table(["", *(label for label, *_ in self.measures.values())], rows)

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
        return Table(
            ["" if pairs else f"difference from {against}", *(label for label, *_ in self.measures.values())],
            rows,
        )

    def notes(self) -> list[str]:
        summary = self.summary
        how = f"with {summary['samples']} samples each" if summary["samples"] else "scored exactly"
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

    def settings(self) -> Table:
        rows = {"every run": self.summary["settings"]} | {
            name: arm["settings"] for name, arm in self.arms.items() if name != BASE
        }
        return Table(
            ["", "settings"],
            [[name, ", ".join(f"{k}: {v}" for k, v in values.items())] for name, values in rows.items()],
        )

    def methods(self) -> Table:
        """Return each arm's method and gamma, with the defaults filled in."""
        rows = []
        for name, arm in self.arms.items():
            if name != BASE:
                own = TrainSettings.from_values({**self.summary["settings"], **arm["settings"], "out": name})
                rows.append([name, describe_method(own.algorithm, own.gamma, own.advantage, "set gamma: 0")])
        return Table(["arm", "method"], rows)

    def frontier(self, panel: Axes) -> None:
        """A line joins the arms whose names differ only in a number at the end."""
        families: dict[str, list[str]] = {}
        # The base is drawn as a line. As a point it would lie far to the left and squeeze the others.
        first, top = (self._points([BASE], key)[0][0] for key in ("pass@1", self.top))
        panel.axhline(
            top, color=COLOURS[0], linestyle="--", linewidth=1, label=f"{BASE} (pass@1 {first:.1f})"
        )
        for name in [name for name in self.arms if name != BASE]:
            families.setdefault(self._family(name), []).append(name)
        for number, (family, names) in enumerate(families.items(), 1):
            (x, wide), (y, tall) = (self._points(names, key) for key in ("pass@1", self.top))
            style: dict[str, Any] = {
                "color": colour(number),
                "marker": _MARKERS[(number - 1) // (len(COLOURS) - 1) % len(_MARKERS)],
            }
            label = family if len(names) == 1 else f"{family} ({', '.join(_parts(n)[1] for n in names)})"
            panel.errorbar(x, y, tall, wide, linestyle="", color=style["color"], alpha=0.35, linewidth=1)
            panel.plot(x, y, label=label.replace("$", r"\$").lstrip("_"), linewidth=1.2, **style)
            for name, point in zip(names, zip(x, y, strict=True), strict=True) if len(names) > 1 else ():
                panel.annotate(
                    _parts(name)[1], point, (4, 4), textcoords="offset points", color=style["color"], size=8
                )
        panel.set(xlabel="pass@1 (%)", ylabel=f"{self.top} (%)")
        tidy(panel)

    def frontier_figure(self) -> Figure:
        figure = Figure(figsize=(10, 5), layout="constrained")
        self.frontier(figure.subplots())
        figure.legend(loc="outside right upper", frameon=False)
        return figure

    def group_size_figure(self) -> Figure | None:
        """Plot each measure against the group size, if the arms differ in that."""
        lines: dict[str, dict[int, str]] = {}
        for name, arm in self.arms.items():
            rest = dict(arm.get("settings", {}))
            if size := rest.pop("group_size", None):
                lines.setdefault(", ".join(f"{k} {v}" for k, v in rest.items()), {})[size] = name
        if not any(len(line) > 1 for line in lines.values()):
            return None
        keys = [key for key in self.measures if key != "pass@8"]
        figure = Figure(figsize=(11, 3 * -(-len(keys) // 3)), layout="constrained")
        for place, key in enumerate(keys, 1):
            panel = figure.add_subplot(-(-len(keys) // 3), min(3, len(keys)), place)
            for number, (label, line) in enumerate(lines.items(), 1):
                sizes = sorted(line)
                means, half_widths = self._points([line[size] for size in sizes], key)
                shifted = np.array(sizes) * 1.04 ** (number - (len(lines) + 1) / 2)
                panel.errorbar(
                    shifted, means, half_widths, marker="o", capsize=2, color=colour(number), label=label
                )
            if key.startswith("pass@") or key == "rare_mass":
                panel.axhline(self._points([BASE], key)[0][0], color=COLOURS[0], linestyle="--", label=BASE)
            size_axis(panel, sorted({size for line in lines.values() for size in line}))
            panel.set_title(self.measures[key][0] + " (%)" * (self.measures[key][1] == 100))
            tidy(panel)
        figure.axes[0].legend(frameon=False)
        return figure

    def publish(self, page: Path) -> str:
        """Write the page, and return its tables as text."""
        write_text(page, templates().get_template("study.html.jinja").render(study=self))
        tables = [table.as_text() for table in (self.scores(), self.differences()) if table.rows]
        return "\n\n".join(["\n".join(self.notes()), *tables])

    def _label(self, name: str) -> str:
        chosen = [alias for alias, choice in self.summary["choices"].items() if choice["arm"] == name]
        return f"{name} ({', '.join(chosen)})" if chosen else name

    def _cell(self, values: Sequence[float] | None, key: str, sign: str = "") -> str:
        if values is None:
            return "-"
        _, factor, decimals = self.measures[key]
        mean, half_width = mean_over_seeds(values)
        text = f"{factor * mean:{sign}z.{decimals}f}"
        return text if half_width is None else f"{text} ± {factor * half_width:.{decimals}f}"

    def _points(self, names: Sequence[str], key: str) -> tuple[np.ndarray, np.ndarray]:
        found = [mean_over_seeds(self.arms[name]["by_seed"][key]) for name in names]
        means, half_widths = (
            self.measures[key][1] * np.array([(mean, half_width or 0) for mean, half_width in found]).T
        )
        return means, half_widths

    def _family(self, name: str) -> str:
        return (
            _parts(name)[0] if sum(_parts(other)[0] == _parts(name)[0] for other in self.arms) > 1 else name
        )


def _parts(name: str) -> tuple[str, str]:
    """`gamma-0.5` and `gamma=0.5` are the value 0.5 in the family `gamma`."""
    found = re.fullmatch(r"(.+?)[-=](\d[\d.]*(?:e-?\d+)?)", name)
    return (found[1], found[2]) if found else (name, "")


def read_summary(folder: Path) -> StudyReport | None:
    """Return the report of a study's folder, or None if the folder holds something else."""
    try:
        summary = json.loads((folder / SUMMARY).read_bytes())
    except (OSError, ValueError):
        return None
    if not isinstance(summary, dict) or summary.get("kind") != KIND:
        return None
    check_format(summary.get("format_version"), folder / SUMMARY)
    try:
        return StudyReport(summary)
    except (KeyError, TypeError) as error:
        raise InputError(f"{folder / SUMMARY} is damaged: a field is missing or invalid ({error}).") from None
