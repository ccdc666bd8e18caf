"""Group advantages and the focal weight. A NaN reward marks a rollout that has no verdict."""

import math
from typing import overload

import torch
from torch import Tensor

from fgrpo.errors import InputError
from fgrpo.objective.settings import STD_EPS, Advantage
from fgrpo.verifiers.correctness import CorrectnessRule


def advantages(rewards: Tensor, gamma: float = 0.5, correct: Tensor | None = None) -> Tensor:
    """F-GRPO advantages: `(1 - success rate)^gamma * (reward - mean) / (std + 1e-6)` in each group.

    Args:
        rewards: `[prompts, group]`. NaN gets advantage 0 and is left out of the group's statistics.
        gamma: 0 gives GRPO's advantages.
        correct: `[prompts, group]` booleans. Needed unless the rewards are all 0/1 or all -1/+1.
    """
    rewards = _checked_rewards(rewards)
    plain = group_advantages(rewards)
    if correct is None:
        if gamma == 0 or not plain.any():
            _check_gamma(gamma)
            return plain  # the success rate could not change it
        correct = _infer_correct(rewards)
    correct = torch.as_tensor(correct, device=rewards.device)
    if correct.shape != rewards.shape:
        raise InputError(f"correct has shape {tuple(correct.shape)}, but rewards {tuple(rewards.shape)}.")
    if not ((correct == 0) | (correct == 1) | rewards.isnan()).all():
        raise InputError("correct must hold booleans, or 0 and 1.")
    return plain * focal_weight(success_rates(rewards, correct == 1), gamma)[:, None]


@overload
def focal_weight(success_rate: Tensor, gamma: float) -> Tensor: ...
@overload
def focal_weight(success_rate: float, gamma: float) -> float: ...
def focal_weight(success_rate: Tensor | float, gamma: float) -> Tensor | float:
    """`(1 - success_rate)^gamma`, for a number, array or tensor. With gamma 0 it is 1 everywhere."""
    _check_gamma(gamma)
    rates = torch.as_tensor(success_rate)
    if not ((rates >= 0) & (rates <= 1)).all():
        raise InputError("success_rate must lie in [0, 1]: it counts correct rollouts, not reward.")
    return (1.0 - success_rate) ** gamma


def group_advantages(rewards: Tensor, kind: Advantage = "standardized") -> Tensor:
    """Unweighted advantages, `[prompts, group]`."""
    scored = ~rewards.isnan()
    count = scored.sum(1, keepdim=True)
    # Subtracting the best reward first makes equal rewards exactly 0, whereas their mean may be rounded.
    gaps = (rewards - rewards.where(scored, -math.inf).amax(1, keepdim=True)).where(scored, 0)
    centered = (gaps - gaps.sum(1, keepdim=True) / count.clamp(min=1)).where(scored, 0)
    if kind == "centered":
        return centered
    std = (centered.square().sum(1, keepdim=True) / (count - 1).clamp(min=1)).sqrt()
    return centered / (std + STD_EPS)


def success_rates(rewards: Tensor, correct: Tensor) -> Tensor:
    """Each group's share of correct rollouts among those with a verdict, `[prompts]`."""
    scored = ~rewards.isnan()
    return (correct & scored).sum(1).to(rewards.dtype) / scored.sum(1).clamp(min=1)


def overlong_penalties(lengths: Tensor, limit: int, buffer: int) -> Tensor:
    """DAPO's soft length penalty: 0 up to `limit - buffer` tokens, rising to 1 at the limit."""
    return ((lengths - (limit - buffer)) / buffer).clamp(0, 1)


def _checked_rewards(rewards: Tensor) -> Tensor:
    rewards = torch.as_tensor(rewards)
    if rewards.ndim != 2:
        raise InputError(f"rewards must have shape [prompts, group], not {tuple(rewards.shape)}.")
    if rewards.shape[1] < 2:
        raise InputError("The group size must be at least 2: advantages compare rollouts with each other.")
    if rewards.isinf().any():
        raise InputError("rewards must be finite, or NaN where a rollout has no verdict.")
    return rewards.to(torch.promote_types(rewards.dtype, torch.float32))


def _infer_correct(rewards: Tensor) -> Tensor:
    is_correct = CorrectnessRule(None, "Pass `correct`, for example `correct=rewards >= 1`.")
    return torch.tensor(is_correct(rewards.flatten().tolist())).view_as(rewards)


def _check_gamma(gamma: float) -> None:
    if not 0 <= gamma < math.inf:
        raise InputError(f"gamma must be finite and not negative, not {gamma}.")
