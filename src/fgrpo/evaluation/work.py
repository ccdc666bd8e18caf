"""What passes between an evaluation and whatever samples for it."""

import zlib
from dataclasses import dataclass, replace

from fgrpo.sampling.completion import Completion
from fgrpo.sampling.settings import Purpose
from fgrpo.tasks.problem import Problem


@dataclass(frozen=True)
class Order:
    """Samples that a problem still needs."""

    benchmark: str
    problem: Problem
    indices: list[int]
    stored: frozenset[int] = frozenset()  # those of them that an interrupted evaluation already has

    @property
    def missing(self) -> "Order":
        return Order(self.benchmark, self.problem, [i for i in self.indices if i not in self.stored])

    def parts(self, size: int) -> list["Order"]:
        starts = range(0, len(self.indices), size)
        return [replace(self, indices=self.indices[start : start + size]) for start in starts]

    def stream(self, seed: int) -> tuple[int, ...]:
        """From the problem itself, so that its samples do not depend on what else is evaluated."""
        return seed, Purpose.EVALUATION, zlib.crc32(ascii(self.problem.key).encode())


@dataclass(frozen=True)
class Delivery:
    """A completion for each of the order's indices, or why there are none."""

    order: Order
    completions: list[Completion]
    rendered: str = ""
    error: str | None = None
