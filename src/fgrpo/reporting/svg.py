"""Draw a chart's panels as SVG, one image each, so that a page can wrap them to any width.

Importing matplotlib and laying out a figure would take longer than all the rest of a report.
"""

import base64
import math
from collections.abc import Callable, Iterator, Mapping
from html import escape

import numpy as np

from fgrpo.errors import printable
from fgrpo.reporting.annotations import annotations
from fgrpo.reporting.charts import Panel, Style, Values

_WIDTH, _HEIGHT = 400, 280
_LEFT, _RIGHT, _TOP, _BOTTOM = 54, 386, 28, 236
_DASHES = {"dashed": "6 4", "dotted": "1.5 3"}
_SHAPES = {
    "o": "m-3 0a3 3 0 1 0 6 0a3 3 0 1 0-6 0",
    "s": "m-3-3h6v6h-6z",
    "D": "m0-4l4 4-4 4-4-4z",
    "^": "m0-4l4 7h-8z",
    "v": "m0 4l4-7h-8z",
}

Scale = Callable[[Values], np.ndarray]


def panel_image(panel: Panel) -> str:
    """Return a data URL."""
    xs, ys = panel.extent("x"), panel.extent("y")
    x = _scale(xs, _LEFT, _RIGHT, log=bool(panel.log_ticks))
    y = _scale(ys, _BOTTOM, _TOP)
    parts = [
        *_axes(panel, x, y, panel.log_ticks or panel.ticks or _ticks(*xs, panel.whole_ticks), _ticks(*ys))
    ]
    for band in panel.bands:
        outline = _points(x([*band.x, *band.x[::-1]]), y([*band.low, *band.high[::-1]]))
        parts.append(f'<polygon points="{outline}" fill="{band.colour}" opacity=".15"/>')
    for rule in panel.rules:
        across = rule.axis == "y"
        at = (y if across else x)([rule.value] * 2)
        sides = np.array([_LEFT, _RIGHT] if across else [_TOP, _BOTTOM])
        parts.append(_line(sides if across else at, at if across else sides, rule.style, width=1.2))
    parts += [_line(x(line.x), y(line.y), line.style) for line in panel.lines]
    for note in annotations(panel):
        left, top = x([note.x])[0] + (4 if note.right else -4), y([note.y])[0] + (-5 if note.above else 12)
        look = f'font-size="10" fill="{note.colour}"'
        parts.append(_text(note.text, left, top, "start" if note.right else "end", look))
    return _url(_WIDTH, _HEIGHT, "".join(parts))


def legend_image(style: Style) -> str:
    plain = Style(style.colour, style.line)
    return _url(28, 12, _line([0, 28], [6, 6], plain) + _markers([14], [6], style))


def _axes(
    panel: Panel, x: Scale, y: Scale, xticks: Mapping[float, str], yticks: Mapping[float, str]
) -> Iterator[str]:
    for at, label in zip(x(list(xticks)), xticks.values(), strict=True):
        if _LEFT <= at <= _RIGHT:
            yield f'<path d="M{at:.1f} {_TOP}V{_BOTTOM}" stroke="#eee"/>'
            yield _text(label, at, _BOTTOM + 16, "middle", 'font-size="11"')
    for at, label in zip(y(list(yticks)), yticks.values(), strict=True):
        yield f'<path d="M{_LEFT} {at:.1f}H{_RIGHT}" stroke="#eee"/>'
        yield _text(label, _LEFT - 5, at + 4, "end", 'font-size="11"')
    yield f'<path d="M{_LEFT} {_TOP}V{_BOTTOM}H{_RIGHT}" fill="none" stroke="#333"/>'
    size = min(14, 680 // max(1, len(panel.title)))  # a long title shrinks to fit
    yield _text(panel.title, _WIDTH / 2, 16, "middle", f'font-size="{size}"')
    yield _text(panel.xlabel, (_LEFT + _RIGHT) / 2, _BOTTOM + 35, "middle")
    yield _text(panel.ylabel, -(_TOP + _BOTTOM) / 2, 12, "middle", 'transform="rotate(-90)"')


def _scale(extent: tuple[float, float], start: float, end: float, log: bool = False) -> Scale:
    transform = np.log if log else np.asarray
    low, high = transform(extent)
    return lambda values: start + (end - start) * (0.04 + 0.92 * (transform(values) - low) / (high - low))


def _ticks(low: float, high: float, whole: bool = False) -> dict[float, str]:
    """Return up to seven round numbers within the range."""
    power = 10.0 ** math.floor(math.log10((high - low) / 6))
    step = next(power * factor for factor in (1, 2, 5, 10) if (high - low) / (power * factor) <= 6.001)
    step = max(step, whole)
    counts = range(math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9) + 1)
    return {count * step: f"{count * step:g}" for count in counts}


def _line(x: Values, y: Values, style: Style, width: float = 1.8) -> str:
    if style.line == "none":
        return _markers(x, y, style)
    look = f'stroke="{style.colour}" stroke-width="{1.2 if style.faint else width}"'
    look += f' stroke-dasharray="{_DASHES.get(style.line, "none")}" opacity="{0.4 if style.faint else 1}"'
    return f'<polyline points="{_points(x, y)}" fill="none" {look}/>' + _markers(x, y, style)


def _markers(x: Values, y: Values, style: Style) -> str:
    if not style.marker:
        return ""
    path = "".join(f"M{point}{_SHAPES[style.marker]}" for point in _points(x, y).split())
    return f'<path d="{path}" fill="{style.colour}"/>'


def _points(x: Values, y: Values) -> str:
    return " ".join(f"{a:.1f},{b:.1f}" for a, b in zip(x, y, strict=True) if math.isfinite(a + b))


def _text(text: str, x: float, y: float, anchor: str, look: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" {look}>{escape(printable(text))}</text>'


def _url(width: int, height: int, body: str) -> str:
    size = f'width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
    image = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">{body}</svg>'
    )
    return "data:image/svg+xml;base64," + base64.b64encode(image.encode()).decode()
