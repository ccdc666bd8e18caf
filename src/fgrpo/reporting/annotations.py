"""Place the texts beside a panel's points so that they cover points and each other as little as possible."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np

from fgrpo.reporting.charts import Panel

# As shares of a panel's width and height.
_CHARACTER, _HEIGHT, _GAP = 0.019, 0.055, 0.015


class Annotation(NamedTuple):
    text: str
    x: float
    y: float
    colour: str
    right: bool  # of its point
    above: bool


def annotations(panel: Panel) -> Iterator[Annotation]:
    noted = [
        (text, x, y, line.style.colour)
        for line in panel.lines
        for text, x, y in zip(line.notes, line.x, line.y, strict=False)
        if np.isfinite(x + y)
    ]
    if not noted:
        return
    low, high = np.transpose([panel.extent("x"), panel.extent("y")])
    points = (np.array([note[1:3] for note in noted]) - low) / (high - low)
    markers = [np.transpose([line.x, line.y]) for line in panel.lines if line.style.marker or line.notes]
    drawn = (np.concatenate(markers) - low) / (high - low)
    taken = [np.array([point - _GAP, point + _GAP]) for point in drawn if np.isfinite(point).all()]
    for note, point in zip(noted, points, strict=True):
        size = np.array([_CHARACTER * len(note[0]), _HEIGHT])
        boxes = {sides: _box(point, size, sides) for sides in product([True, False], repeat=2)}
        sides = min(boxes, key=lambda sides: round(_cost(boxes[sides], taken), 6))
        taken.append(boxes[sides])
        yield Annotation(*note, *sides)


def _box(point: np.ndarray, size: np.ndarray, sides: tuple[bool, ...]) -> np.ndarray:
    corner = np.where(sides, point + _GAP, point - _GAP - size)
    return np.array([corner, corner + size])


def _cost(box: np.ndarray, taken: list[np.ndarray]) -> float:
    """Return the area that covers something else, or lies beyond the panel and its margins."""
    outside = _overlap(box, box) - _overlap(box, np.array([[-0.05, -0.05], [1.05, 1.05]]))
    return outside + sum(_overlap(box, other) for other in taken)


def _overlap(first: np.ndarray, second: np.ndarray) -> float:
    return float((np.minimum(first[1], second[1]) - np.maximum(first[0], second[0])).clip(0).prod())
