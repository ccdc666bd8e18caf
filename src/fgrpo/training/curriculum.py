"""The order in which a run draws its problems, and each problem's record of successes."""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import takewhile
from typing import Any, Protocol

import numpy as np

from fgrpo.data.manifest import content_digest
from fgrpo.data.problem import Problem, ProblemSet
from fgrpo.rollout.collector import Group


class Curriculum(Protocol):
    @property
    def problems_drawn(self) -> int:
        """A problem's number in this count seeds its rollouts."""

    def draw(self, count: int) -> list[Problem]:
        """Return the next problems."""

    def observe(self, groups: Sequence[Group]) -> None:
        """Receive a step's graded groups, on which later draws may depend."""

    def state_dict(self) -> dict[str, Any]:
        """Return a snapshot for a checkpoint, as JSON values. It includes `problems_drawn`."""

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from a snapshot."""


class ShuffledEpochs:
    """Every problem once per epoch, in an order that depends only on the seed and the epoch."""

    def __init__(self, problems: Sequence[Problem], seed: tuple[int, ...], problems_drawn: int = 0) -> None:
        self._problems, self._seed, self.problems_drawn = problems, seed, problems_drawn

    def draw(self, count: int) -> list[Problem]:
        size, start = len(self._problems), self.problems_drawn
        self.problems_drawn += count
        places = (divmod(index, size) for index in range(start, start + count))
        return [self._problems[int(_permutation(size, (*self._seed, epoch))[at])] for epoch, at in places]

    def state_dict(self) -> dict[str, Any]:
        return {"problems_drawn": self.problems_drawn}


@lru_cache(maxsize=64)
def _permutation(size: int, seed: tuple[int, ...]) -> np.ndarray:
    return np.random.default_rng(seed).permutation(size)


class Mixture:
    """Interleaves sources by their weights, each in shuffled epochs of its own.

    With `skip_solved`, a problem that keeps being solved sits out up to so many epochs, and then comes back.
    """

    def __init__(
        self,
        sources: Mapping[str, ProblemSet],
        seed: tuple[int, ...],
        weights: Sequence[float] = (),
        skip_solved: int = 0,
    ) -> None:
        self._sources, self._skip_solved = sources, skip_solved
        self._sizes = [len(source.problems) for source in sources.values()]
        self._weights = list(weights or self._sizes)
        self._orders = [
            ShuffledEpochs(source.problems, (*seed, 2**31 + number) if number else seed)
            for number, source in enumerate(sources.values())
        ]
        self._drawn = [0] * len(sources)
        self._records: dict[str, list[list[int]]] = {}  # the successes and verdicts of each group so far

    @property
    def problems_drawn(self) -> int:
        return sum(self._drawn)

    def draw(self, count: int) -> list[Problem]:
        return [self._next() for _ in range(count)]

    def _next(self) -> Problem:
        # The source whose turn is most overdue, so that every batch is close to the weights.
        source = min(range(len(self._drawn)), key=lambda n: (self._drawn[n] + 0.5) / self._weights[n])
        self._drawn[source] += 1
        order = self._orders[source]
        while True:
            epoch, (problem,) = order.problems_drawn // self._sizes[source], order.draw(1)
            if not (self._skip_solved and self._sits_out(content_digest(problem), epoch)):
                return problem

    def _sits_out(self, key: str, epoch: int) -> bool:
        latest = reversed(self._records.get(key, [])[-self._skip_solved :])
        solved = len(list(takewhile(lambda group: group[0] == group[1] > 0, latest)))
        return (epoch + int(key, 16)) % (solved + 1) > 0  # the key spreads the problems over the epochs

    def observe(self, groups: Sequence[Group]) -> None:
        first = next(iter(self._sources.values()))
        for group in groups:
            if not self._sources.get(group.problem.source, first).generated:  # those never come again
                key = content_digest(group.problem)
                self._records[key] = [*self._records.get(key, []), [group.successes, group.scored]]

    def successes(self) -> Iterator[dict[str, Any]]:
        """Yield a row for each problem that has been drawn from a source that is not generated."""
        for name, source in self._sources.items():
            for problem in [] if source.generated else source.problems:
                if record := self._records.get(content_digest(problem)):
                    right, scored = map(list, zip(*record, strict=True))
                    yield {"source": name, "problem_id": problem.id, "successes": right, "rollouts": scored}

    def state_dict(self) -> dict[str, Any]:
        places = [
            [drawn, order.problems_drawn] for drawn, order in zip(self._drawn, self._orders, strict=True)
        ]
        return {"problems_drawn": self.problems_drawn, "sources": places, "successes": dict(self._records)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._drawn, self._records = [drawn for drawn, _ in state["sources"]], dict(state["successes"])
        for order, (_, place) in zip(self._orders, state["sources"], strict=True):
            order.problems_drawn = place
