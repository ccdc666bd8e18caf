"""The order in which a run meets its problems."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, Protocol

import numpy as np

from fgrpo.data.problem import Problem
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

    def observe(self, groups: Sequence[Group]) -> None:
        """This order does not depend on results."""

    def state_dict(self) -> dict[str, Any]:
        return {"problems_drawn": self.problems_drawn}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.problems_drawn = state["problems_drawn"]


@lru_cache(maxsize=2)
def _permutation(size: int, seed: tuple[int, ...]) -> np.ndarray:
    return np.random.default_rng(seed).permutation(size)
