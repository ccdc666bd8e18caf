"""A plan's tables, conclusions and plot."""

import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from fgrpo.reporting.charts import colour
from fgrpo.reporting.plotting import size_axis, tidy
from fgrpo.reporting.tables import Table

Plan = Mapping[str, Any]
_CAUTION = (
    "The theory covers only one step from the current policy. It does not predict a run's "
    "pass@k, and success rates will move as the model learns."
)


def as_text(plan: Plan) -> str:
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
    blocks = [
        _wrapped(f"{subject} {plan['success']:.3g}. Rare solutions have {rare}. {notes}"),
        _sizes(plan).as_text(),
        _wrapped(
            f"At N = {plan['group_size']}: the next table has the update's size relative to gamma 0, "
            f"and its shares {among}. "
            "Hard problems have a success rate up to 0.25, and easy ones above 0.75."
        ),
        _gammas(plan).as_text(),
        *map(_wrapped, [*_conclusions(plan), _CAUTION]),
    ]
    return "\n\n".join(blocks)


def draw(plan: Plan, path: Path) -> None:
    figure = Figure(figsize=(12, 3.6), layout="constrained")
    groups, cost, update = figure.subplots(1, 3)
    rows = plan["group_sizes"]
    sizes = [row["group_size"] for row in rows]
    lines = [(groups, "active", "active", 100), (groups, "tail_miss", "active, and rare ones missed", 100)]
    for number, (panel, key, label, scale) in enumerate([*lines, (cost, "rollouts_per_active_group", "", 1)]):
        value, low, high = scale * np.array([[r[key]["value"], *r[key]["interval"]] for r in rows], float).T
        panel.fill_between(sizes, low, high, color=colour(2 - number), alpha=0.2, linewidth=0)
        panel.plot(sizes, value, ".-", color=colour(2 - number), label=label)
    groups.set(title="Groups", ylabel="%", ylim=(0, 119), yticks=range(0, 101, 20))
    groups.legend(frameon=False, loc="upper left", ncols=2, columnspacing=1, handlelength=1)
    cost.set(title="Rollouts per active group", yscale="log")
    for panel, top in ((groups, 100 / 119), (cost, 1)):
        size_axis(panel, sizes)
        if plan["samples"] and plan["samples"] < sizes[-1]:
            panel.axvspan(plan["samples"], sizes[-1], ymax=top, color=colour(0), alpha=0.08, linewidth=0)
            panel.set_xlabel("group size N (shaded: above the sample count)")

    for number, row in enumerate(plan["gammas"], 1):
        rates = np.linspace(0, 1, len(row["by_success"]))
        update.plot(rates, row["by_success"], color=colour(number), label=f"gamma {row['gamma']:g}")
    if plan["problems"] == 1:
        update.axvline(plan["success"], color=colour(0), linestyle=":")
    else:
        update.stairs(
            plan["histogram"], np.linspace(0, 1, 21), fill=True, color="#ccc", label="share of problems"
        )
    update.set(title=f"Update size at N = {plan['group_size']}", xlabel="success", ylabel="mean |advantage|")
    update.set_ylim(0, 1.3)
    update.legend(frameon=False, loc="upper center", ncols=2, fontsize=9)
    for panel in figure.axes:
        tidy(panel)
    figure.savefig(path, dpi=120)


def _sizes(plan: Plan) -> Table:
    def cell(estimate: Plan, scale: float) -> str:
        value, low, high = (_number(x, scale) for x in (estimate["value"], *estimate["interval"]))
        return f"{value} [{low}, {high}]" if plan["samples"] else value

    rows = [
        [
            f"{row['group_size']:,}" + "*" * (row["group_size"] > (plan["samples"] or np.inf)),
            *(cell(row[key], 100) for key in ("active", "tail_miss")),
            cell(row["rollouts_per_active_group"], 1),
        ]
        for row in plan["group_sizes"]
    ]
    return Table(["N", "active groups", "tail miss", "rollouts per active group"], rows)


def _gammas(plan: Plan) -> Table:
    rows = [
        [f"{row['gamma']:g}", *(_number(share, 100) for share in (row["update"], *row["shares"].values()))]
        for row in plan["gammas"]
    ]
    problems = ["(problems)", "", *(_number(share, 100) for share in plan["problem_shares"].values())]
    return Table(["gamma", "update", *plan["problem_shares"]], [*rows, problems])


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


def _number(value: float | None, scale: float) -> str:
    if value is None or value * scale >= 1e9:
        return "-"
    return f"{value * scale:,.{0 if value * scale >= 1000 else 1}f}"


def _wrapped(text: str) -> str:
    return textwrap.fill(text, 100)
