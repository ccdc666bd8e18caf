"""The reports of `fgrpo plan` and `fgrpo simulate`, which are printed and plotted but have no page."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fgrpo.analysis.posterior import success_draws
from fgrpo.errors import InputError
from fgrpo.evaluation.store import read_evaluation
from fgrpo.reporting.blocks import Block, Cell, Number, Table, Text, count
from fgrpo.reporting.figures import BASE_LINE, COLOURS, Axes, Figure, Panel, band, gradient, size_axis, style
from fgrpo.theory.settings import PlanSettings
from fgrpo.training.folder import RunFolder

Plan = Mapping[str, Any]
Rows = Sequence[Mapping[str, Any]]

_CAUTION = (
    "The theory covers only one step from the current policy. It does not predict a run's "
    "pass@k, and success rates will move as the model learns."
)
_MASSES = {"correct_mass": "Correct mass", "retained_mass": "Retained mass"}


def read_successes(folder: Path | None, settings: PlanSettings) -> tuple[np.ndarray, int | None]:
    """Return `[draws, problems]`, and the fewest samples that a problem has, or None if values are exact."""
    if folder is None:
        return np.array([[settings.success]]), None
    run = RunFolder(folder)
    stored = next((path for path in (run.latest_evaluation, run.first_evaluation) if path.exists()), run.path)
    benchmarks = {name: found for name, found in read_evaluation(stored).benchmarks.items() if found.tallies}
    if settings.benchmark:
        if settings.benchmark not in benchmarks:
            raise InputError(
                f"{folder} has the benchmarks {', '.join(benchmarks)}, not {settings.benchmark!r}."
            )
        benchmarks = {settings.benchmark: benchmarks[settings.benchmark]}
    tallies = [tally for benchmark in benchmarks.values() for tally in benchmark.tallies.values()]
    if not tallies:
        raise InputError(f"{folder} holds no graded samples yet.")
    if tallies[0].exact is not None:
        return np.array([[tally.exact for tally in tallies]]).clip(0, 1), None
    samples, right = np.array([(tally.samples, tally.successes) for tally in tallies]).T
    return success_draws(samples, right), min(found.largest_k for found in benchmarks.values())


def plan_outline(plan: Plan) -> list[Block]:
    lone, samples = plan["problems"] == 1, plan["samples"]
    subject = "The success rate is" if lone else f"{plan['problems']:,} problems have a mean success rate of"
    rare = (
        f"a mass of {plan['rare']:g}"
        if plan["rare"]
        else f"{100 * plan['rare_share']:g}% of the correct mass"
    )
    notes = "Shares are in percent."
    if samples:
        notes += f" Intervals are 95%, and allow for having only {samples:,} samples per problem."
        if plan["group_sizes"][-1]["group_size"] > samples:
            notes += " A row marked * has a larger N than that, so it relies on the fitted prior."
    among = "if success rates were uniform" if lone else "among these problems"
    at_size = (
        f"At N = {plan['group_size']}: the next table has the update's size relative to gamma 0, and its "
        f"shares {among}. Hard problems have a success rate up to 0.25, and easy ones above 0.75."
    )
    return [
        Text([f"{subject} {plan['success']:.3g}. Rare solutions have {rare}. {notes}"]),
        _sizes(plan),
        Text([at_size]),
        _gammas(plan),
        *(Text([paragraph]) for paragraph in [*_conclusions(plan), _CAUTION]),
    ]


def _sizes(plan: Plan) -> Table:
    def cell(estimate: Plan, scale: float) -> Number:
        value, *interval = _scaled(estimate, scale)
        return Number(value, _rounded, interval if plan["samples"] else None)

    rows: list[list[Cell]] = []
    for row in plan["group_sizes"]:
        label = f"{row['group_size']:,}" + "*" * (row["group_size"] > (plan["samples"] or np.inf))
        cost = cell(row["rollouts_per_active_group"], 1)
        rows.append([label, cell(row["active"], 100), cell(row["tail_miss"], 100), cost])
    return Table("group sizes", ["N", "active groups", "tail miss", "rollouts per active group"], rows)


def _gammas(plan: Plan) -> Table:
    def cells(*shares: float | None) -> list[Cell]:
        return [None if share is None else Number(100 * share, _rounded) for share in shares]

    rows = [[Number(r["gamma"], "g"), *cells(r["update"], *r["shares"].values())] for r in plan["gammas"]]
    rows.append(["(problems)", "", *cells(*plan["problem_shares"].values())])
    return Table("gammas", ["gamma", "update", *plan["problem_shares"]], rows)


def _scaled(estimate: Plan, scale: float) -> np.ndarray:
    """Return the value and the ends of its interval, with NaN for one that is unknown."""
    return scale * np.array([estimate["value"], *estimate["interval"]], float)


def _rounded(value: float) -> str:
    return f"{value:,.{0 if value >= 1000 else 1}f}" if value < 1e9 else "-"


def _conclusions(plan: Plan) -> list[str]:
    rows, gammas = plan["group_sizes"], plan["gammas"]
    if rows[-1]["active"]["value"] < 0.01:
        return [
            "Hardly any group is active at these sizes, so there is little to learn from, whatever gamma is."
        ]
    worst = max(rows, key=lambda row: row["tail_miss"]["value"])
    risk = worst["tail_miss"]["value"]
    sizes = (
        f"Of these sizes, the tail-miss risk is highest at N = {worst['group_size']:,}: {risk:.0%} of groups "
    )
    sizes += "would update the model without having seen a rare solution."
    if plan["peak_group_size"]:
        sizes += f" Its exact peak is at N = {plan['peak_group_size']:,}."
    safe = [r["group_size"] for r in rows[rows.index(worst) :] if r["tail_miss"]["value"] < risk / 2]
    if safe:
        sizes += f" Larger groups halve that from N = {safe[0]:,}."
    elif risk > 0:
        sizes += " No larger size listed halves that."
    if risk > 0 and worst is not rows[0]:
        sizes += " Smaller groups lower it only by being active less often."
    first, last = gammas[0], gammas[-1]
    if first is last or None in (last["update"], last["shares"]["hard"]):
        return [sizes]
    if all(abs(last["shares"][band] - share) < 0.03 for band, share in first["shares"].items()):
        alike = "These problems are so similar in difficulty that gamma barely changes their shares so far."
        return [sizes, alike]
    hard, easy = (
        f"from {first['shares'][band]:.0%} to {last['shares'][band]:.0%}" for band in ("hard", "easy")
    )
    return [
        sizes,
        f"From gamma {first['gamma']:g} to {last['gamma']:g}, the hard problems' share of the update goes "
        f"{hard}, and the easy ones' {easy}. Gamma changes neither which groups are active nor what they "
        "miss. Adam undoes a change in the update's overall size, so only the shares matter.",
    ]


def plan_figure(plan: Plan) -> Figure:
    sizes = [row["group_size"] for row in plan["group_sizes"]]
    extrapolated = plan["samples"] and plan["samples"] < sizes[-1]

    def draw_by_size(axes: Axes, key: str, scale: int, number: int, label: str = "") -> None:
        value, low, high = np.array([_scaled(row[key], scale) for row in plan["group_sizes"]]).T
        band(axes, sizes, low, high, style(number))
        axes.plot(sizes, value, label=label, **style(number))
        size_axis(axes, sizes)

    def shade(axes: Axes, top: float) -> None:
        if extrapolated:
            axes.axvspan(plan["samples"], sizes[-1], ymax=top, color=COLOURS[0], alpha=0.08, linewidth=0)

    def draw_groups(axes: Axes) -> None:
        draw_by_size(axes, "active", 100, 2, "active")
        draw_by_size(axes, "tail_miss", 100, 1, "active, and rare ones missed")
        axes.set(ylim=(0, 119), yticks=range(0, 101, 20))
        axes.legend(loc="upper left", ncols=2, columnspacing=1, handlelength=1)
        shade(axes, 100 / 119)

    def draw_cost(axes: Axes) -> None:
        axes.set_yscale("log")
        draw_by_size(axes, "rollouts_per_active_group", 1, 0)
        shade(axes, 1)
        low, high = axes.get_ylim()
        if high < 100 * low:  # too few powers of ten to read values from
            axes.locator_params("y", subs=(1, 2, 5))

    def draw_update(axes: Axes) -> None:
        for number, row in enumerate(plan["gammas"], 1):
            rates, own = np.linspace(0, 1, len(row["by_success"])), style(number, marker="")
            axes.plot(rates, row["by_success"], label=f"gamma {row['gamma']:g}", **own)
        if plan["problems"] == 1:
            axes.axvline(plan["success"], color=COLOURS[0], linestyle="dotted")
        else:
            edges = np.linspace(0, 1, len(plan["histogram"]) + 1)
            axes.stairs(plan["histogram"], edges, fill=True, color="#ccc", label="share of problems")
        axes.set_ylim(0, 1.3)
        axes.legend(loc="upper center", ncols=2)

    xlabel = "group size N" + (" (shaded: above the sample count)" if extrapolated else "")
    panels = [
        Panel("Groups", xlabel, "%", draw_groups),
        Panel("Rollouts per active group", xlabel, "", draw_cost),
        Panel(f"Update size at N = {plan['group_size']}", "success", "mean |advantage|", draw_update),
    ]
    return Figure("plan", panels)


def simulation_outline(runs: Rows, summary: Rows) -> list[Block]:
    """`runs` has the masses over the steps for each seed, and `summary` their means at the last step."""
    sizes, gammas = (sorted({row[key] for row in summary}) for key in ("group_size", "gamma"))
    found, steps = {(row["group_size"], row["gamma"]): row for row in summary}, runs[0]["steps"]
    shades = dict(zip(sizes, gradient(len(sizes)), strict=True))

    def by_seed(size: int, gamma: float, key: str) -> np.ndarray:
        return np.array([run[key] for run in runs if (run["group_size"], run["gamma"]) == (size, gamma)])

    def draw_final(key: str, axes: Axes) -> None:
        axes.axhline(runs[0][key][0], **BASE_LINE)
        for number, gamma in enumerate(gammas, 1):
            last = np.array([by_seed(size, gamma, key)[:, -1] for size in sizes])
            band(axes, sizes, last.min(1), last.max(1), style(number))
            axes.plot(sizes, last.mean(1), **style(number))
        size_axis(axes, sizes)

    def draw_steps(key: str, gamma: float, axes: Axes) -> None:
        for size in sizes:
            axes.plot(steps, by_seed(size, gamma, key).mean(0), color=shades[size])
        # The panels of one mass share a scale, so that the gammas can be compared.
        every = np.array([by_seed(size, other, key).mean(0) for size, other in found])
        axes.update_datalim([(steps[0], every.min()), (steps[0], every.max())])

    header = [f"{name.split()[0].lower()}, gamma {gamma:g}" for name in _MASSES.values() for gamma in gammas]
    rows = [
        [count(size), *(Number(found[size, gamma][key], ".4f") for key in _MASSES for gamma in gammas)]
        for size in sizes
    ]
    start = runs[0]["correct_mass"][0]
    caption = f"Means over seeds after {steps[-1]:,} steps; correct mass starts at {start:.4f}"
    when = f"after {steps[-1]:,} steps, with the range over seeds"
    final = [
        Panel(f"{name} {when}", "group size N", "", partial(draw_final, key)) for key, name in _MASSES.items()
    ]
    trajectories = [
        Panel(f"{name}, gamma {gamma:g}", "step", "", partial(draw_steps, key, gamma))
        for gamma in gammas
        for key, name in _MASSES.items()
    ]
    by_gamma = [(f"gamma {gamma:g}", style(number)) for number, gamma in enumerate(gammas, 1)]
    by_size = [(f"N = {size:,}", {"color": shade}) for size, shade in shades.items()]
    return [
        Table("masses", ["N", *header], rows, caption=caption),
        Figure("final", final, [("at the start", BASE_LINE), *by_gamma]),
        Figure("trajectories", trajectories, by_size, columns=2),
    ]
