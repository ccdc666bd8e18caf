"""Turn a batch's verdicts into the advantage of each rollout."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress

import torch
from torch import Tensor

from fgrpo.objective.advantage import focal_weight, overlong_penalties, success_rates
from fgrpo.objective.rules import Outcomes, Rule
from fgrpo.objective.settings import ObjectiveSettings
from fgrpo.rollout.collector import Group


@dataclass(frozen=True)
class ScoredGroup:
    group: Group
    advantages: list[float]  # with the focal weight applied
    weight: float
    silenced: bool  # its rewards differ, but a focal weight of 0 has removed the signal

    @property
    def active(self) -> bool:
        return any(self.advantages)


@dataclass(frozen=True)
class AdvantageEstimator:
    settings: ObjectiveSettings
    rule: Rule
    max_new_tokens: int

    def add_advantages(self, groups: Sequence[Group], step: int) -> list[ScoredGroup]:
        """Apply the shaping rewards and the length penalty, the advantage rule, and the focal weight."""
        settings = self.settings
        rewards = torch.tensor(
            [
                [math.nan if v.reward is None else v.reward + v.shaping for v in group.verdicts]
                for group in groups
            ],
            dtype=torch.float64,
        )
        correct = torch.tensor([[bool(verdict.correct) for verdict in group.verdicts] for group in groups])
        lengths = torch.tensor([[sum(r.loss_mask) for r in group.rollouts] for group in groups])
        logprobs = rewards.new_tensor(
            [[sum(compress(r.logprobs, r.loss_mask)) for r in group.rollouts] for group in groups]
        )
        if settings.overlong_buffer:
            penalties = overlong_penalties(lengths, self.max_new_tokens, settings.overlong_buffer)
            rewards -= settings.overlong_penalty * penalties
        failed = torch.tensor([[v.failure is not None for v in group.verdicts] for group in groups])
        rewards = _with_failures_last(rewards, correct, failed)
        plain = self.rule(Outcomes(rewards, correct, logprobs, lengths, step), settings).where(
            ~rewards.isnan(), 0
        )
        # Some rules reorder rollouts by more than their rewards.
        plain = plain.minimum(_lowest(plain, ~failed & ~rewards.isnan())).where(failed, plain)
        weights = focal_weight(success_rates(rewards, correct), settings.gamma_at(step))
        weights = weights.clamp(min=settings.min_focal_weight)
        return [
            ScoredGroup(group, [weight * a for a in advantages], weight, weight == 0 and any(advantages))
            for group, advantages, weight in zip(groups, plain.tolist(), weights.tolist(), strict=True)
        ]


def _with_failures_last(rewards: Tensor, correct: Tensor, failed: Tensor) -> Tensor:
    """Give a failure its group's lowest reward, or the batch's if all others in its group are correct."""
    graded = ~failed & ~rewards.isnan()
    lowest = _lowest(rewards, graded)
    has_wrong = (graded & ~correct).any(1, keepdim=True) | ~graded.any(1, keepdim=True)
    lowest = lowest.where(has_wrong, lowest.min())
    return rewards.fmin(lowest.where(lowest.isfinite(), math.nan)).where(failed, rewards)


def _lowest(values: Tensor, among: Tensor) -> Tensor:
    return values.where(among, math.inf).amin(1, keepdim=True)
