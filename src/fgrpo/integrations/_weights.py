"""The focal weight of each rollout in a host's batch."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from fgrpo.errors import InputError
from fgrpo.objective.advantage import focal_weight


class Weights(NamedTuple):
    rollouts: Tensor  # a weight for each
    success_rate: float
    mean: float  # over groups


@dataclass
class Weigher:
    gamma: float
    threshold: float | None
    threshold_name: str  # as the host's users would set it
    _seen: set[float] = field(default_factory=set)

    def __post_init__(self) -> None:
        if not (_is_number(self.gamma) and self.gamma >= 0):
            raise InputError(f"focal_gamma must be a finite number from 0 up, not {self.gamma!r}.")
        if self.threshold is not None and not _is_number(self.threshold):
            raise InputError(f"focal_threshold must be a finite number, not {self.threshold!r}.")

    def __call__(self, rewards: Tensor, groups: Tensor) -> Weights | None:
        """`groups` numbers each rollout's group, and a NaN reward is no verdict.

        Returns None where gamma is 0 and the rewards do not say what is correct.
        """
        # CUDA's bincount is refused in deterministic runs.
        device, rewards, groups = rewards.device, rewards.cpu(), groups.cpu()
        scored = ~rewards.isnan()
        if self.threshold is None:
            self._seen = set(sorted({*self._seen, *rewards[scored].tolist()})[-5:])
            if not (self._seen <= {0, 1} or self._seen <= {-1, 1}):
                if self.gamma == 0:
                    return None
                raise InputError(
                    f"Rewards such as {sorted(self._seen)} do not say which rollouts are correct, as 0/1 and "
                    f"-1/+1 do. Set {self.threshold_name} to the least reward of a correct rollout."
                )
        correct = rewards >= (1 if self.threshold is None else self.threshold)
        counts = groups.bincount(scored.float())
        weights = focal_weight(groups.bincount(correct.float()) / counts.clamp(min=1), self.gamma)
        mean = weights[counts > 0].mean()
        return Weights(weights[groups].to(device), float(correct.sum() / scored.sum()), float(mean))


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)
