"""From a batch's verdicts to the advantage of each rollout."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fgrpo.objective.advantage import focal_weight, overlong_penalties, success_rates
from fgrpo.objective.rules import RULES, Outcomes, Rule, custom_rule
from fgrpo.objective.settings import ObjectiveSettings
from fgrpo.sampling.groups import Group
from fgrpo.usercode import load_function


@dataclass(frozen=True)
class Credited:
    group: Group
    advantages: list[float]  # with the weight applied
    weight: float
    silenced: bool  # its rewards differ, and the weight of 0 discards that

    @property
    def active(self) -> bool:
        return any(self.advantages)


def choose_rule(settings: ObjectiveSettings, function: Callable[..., Any] | None = None) -> Rule:
    name = settings.parts.advantage
    return RULES.get(name) or custom_rule(function or load_function(name, "advantage"))


def credit(
    groups: Sequence[Group],
    settings: ObjectiveSettings,
    step: int,
    max_new_tokens: int,
    rule: Rule | None = None,
) -> list[Credited]:
    rewards = torch.tensor(
        [[math.nan if v.reward is None else v.reward for v in group.verdicts] for group in groups],
        dtype=torch.float64,
    )
    lengths = torch.tensor([[len(c.tokens) for c in group.completions] for group in groups])
    logprobs = rewards.new_tensor([[c.logprob for c in group.completions] for group in groups])
    if settings.overlong_buffer:
        rewards -= settings.overlong_penalty * overlong_penalties(
            lengths, max_new_tokens, settings.overlong_buffer
        )
    correct = torch.tensor([[bool(verdict.correct) for verdict in group.verdicts] for group in groups])
    weights = focal_weight(success_rates(rewards, correct), settings.gamma_at(step))
    outcomes = Outcomes(rewards, correct, logprobs, lengths, step)
    plain = (rule or choose_rule(settings))(outcomes, settings).where(~rewards.isnan(), 0)
    return [
        Credited(group, [weight * a for a in advantages], weight, silenced=weight == 0 and any(advantages))
        for group, advantages, weight in zip(groups, plain.tolist(), weights.tolist(), strict=True)
    ]
