"""A non-negative value that may change with the step."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self


@dataclass(frozen=True)
class Schedule:
    """Linear between its (step, value) points and constant outside them."""

    points: tuple[tuple[int, float], ...]

    @classmethod
    def parse(cls, spec: Any) -> Self:
        """Read a number, a mapping from step to value, or the text `STEP:VALUE,STEP:VALUE`."""
        pairs: list[Any]
        if isinstance(spec, Mapping):
            pairs = list(spec.items())
        elif isinstance(spec, str) and ":" in spec:
            pairs = [point.split(":") for point in spec.split(",")]
        else:
            pairs = [(0, spec)]
        try:
            points = sorted((int(step), float(value)) for step, value in pairs)
        except (TypeError, ValueError):
            points = []
        if not points:
            raise ValueError("must be a number, or a schedule such as 0:1,200:0.5")
        if not all(step >= 0 and 0 <= value < math.inf for step, value in points):
            raise ValueError("must be finite and not negative")
        if len(dict(points)) < len(points):
            raise ValueError("the schedule names a step twice")
        return cls(tuple(points))

    def canonical(self) -> float | str:
        if len(self.points) == 1:
            return self.points[0][1]
        return ",".join(f"{step}:{value}" for step, value in self.points)

    def at(self, step: int) -> float:
        for (start, first), (end, last) in pairwise(self.points):
            if step < end:
                return first + (last - first) * max(0, step - start) / (end - start)
        return self.points[-1][1]
