"""The one rule that decides from a reward whether a rollout is correct. It has no dependencies."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from math import isnan

from fgrpo.errors import InputError


class AmbiguousRewards(InputError):
    """The rewards do not show which rollouts are correct."""


@dataclass
class CorrectnessRule:
    """A reward is correct from `threshold` up. Without one, all rewards must be 0/1 or all -1/+1."""

    threshold: float | None
    advice: str  # how the user can resolve ambiguous rewards, which depends on where they came from
    _seen: set[float] = field(default_factory=set)

    def __call__(self, rewards: Iterable[float]) -> list[bool]:
        """Return whether each reward is correct. NaN stands for no verdict, and is not correct."""
        rewards = list(rewards)
        if self.threshold is not None:
            return [reward >= self.threshold for reward in rewards]
        # Earlier rewards count too: a batch of 0 and 1 proves nothing after a batch of -1 and 1.
        self._seen = set(sorted(self._seen | {reward for reward in rewards if not isnan(reward)})[-5:])
        if not (self._seen <= {0, 1} or self._seen <= {-1, 1}):
            raise AmbiguousRewards(
                f"Rewards such as {sorted(self._seen)} do not show which rollouts are correct, as 0/1 and "
                f"-1/+1 do. {self.advice}"
            )
        return [reward == 1 for reward in rewards]
