"""A report's parts on training: the methods, the curves, and the rare trajectories that it made rarer."""

from collections.abc import Mapping
from functools import partial
from statistics import fmean

import numpy as np

from fgrpo.objective.settings import PRESETS
from fgrpo.reporting.blocks import (
    Block,
    Cell,
    Heading,
    Number,
    Table,
    Text,
    in_terminal,
    note,
    on_page,
    percent,
)
from fgrpo.reporting.contents import Contents, Row, Run
from fgrpo.reporting.figures import COLOURS, FAINT, Axes, Figure, Panel, Style, error_bars, style
from fgrpo.storage.labels import labels
from fgrpo.study.learning_rates import largest_shown_k
from fgrpo.training.settings import TrainSettings

Curves = dict[str, list[tuple[int, float]]]  # each run's steps and values

_SMOOTHED_FROM = 30  # steps
_METRICS = {
    "success_rate": "Success rate (%)",
    "reward": "Mean reward",
    "active_groups": "Active groups",
    "focal_weight": "Mean focal weight",
    "entropy": "Entropy (nats per token)",
    "length_mean": "Mean length (tokens)",
    "truncated": "Share truncated",
    "identical": "Share with an identical answer",
    "clip_share": "Share clipped",
    "kl": "KL to the starting model",
}


def methods(contents: Contents) -> list[str]:
    """Return sentences on each run's method, gamma and best checkpoint, and on the isolation of programs."""
    lines = [
        f"{label} was trained with " + TrainSettings.model_construct(**run.config).describe()
        for label, run in contents.runs.items()
        if run.metrics and run.config["algorithm"] in PRESETS
    ]
    lines += [
        f"{label} kept step {run.best['step']} in best/, for its held-out pass@{run.best['k']}. Those "
        "problems chose it, so measure it on others."
        for label, run in contents.runs.items()
        if run.best
    ]
    configs = [
        (label, found.config)
        for kind in (contents.evaluations, contents.runs)
        for label, found in kind.items()
    ]
    return lines + [
        f"The programs of {label} ran under code_sandbox {' and '.join(config['code_isolation'])}."
        for label, config in configs
        if "code_isolation" in config
    ]


def runs(trained: Mapping[str, Run], styles: Mapping[str, Style]) -> list[Block]:
    panels = [
        Panel(title, "step", "", partial(_draw_curves, curves, styles, smooth))
        for found, smooth in [(_evaluated(trained), False), (_logged(trained), True)]
        for title, curves in found.items()
    ]
    header = ["run", "algorithm", "gamma", "group size", "lr", "steps"]
    header += ["success at start (%)", "success at end (%)"]
    caution = note(
        "The success rates are in percent, averaged over the first and the last tenth of the steps. "
        f"In runs of {_SMOOTHED_FROM} steps or more, the bold line is a moving average."
    )
    return [
        Heading("Training"),
        Table("training", header, [[label, *_cells(run)] for label, run in trained.items()]),
        Figure("Training curves", panels, [(label, styles[label]) for label in trained if len(trained) > 1]),
        on_page(caution),
    ]


def _cells(run: Run) -> list[Cell]:
    """Return a run's settings, and its success rate over the first and the last tenth of its steps."""
    method = run.config["algorithm"]
    if method in PRESETS:
        method = TrainSettings.model_construct(**run.config).method
    settings = [
        None if run.config.get(key) is None else Number(run.config[key], format)
        for key, format in {"gamma": "", "group_size": "", "lr": "g"}.items()
    ]
    rates = [row["success_rate"] for row in run.metrics if "success_rate" in row]
    tenth = max(1, len(rates) // 10)
    # Neither mean may reach across a collapse.
    good = sum(row["step"] < run.collapse.step for row in run.metrics) if run.collapse else 0
    parts = rates[: min(tenth, good or tenth)], rates[good:][-tenth:]
    ends = [percent(fmean(part)) if part else None for part in parts]
    return [method, *settings, Number(run.metrics[-1]["step"], ""), *ends]


def _evaluated(trained: Mapping[str, Run]) -> dict[str, Curves]:
    """Return the curves that have a point for each evaluation, under their titles."""
    found: dict[str, Curves] = {}
    for label, run in trained.items():
        # A single evaluation is in the table already.
        if len(run.evals) > 1 and (last := run.evals[-1])["pass_at_k"]:
            for k in (next(iter(last["pass_at_k"])), largest_shown_k(last)):
                points = [(r["step"], 100 * r["pass_at_k"][k]) for r in run.evals if k in r["pass_at_k"]]
                title = f"Held-out pass@{k}{', mean' * ('sources' in last)} (%)"
                found.setdefault(title, {})[label] = points
                for name in last.get("sources", ()):
                    own = [(row["step"], row["sources"][name]["pass_at_k"]) for row in run.evals]
                    points = [(step, 100 * passes[k]) for step, passes in own if k in passes]
                    found.setdefault(f"Held-out pass@{k}, {name} (%)", {})[label] = points
        if run.forgetting:
            points = [(row["step"], row["nll_rise"]) for row in run.forgetting]
            found.setdefault("Rare NLL rise", {})[label] = points
    return found


def _logged(trained: Mapping[str, Run]) -> dict[str, Curves]:
    """Return the curves that have a point for each step, except those that say nothing."""
    rows = [row for run in trained.values() for row in run.metrics]
    titles = {}
    for key, title in _METRICS.items():
        logged = [row[key] for row in rows if key in row]
        if any(logged) or (logged and key in ("success_rate", "active_groups", "reward")):
            titles[key] = title
    rewarded = [row for row in rows if "reward" in row]
    if all("success_rate" in row and abs(row["reward"] - row["success_rate"]) < 1e-6 for row in rewarded):
        titles.pop("reward", None)
    by_source = sorted({key for row in rows for key in row if key.startswith("success_rate/")})
    titles |= {key: f"Success rate, {key.partition('/')[2]} (%)" for key in by_source if len(by_source) > 1}
    titles |= {key: key for row in rows for key in row if key.startswith(("reward/", "tools/"))}

    def points(run: Run, key: str) -> list[tuple[int, float]]:
        scale = 100 if key.startswith("success_rate") else 1
        return [(row["step"], scale * row[key]) for row in run.metrics if key in row]

    return {
        title: {label: points(run, key) for label, run in trained.items()} for key, title in titles.items()
    }


def _draw_curves(curves: Curves, styles: Mapping[str, Style], smooth: bool, axes: Axes) -> None:
    for label, points in curves.items():
        steps, values = np.array(points, float).reshape(-1, 2).T
        own = styles[label]
        if smooth and len(values) >= _SMOOTHED_FROM:
            axes.plot(steps, values, color=own["color"], **FAINT)
            window = np.ones(size := len(values) // 10) / size
            steps, values = np.convolve(steps, window, "valid"), np.convolve(values, window, "valid")
            own = own | {"marker": ""}
        axes.plot(steps, values, **own)
    axes.locator_params("x", integer=True, min_n_ticks=1)


def rare_trajectories(label: str, summary: Row) -> list[Block]:
    """Return the rise in NLL by rarity, in nats per token, with 95% intervals."""
    quantiles = summary["quantiles"]
    names = [_quantile_name(quantile) for quantile in quantiles]
    models = dict(zip(labels(summary["models"]), summary["models"].values(), strict=True))
    rises = {name: model["quantiles"] for name, model in models.items()}
    rows: list[list[Cell]] = [
        [
            name + " (rare)" * (number == 0),
            Number(quantile["trajectories"], "d"),
            Number(quantile["base_nll"], ".3f"),
            *(Number(own[number]["nll_rise"], "+.3f", own[number]["interval"]) for own in rises.values()),
        ]
        for number, (name, quantile) in enumerate(zip(names, quantiles, strict=True))
    ]

    def draw(axes: Axes) -> None:
        axes.axhline(0, color=COLOURS[0], linewidth=1)
        for number, own in enumerate(rises.values()):
            places = np.arange(len(names)) + 0.06 * number
            low, high = np.array([rise["interval"] or [rise["nll_rise"]] * 2 for rise in own]).T
            error_bars(axes, places, low, high, style(number + 1))
            axes.plot(places, [rise["nll_rise"] for rise in own], **style(number + 1))
        axes.set_xticks(range(len(names)), names)
        axes.margins(x=0.1)

    panel = Panel("NLL rise by rarity", "correct trajectories, rarest first", "nats per token", draw)
    legend = [(name, style(number)) for number, name in enumerate(rises, 1)]
    introduction = (
        f"The base model's {summary['correct_samples']:,} correct samples, ranked by their negative "
        "log-likelihood (NLL) per token. A rise means that a trained model finds them less likely. "
        "Intervals are 95%, from a bootstrap over problems."
    )
    header = ["rarity", "trajectories", "base NLL", *(f"rise in {name}" for name in rises)]
    return [
        Heading(f"Rare trajectories ({label})"),
        on_page(Text([introduction])),
        in_terminal(Text([f"{label}: NLL per token of the base model's correct trajectories"])),
        Figure(panel.title, [panel] if rises else [], legend, label),
        Table(f"{label} NLL rises", header, rows),
    ]


def _quantile_name(quantile: Row) -> str:
    start, end = (
        np.format_float_positional(100.0 * quantile[edge], 2, fractional=False, trim="-")
        for edge in ("from", "to")
    )
    return f"{start}-{end}%"
