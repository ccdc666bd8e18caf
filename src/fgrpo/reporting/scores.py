"""The tables, sentences and figures on one benchmark or suite."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from fgrpo.analysis.statistics import Estimate, mean_interval
from fgrpo.evaluation.comparison import headline_ks
from fgrpo.evaluation.grid import BestScores, Model
from fgrpo.evaluation.sections import Section
from fgrpo.evaluation.summary import describe_limits
from fgrpo.reporting.blocks import Cell, Number, Table, Text, count, percent
from fgrpo.reporting.figures import COLOURS, Axes, Figure, Panel, Style, band, error_bars, k_axis

COUNT_LABELS = {
    "mean_tokens": "mean tokens",
    "truncated": "samples truncated",
    "verifier_failures": "verifier failures",
    "missing_samples": "samples missing",
    "left_out": "problems left out",
    "trained_on": "problems trained on",
}
_MAX_BANDS = 3  # more of them hide one another


def table(section: Section) -> Table:
    """Return pass@k in percent, with 95% intervals."""
    voted = any(summary["majority"] and summary["samples"] > 1 for summary in section.summaries.values())
    rows = []
    for label, summary in section.summaries.items():
        passes, intervals, majority = summary["pass_at_k"], summary["intervals"], summary["majority"]
        cells = [percent(passes[k], intervals[k]) if k in passes else None for k in map(str, section.ks)]
        if voted:
            cells.append(percent(majority["value"], majority["interval"]) if majority else None)
        rows.append([label, *cells])
    return Table(f"{section.name} scores", [*_header("", section.ks), *["majority"] * voted], rows)


def counts(section: Section) -> Table:
    everyone = section.summaries.values()
    shown = {key: name for key, name in COUNT_LABELS.items() if any(summary[key] for summary in everyone)}
    if any(summary["max_successes"] for summary in everyone):
        shown = {"max_successes": "max successes", "samples_drawn": "samples drawn"} | shown
    rows: list[list[Cell]] = []
    for label, summary in section.summaries.items():
        exact = "lower bound" if summary["lower_bounds"] else "exact"
        samples = count(summary["samples"]) if summary["samples"] else exact
        rows.append([label, count(summary["problems"]), samples, *(count(summary[key]) for key in shown)])
    return Table(f"{section.name} counts", ["counts", "problems", "samples of each", *shown.values()], rows)


def ifeval(section: Section) -> Table:
    found = {label: summary["ifeval"] for label, summary in section.summaries.items() if "ifeval" in summary}
    header = ["IFEval", *(name.replace("_", " ") for name in next(iter(found.values()), ()))]
    rows: list[list[Cell]] = [
        [label, *(percent(share, format=".2f") for share in shares.values())]
        for label, shares in found.items()
    ]
    return Table(f"{section.name} instructions", header, rows)


def changes(section: Section, base: str) -> Table:
    """Return the changes from the base in percentage points, with each test's 95% interval."""
    rows: list[list[Cell]] = []
    for label, compared in section.comparisons.items():
        difference, tested = compared.difference, compared.tested_ks
        for k in sorted({*(k for k in section.ks if k <= len(difference.value)), *tested}):
            change = percent(difference.value[k - 1], format="+.1f")
            test = _test(compared.test, tested.index(k)) if compared.test and k in tested else None
            rows.append([label, Number(k, "d"), change, _test(difference, k - 1), test])
    header = [f"against {base}", "k", "change", "bootstrap over problems", "subsampling test"]
    if not any(row[-1] for row in rows):
        header, rows = header[:-1], [row[:-1] for row in rows]
    return Table(f"{section.name} changes", header, rows)


def conclusions(section: Section, base: str) -> list[str]:
    """Return a sentence or two on each comparison."""
    lines = [
        f"{label} is not compared with {base}, because {why}." for label, why in section.obstacles.items()
    ]
    for label, compared in section.comparisons.items():
        largest, ahead, behind = len(compared.band.value), compared.ahead, compared.behind
        if compared.crossover is not None:
            line = f"{label} falls below {base} from k = {compared.crossover}, beyond the noise."
            behind = behind[:-1]
        elif ahead and ahead[-1][1] == largest:
            line = f"{label} is above {base} at k = {largest}, the largest k measured."
            ahead = [] if ahead == [[largest, largest]] else ahead
        else:
            line = f"{label} is within the noise of {base} at k = {largest}, the largest k measured."
        for side, ranges in (("ahead", ahead), ("behind", behind)):
            ks = ", ".join(f"{first} to {last}" if last > first else str(first) for first, last in ranges)
            line += f" It is {side} at k = {ks}." * bool(ranges)
        if changed := section.lost_and_gained.get(label):
            lost, gained = len(changed.lost), len(changed.gained)
            line += f" Of {compared.problems:,} problems it lost {lost} and gained {gained}"
            chance = changed.lost_by_chance
            line += "." if chance is None else f"; two equal models would lose about {chance:.1f} by chance."
        own, other = section.temperatures.get(label), section.temperatures.get(base)
        if own is not None and other is not None and own != other:
            line += f" Its temperature was {own:g} and that of {base} {other:g}, which alone changes pass@k."
        lines.append(line)
    return lines


def limits(section: Section) -> Text:
    """Return what limits the scores. A sentence that holds for several evaluations is given once."""
    holders: dict[str, list[str]] = {}
    for label, summary in section.summaries.items() if len(section.members) == 1 else ():
        for sentence in describe_limits(summary):
            holders.setdefault(sentence, []).append(label)
    return Text([f"{', '.join(names)}: {sentence}" for sentence, names in holders.items()], "warning")


def figure(section: Section, styles: Mapping[str, Style], base: str) -> Figure:
    scores = {}
    for label, summary in section.summaries.items():
        low, high = np.array(list(summary["intervals"].values())).T
        scores[label] = Estimate(np.array(list(summary["pass_at_k"].values())), low, high)
    differences = {label: found.band for label, found in section.comparisons.items()}
    crossovers = {label: found.crossover for label, found in section.comparisons.items() if found.crossover}
    draw = partial(_draw_estimates, styles=styles, bands=len(scores) <= _MAX_BANDS)

    def draw_changes(axes: Axes) -> None:
        axes.axhline(0, color=COLOURS[0], linewidth=1)
        for label, k in crossovers.items():
            axes.axvline(k, color=styles[label]["color"], linestyle="dotted")
        draw(axes, differences)

    panels = [Panel("pass@k, with 95% intervals", "k", "%", lambda axes: draw(axes, scores))]
    legend = [(label, styles[label] | {"marker": ""}) for label in scores]
    if differences:
        panels.append(Panel(f"Change from {base}, with a 95% band", "k", "points", draw_changes))
    if crossovers:
        legend.append((f"below {base} from this k on", {"color": COLOURS[0], "linestyle": "dotted"}))
    return Figure("pass@k against k", panels, legend, section.name)


def _draw_estimates(
    axes: Axes, estimates: Mapping[str, Estimate], styles: Mapping[str, Style], bands: bool
) -> None:
    """Without bands, each model gets error bars at a few k, side by side."""
    for number, (label, found) in enumerate(estimates.items()):
        largest, low, high = len(found.value), 100 * found.low, 100 * found.high
        if bands and largest > 1:
            band(axes, np.arange(1, largest + 1), low, high, styles[label])
        else:
            ks = np.array(headline_ks(largest))
            shift = max(2, largest) ** (0.1 * (number - (len(estimates) - 1) / 2) / len(estimates))
            error_bars(axes, ks * shift, low[ks - 1], high[ks - 1], styles[label])
        _draw_curve(axes, found.value, styles[label])
    k_axis(axes, max(len(found.value) for found in estimates.values()))


def _draw_curve(axes: Axes, by_k: np.ndarray, own: Style) -> None:
    axes.plot(np.arange(1, len(by_k) + 1), 100 * by_k, **(own if len(by_k) < 5 else own | {"marker": ""}))


def best_note(best: BestScores) -> str:
    alone = ", ".join(label for label in best.fixed if label not in best.tuned)
    caution = f" Only one temperature was tried for {alone}, which may do better at another." if alone else ""
    return (
        f"Each k has its own choice, made on {best.validation_problems:,} problems. The scores are on the "
        f"{best.problems:,} others, in percent with 95% intervals.{caution}"
    )


def best_table(section: Section, best: BestScores) -> Table:
    """Return each model's scores at its fixed temperature, and at the best choice for each k."""
    ks = headline_ks(_largest(best))
    rows: list[list[Cell]] = []
    for label, selection in best.best.items():
        if fixed := best.fixed.get(label):
            score = mean_interval(fixed.curves)
            rows.append(
                [
                    f"{label}, T = {fixed.chosen[0].temperature:g}",
                    *(_at(score, k - 1) if k <= len(score.value) else None for k in ks),
                ]
            )
        if label in best.tuned:
            score = mean_interval(selection.curves)
            rows.append([f"{label}, best T" if fixed else label])
            for k in ks:
                if k > len(selection.chosen):
                    rows[-1].append(None)
                    continue
                chosen = selection.chosen[k - 1]
                step = None if fixed else chosen.label.rpartition(", ")[2]
                rows[-1].append(replace(_at(score, k - 1), temperature=chosen.temperature, checkpoint=step))
    return Table(f"{section.name} best scores", _header("", ks), rows)


def best_changes(section: Section, best: BestScores, base: str) -> Table:
    """Return the changes from the base in points, with both sides at their best for each k."""
    ks = headline_ks(_largest(best))
    rows: list[list[Cell]] = [
        [label, *(_at(change, k - 1, "+.1f") if k <= len(change.value) else None for k in ks)]
        for label, change in section.best_changes.items()
    ]
    return Table(f"{section.name} best changes", _header(f"against {base}, each at its best tried", ks), rows)


def best_figure(
    section: Section, best: BestScores, models: Mapping[str, Model], styles: Mapping[str, Style]
) -> Figure:
    largest = _largest(best)

    def draw_best(axes: Axes) -> None:
        for label in best.fixed:
            _draw_curve(axes, mean_interval(best.best[label].curves).value, styles[label])
        k_axis(axes, largest)

    def draw_temperatures(k: int, axes: Axes) -> None:
        for label in best.fixed:
            tried = dict(sorted(models[label].by_temperature.items()))
            values = [
                100 * np.mean([found.benchmarks[name].curves(k)[:, -1].mean() for name in section.members])
                for found in tried.values()
            ]
            axes.plot(list(tried), values, **styles[label])

    tried = [found for label in best.fixed for found in models[label].by_temperature.values()]
    everywhere = min(found.benchmarks[name].largest_k for found in tried for name in section.members)
    panels = []
    if any(len(models[label].by_temperature) != 1 for label in best.fixed):
        panels = [Panel("pass@k at the best temperature", "k", "%", draw_best)] + [
            Panel(f"pass@{k} on all problems", "temperature", "%", partial(draw_temperatures, k))
            for k in sorted({1, everywhere})
        ]
    return Figure("Temperatures", panels, [(label, styles[label]) for label in best.fixed], section.name)


def _largest(best: BestScores) -> int:
    return max(len(selection.chosen) for selection in best.best.values())


def _header(corner: str, ks: Sequence[int]) -> list[str]:
    return [corner, *(f"pass@{k}" for k in ks)]


def _at(estimate: Estimate, index: int, format: str = ".1f") -> Number:
    return percent(estimate.value[index], (estimate.low[index], estimate.high[index]), format)


def _test(estimate: Estimate, index: int) -> Number:
    p_value = 1.0 if estimate.p_value is None else estimate.p_value[index]
    return replace(_at(estimate, index, "+.1f"), value=None, p_value=p_value)
