"""Draw with matplotlib, for files: exported charts, and the plots of `demo`, `plan` and `simulate`."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from fgrpo.errors import printable
from fgrpo.reporting.annotations import annotations
from fgrpo.reporting.charts import Chart, Panel, Style, size_ticks


def save_chart(chart: Chart, *paths: Path, dpi: int = 200) -> None:
    columns = min(len(chart.panels), 2 if len(chart.panels) == 4 else 3)
    rows = -(-len(chart.panels) // columns)
    figure = Figure(figsize=(4.2 * columns, 3.2 * rows), layout="constrained")
    for place, panel in enumerate(chart.panels, 1):
        _draw(panel, figure.add_subplot(rows, columns, place))
    if chart.legend:
        handles = [Line2D([], [], **_look(style)) for _, style in chart.legend]
        labels = [_plain(label) for label, _ in chart.legend]
        figure.legend(handles, labels, loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, fontsize=9)
    # Many publishers refuse the Type 3 fonts that matplotlib embeds by default.
    with rc_context({"pdf.fonttype": 42}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not support")
        for path in paths:
            figure.savefig(path, dpi=dpi, bbox_inches="tight")


def _draw(panel: Panel, axes: Axes) -> None:
    for band in panel.bands:
        axes.fill_between(band.x, band.low, band.high, color=band.colour, alpha=0.15, linewidth=0)
    for rule in panel.rules:
        (axes.axhline if rule.axis == "y" else axes.axvline)(
            rule.value, **_look(rule.style) | {"linewidth": 1}
        )
    for line in panel.lines:
        axes.plot(line.x, line.y, **_look(line.style))
    for note in annotations(panel):
        axes.annotate(
            _plain(note.text),
            (note.x, note.y),
            (4 if note.right else -4, 4 if note.above else -10),
            textcoords="offset points",
            horizontalalignment="left" if note.right else "right",
            color=note.colour,
            size=8,
        )
    if panel.log_ticks:
        axes.set_xscale("log", base=2)
    if ticks := panel.log_ticks or panel.ticks:
        axes.set_xticks(list(ticks), map(_plain, ticks.values()), fontsize=9)
        axes.minorticks_off()
    if panel.whole_ticks:
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.set(xlabel=_plain(panel.xlabel), ylabel=_plain(panel.ylabel))
    axes.set_title(_plain(panel.title), fontsize=11, wrap=True)
    tidy(axes)


def _look(style: Style) -> dict[str, Any]:
    return {
        "color": style.colour,
        "linestyle": style.line,
        "marker": style.marker,
        "markersize": 4,
        "alpha": 0.4 if style.faint else 1,
        "linewidth": 1 if style.faint else 1.5,
    }


def _plain(label: str) -> str:
    """Escape a label, since matplotlib typesets text between dollar signs."""
    return printable(label).replace("$", r"\$")


def tidy(panel: Axes) -> None:
    panel.spines[["top", "right"]].set_visible(False)
    panel.grid(alpha=0.25)


def size_axis(panel: Axes, sizes: Sequence[int]) -> None:
    panel.set_xscale("log", base=2)
    ticks = size_ticks(sizes, 9)
    panel.set_xticks(list(ticks), ticks.values(), fontsize=9)
    panel.minorticks_off()
    panel.set_xlabel("group size N")
