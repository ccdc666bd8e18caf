"""The focal weight of each rollout in a TRL or verl batch. This needs only torch and pydantic."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fgrpo.errors import InputError
from fgrpo.objective.advantage import focal_weight
from fgrpo.verifiers.correctness import AmbiguousRewards, CorrectnessRule


class Weights(NamedTuple):
    rollouts: Tensor  # each rollout's weight
    success_rate: float
    mean: float  # over groups


class FocalWeighter:
    def __init__(self, gamma: float, threshold: float | None, threshold_name: str) -> None:
        """`threshold_name` is the setting's name in the host library, for error messages."""
        if not (_is_number(gamma) and gamma >= 0):
            raise InputError(f"focal_gamma must be a finite number that is not negative, not {gamma!r}.")
        if threshold is not None and not _is_number(threshold):
            raise InputError(f"focal_threshold must be a finite number, not {threshold!r}.")
        self.gamma, self.threshold = gamma, threshold
        self._is_correct = CorrectnessRule(
            None, f"Set {threshold_name} to the lowest reward of a correct rollout."
        )

    def __call__(self, rewards: Tensor, groups: Tensor, correct: Tensor | None = None) -> Weights | None:
        """Return the weights, or None if gamma is 0 and the rewards do not show which rollouts are correct.

        Args:
            rewards: Each rollout's reward, or NaN if it has no verdict.
            groups: The number of each rollout's group.
            correct: The verifier's decisions, if the host can pass them on.
        """
        # CUDA's bincount is not allowed in deterministic runs.
        device, rewards, groups = rewards.device, rewards.cpu(), groups.cpu()
        scored = ~rewards.isnan()
        if correct is None:
            if self.threshold is not None:
                # Rounded like the rewards, so that a float32 reward of 0.7 reaches a threshold of 0.7.
                dtype = torch.result_type(rewards, self.threshold)
                self._is_correct.threshold = torch.tensor(self.threshold, dtype=dtype).item()
            try:
                correct = torch.tensor(self._is_correct(rewards.tolist()))
            except AmbiguousRewards:
                if self.gamma == 0:
                    return None
                raise
        correct = correct.cpu().bool() & scored
        counts = groups.bincount(scored.float())
        weights = focal_weight(groups.bincount(correct.float()) / counts.clamp(min=1), self.gamma)
        mean = weights[counts > 0].mean()
        return Weights(weights[groups].to(device), float(correct.sum() / scored.sum()), float(mean))


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)
