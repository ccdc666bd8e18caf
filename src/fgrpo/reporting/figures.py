"""The report's charts."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from fgrpo.analysis.passk import powers_of_two_up_to
from fgrpo.analysis.statistics import Estimate
from fgrpo.evaluation.comparison import headline_ks
from fgrpo.reporting.charts import COLOURS, Band, Chart, Line, Panel, Rule, Style, style
from fgrpo.reporting.contents import Run, Section
from fgrpo.reporting.tables import quantile_name
from fgrpo.storage.labels import labels
from fgrpo.study.learning_rates import largest_shown_k

_MAX_BANDS = 3  # more of them hide one another
_ZERO = Rule("y", 0, Style(COLOURS[0]))
_METRICS = {
    "success_rate": "Success rate (%)",
    "reward": "Mean reward",
    "active_groups": "Active groups",
    "focal_weight": "Mean focal weight",
    "entropy": "Entropy (nats per token)",
    "length_mean": "Mean length (tokens)",
    "truncated": "Share truncated",
    "clip_share": "Share clipped",
    "kl": "KL to the starting model",
}


def pass_at_k(section: Section, styles: Mapping[str, Style], base: str) -> Chart:
    scores = {
        label: Estimate(
            np.array(list(found["pass_at_k"].values())), *np.array(list(found["intervals"].values())).T
        )
        for label, found in section.figures.items()
    }
    ticks = k_ticks(max(len(score.value) for score in scores.values()))
    panels = [Panel("pass@k, with 95% intervals", "k", "%", ticks)]
    bands = len(scores) <= _MAX_BANDS
    _add_estimates(panels[0], scores, styles, bands)
    legend = [(label, replace(styles[label], marker="")) for label in scores]
    if compared := section.comparisons:
        panels.append(change := Panel(f"Change from {base}, paired", "k", "points", ticks, rules=[_ZERO]))
        _add_estimates(change, {label: found.difference for label, found in compared.items()}, styles, bands)
        crossings = {label: found.crossover for label, found in compared.items() if found.crossover}
        change.rules += [
            Rule("x", k, Style(styles[label].colour, "dotted")) for label, k in crossings.items()
        ]
        if crossings:
            legend.append((f"below {base} from this k on", Style(COLOURS[0], "dotted")))
    return Chart("pass@k against k", panels, legend)


def training(runs: Mapping[str, Run], styles: Mapping[str, Style]) -> Chart:
    curves: dict[str, dict[str, list[tuple[int, float]]]] = {}
    for label, run in runs.items():
        for k in _evaluated_ks(run):
            points = [(r["step"], 100 * r["pass_at_k"][k]) for r in run.evals if k in r["pass_at_k"]]
            if len(run.evals) > 1:  # a single evaluation is in the table already
                curves.setdefault(f"Held-out pass@{k} (%)", {})[label] = points
        if run.forgetting:
            curves.setdefault("Rare NLL rise", {})[label] = [
                (row["step"], row["nll_rise"]) for row in run.forgetting
            ]
    sparse = set(curves)
    rows = [row for run in runs.values() for row in run.metrics]
    binary = all(
        "success_rate" in row and abs(row["reward"] - row["success_rate"]) < 1e-6
        for row in rows
        if "reward" in row
    )
    for key, name in _METRICS.items():
        logged = [row[key] for row in rows if key in row]
        if key == "reward" and binary:
            continue
        if any(logged) or (logged and key in ("success_rate", "active_groups", "reward")):
            curves[name] = _logged_points(runs, key, 100 if key == "success_rate" else 1)

    for key in dict.fromkeys(key for row in rows for key in row if key.startswith(("reward/", "tools/"))):
        curves[key] = _logged_points(runs, key)

    panels = [Panel(name, "step", whole_ticks=True) for name in curves]
    for panel, lines in zip(panels, curves.values(), strict=True):
        for label, points in lines.items():
            steps, values = np.array(points, float).reshape(-1, 2).T
            own = styles[label]
            if panel.title not in sparse and len(values) >= 30:
                own = replace(own, marker="")
                panel.lines.append(Line(steps, values, Style(own.colour, faint=True)))
                window = np.ones(size := len(values) // 10) / size
                steps, values = np.convolve(steps, window, "valid"), np.convolve(values, window, "valid")
            panel.lines.append(Line(steps, values, own))
    return Chart("Training curves", panels, [(label, styles[label]) for label in runs if len(runs) > 1])


def forgetting(summary: Mapping[str, Any]) -> Chart:
    ticks: dict[float, str] = dict(enumerate(map(quantile_name, summary["quantiles"])))
    panel = Panel(
        "NLL rise by rarity",
        "correct trajectories, rarest first",
        "nats per token",
        ticks=ticks,
        rules=[_ZERO],
    )
    chart = Chart(panel.title, [panel])
    for number, (label, model) in enumerate(
        zip(labels(summary["models"]), summary["models"].values(), strict=True)
    ):
        places, own = np.arange(len(ticks)) + 0.06 * number, style(number + 1)
        low, high = np.array([q["interval"] or [q["nll_rise"]] * 2 for q in model["quantiles"]]).T
        panel.error_bars(places, low, high, own.colour)
        panel.lines.append(Line(places, [quantile["nll_rise"] for quantile in model["quantiles"]], own))
        chart.legend.append((label, own))
    return chart


def k_ticks(largest: int) -> dict[float, str]:
    ks = [k for k in powers_of_two_up_to(largest) if k == largest or 1.5 * k < largest]
    return {k: str(k) for k in (ks if largest < 512 else [k for k in ks if k.bit_length() % 2])}


def _evaluated_ks(run: Run) -> list[str]:
    if not (run.evals and (last := run.evals[-1])["pass_at_k"]):
        return []
    return list(dict.fromkeys([next(iter(last["pass_at_k"])), largest_shown_k(last)]))


def _logged_points(runs: Mapping[str, Run], key: str, scale: int = 1) -> dict[str, list[tuple[int, float]]]:
    return {
        label: [(row["step"], scale * row[key]) for row in run.metrics if key in row]
        for label, run in runs.items()
    }


def _add_estimates(
    panel: Panel, estimates: Mapping[str, Estimate], styles: Mapping[str, Style], bands: bool
) -> None:
    """Without bands, each model gets error bars at a few k, side by side."""
    for number, (label, found) in enumerate(estimates.items()):
        ks, own = np.arange(1, len(found.value) + 1), styles[label]
        if bands and len(ks) > 1:
            panel.bands.append(Band(ks, 100 * found.low, 100 * found.high, own.colour))
        else:
            shown = np.array(headline_ks(len(ks)))
            shift = max(2, len(ks)) ** (0.1 * (number - (len(estimates) - 1) / 2) / len(estimates))
            panel.error_bars(
                shown * shift, 100 * found.low[shown - 1], 100 * found.high[shown - 1], own.colour
            )
        panel.lines.append(Line(ks, 100 * found.value, own if len(ks) < 5 else replace(own, marker="")))
