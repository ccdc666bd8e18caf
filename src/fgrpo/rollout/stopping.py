"""Stopping at the r-th success: which of a problem's rollouts to draw next."""

import math
from collections.abc import Mapping, Sequence

_SPARE = 0.25  # the most that is drawn beyond what the rule needs, as a share of that


class EarlyStopping:
    """Plans one problem's rollouts in batches, each from the verdicts before it.

    Rollouts count in the order of their indices. In the order of arrival, short ones would be favoured.
    """

    def __init__(self, indices: Sequence[int], max_successes: int, known: Mapping[int, bool]) -> None:
        """`indices` may be drawn, and `known` says which of those that were drawn earlier are correct."""
        self._undrawn, self._max_successes, self._known = set(indices), max_successes, dict(known)
        self._in_progress = 0

    def next_batch(self) -> list[int]:
        """Return the indices to draw now. There are none during a batch, or once the problem has stopped."""
        if self._in_progress:
            return []
        order = sorted({*self._undrawn, *self._known})
        # So many are needed even if every rollout that is still to come is correct.
        hopes = [place for place, index in enumerate(order, 1) if self._known.get(index, True)]
        needed = hopes[self._max_successes - 1] if len(hopes) >= self._max_successes else len(order)
        if self._undrawn.isdisjoint(order[:needed]):
            self._undrawn.clear()
            return []
        end = min(math.floor((1 + _SPARE) * needed), max(needed, self._likely_total()))
        batch = [index for index in order[:end] if index in self._undrawn]
        self._undrawn -= {*batch}
        self._in_progress = len(batch)
        return batch

    def observe(self, indices: Sequence[int], correct: Sequence[bool]) -> None:
        """A rollout that could not be sampled has no verdict. It is passed over, and is not wrong."""
        self._in_progress -= len(indices)
        self._known.update(zip(indices, correct, strict=False))

    @property
    def may_follow(self) -> int:
        return len(self._undrawn)

    @property
    def likely_left(self) -> int:
        """An estimate of the rollouts that are still to come, for the time left."""
        more = self._likely_total() - len(self._known) - self._in_progress
        unsolved = not any(self._known.values())
        return self._in_progress + (self.may_follow if unsolved else min(self.may_follow, max(0, more)))

    def _likely_total(self) -> int:
        rate = (sum(self._known.values()) + 0.5) / (len(self._known) + 0.5)
        return math.ceil(self._max_successes / rate)
