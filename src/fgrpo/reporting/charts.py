"""A chart as data. `svg` draws it for a page, and `plotting` for a paper."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

# Grey for the base, then Okabe and Ito's colours, which stay apart under colour blindness.
COLOURS = ("#666666", "#D55E00", "#0072B2", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
MARKERS = "osD^v"  # as matplotlib names them

Values = Sequence[float] | np.ndarray


@dataclass(frozen=True)
class Style:
    colour: str
    line: Literal["solid", "dashed", "dotted", "none"] = "solid"
    marker: str = ""
    faint: bool = False


@dataclass(frozen=True)
class Line:
    x: Values
    y: Values
    style: Style
    notes: Sequence[str] = ()  # a text beside each point


@dataclass(frozen=True)
class Band:
    x: Values
    low: Values
    high: Values
    colour: str


@dataclass(frozen=True)
class Rule:
    """A line across the whole panel."""

    axis: Literal["x", "y"]
    value: float
    style: Style


@dataclass
class Panel:
    title: str
    xlabel: str
    ylabel: str = ""
    log_ticks: Mapping[float, str] | None = None  # with these, the x axis is logarithmic
    ticks: Mapping[float, str] | None = None
    whole_ticks: bool = False  # the x axis counts something
    lines: list[Line] = field(default_factory=list)
    bands: list[Band] = field(default_factory=list)
    rules: list[Rule] = field(default_factory=list)

    def error_bars(self, x: Values, low: Values, high: Values, colour: str, horizontal: bool = False) -> None:
        for at, *ends in zip(x, low, high, strict=True):
            points = (ends, [at, at]) if horizontal else ([at, at], ends)
            self.lines.append(Line(*points, Style(colour, faint=True)))

    def percent_error_bars(
        self, x: np.ndarray, y: np.ndarray, wide: Values, tall: Values, colour: str
    ) -> None:
        """Draw bars both ways. An interval over few seeds can pass 0 or 100, which no score can."""
        self.error_bars(x, (y - tall).clip(0), (y + tall).clip(max=100), colour)
        self.error_bars(y, (x - wide).clip(0), (x + wide).clip(max=100), colour, horizontal=True)

    def extent(self, axis: str) -> tuple[float, float]:
        values = [getattr(line, axis) for line in self.lines]
        values += [part for b in self.bands for part in ([b.x] if axis == "x" else [b.low, b.high])]
        every = np.concatenate([[rule.value for rule in self.rules if rule.axis == axis], *values])
        every = every[np.isfinite(every)] if np.isfinite(every).any() else np.ones(1)
        low, high = float(every.min()), float(every.max())
        if high - low > 1e-9 * max(abs(low), abs(high)):
            return low, high
        if axis == "x" and self.log_ticks:
            return low / 2, high * 2
        return low - 1 if low < 0 else max(0, low - 1), high + 1


@dataclass
class Chart:
    name: str
    panels: list[Panel]
    legend: list[tuple[str, Style]] = field(default_factory=list)  # it is drawn outside the panels


def colour(number: int) -> str:
    return COLOURS[number if number < len(COLOURS) else 1 + (number - 1) % (len(COLOURS) - 1)]


def style(number: int) -> Style:
    """Return a style for each model. Once the colours run out, they repeat with another marker and line."""
    repeat = max(0, number - 1) // (len(COLOURS) - 1)
    return Style(colour(number), "dashed" if repeat % 2 else "solid", MARKERS[repeat % len(MARKERS)])


def size_ticks(sizes: Sequence[int], most: int = 7) -> dict[float, str]:
    return {size: f"{size:,}" for size in sizes[:: -(-len(sizes) // most)]}
