"""The categorical simulation's table and plots."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from fgrpo.reporting.charts import colour
from fgrpo.reporting.plotting import size_axis, tidy
from fgrpo.reporting.tables import Table

Rows = Sequence[Mapping[str, Any]]
_MASSES = {"correct_mass": "Correct mass", "retained_mass": "Retained mass"}


def table(summary: Rows) -> Table:
    sizes, gammas = _axes(summary)
    found = {(row["group_size"], row["gamma"]): row for row in summary}
    header = [f"{name.split()[0].lower()}, gamma {gamma:g}" for name in _MASSES.values() for gamma in gammas]
    rows = [
        [f"{n:,}", *(f"{found[n, gamma][key]:.4f}" for key in _MASSES for gamma in gammas)] for n in sizes
    ]
    return Table(["N", *header], rows)


def draw(runs: Rows, folder: Path) -> list[Path]:
    paths = {folder / "final.png": _final(runs), folder / "trajectories.png": _trajectories(runs)}
    for path, figure in paths.items():
        figure.savefig(path, dpi=130)
    return list(paths)


def _final(runs: Rows) -> Figure:
    sizes, gammas = _axes(runs)
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    for panel, (key, name) in zip(figure.subplots(1, 2), _MASSES.items(), strict=True):
        panel.axhline(runs[0][key][0], color=colour(0), linestyle="--", linewidth=1, label="at the start")
        for number, gamma in enumerate(gammas, 1):
            last = np.array([_by_seed(runs, size, gamma, key)[:, -1] for size in sizes])
            panel.fill_between(sizes, last.min(1), last.max(1), color=colour(number), alpha=0.2, linewidth=0)
            panel.plot(sizes, last.mean(1), ".-", color=colour(number), label=f"gamma {gamma:g}")
        panel.set(title=f"{name} after {runs[0]['steps'][-1]:,} steps, with the range over seeds")
        size_axis(panel, sizes)
        tidy(panel)
    figure.legend(*panel.get_legend_handles_labels(), loc="outside right upper", frameon=False)
    return figure


def _trajectories(runs: Rows) -> Figure:
    sizes, gammas = _axes(runs)
    shades = ScalarMappable(LogNorm(sizes[0], max(sizes[-1], 2 * sizes[0])), "viridis")
    figure = Figure(figsize=(11, 2.9 * len(gammas)), layout="constrained")
    for panels, gamma in zip(
        figure.subplots(len(gammas), 2, sharey="col", squeeze=False), gammas, strict=True
    ):
        for panel, (key, name) in zip(panels, _MASSES.items(), strict=True):
            for size, shade in zip(sizes, shades.to_rgba(np.array(sizes)), strict=True):
                panel.plot(runs[0]["steps"], _by_seed(runs, size, gamma, key).mean(0), color=shade)
            panel.set(title=f"{name}, gamma {gamma:g}", xlabel="step")
            tidy(panel)
    bar = figure.colorbar(shades, ax=figure.axes, label="group size N", aspect=30)
    ticks = sizes[:: 1 + len(sizes) // 10]
    bar.set_ticks(ticks, labels=[f"{size:,}" for size in ticks])
    bar.minorticks_off()
    return figure


def _axes(rows: Rows) -> tuple[list[int], list[float]]:
    return sorted({row["group_size"] for row in rows}), sorted({row["gamma"] for row in rows})


def _by_seed(runs: Rows, size: int, gamma: float, key: str) -> np.ndarray:
    return np.array([run[key] for run in runs if (run["group_size"], run["gamma"]) == (size, gamma)])
