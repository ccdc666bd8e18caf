"""The rules that turn a batch's outcomes into advantages, before the focal weight."""

import inspect
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, fields

import torch
from torch import Tensor

from fgrpo.errors import InputError, describe_error
from fgrpo.objective.advantage import group_advantages, success_rates
from fgrpo.objective.settings import STD_EPS, ObjectiveSettings
from fgrpo.runtime.user_code import load_function


@dataclass(frozen=True)
class Outcomes:
    """Every tensor is `[prompts, group]`."""

    rewards: Tensor  # NaN where there is no verdict
    correct: Tensor
    logprobs: Tensor  # of each whole completion, under the policy that sampled it
    lengths: Tensor
    step: int


Rule = Callable[[Outcomes, ObjectiveSettings], Tensor]


def _maxrl(batch: Outcomes, settings: ObjectiveSettings) -> Tensor:
    rate = success_rates(batch.rewards, batch.correct)[:, None]
    return (batch.correct.to(rate.dtype) - rate) / (rate + STD_EPS)


def _pass_at_k(batch: Outcomes, settings: ObjectiveSettings) -> Tensor:
    """Average the standardized reward of the k-subsets that hold a rollout. A subset gets its best reward."""

    def right_and_wrong(n: int, c: int) -> tuple[float, float]:
        k = settings.pass_k
        if c == 0 or n - c < k:  # every subset has the same reward
            return 0.0, 0.0
        miss = math.comb(n - c, k) / math.comb(n, k)
        spread = math.sqrt(miss * (1 - miss)) + STD_EPS
        return miss / spread, (miss - math.comb(n - c - 1, k - 1) / math.comb(n - 1, k - 1)) / spread

    scored = ~batch.rewards.isnan()
    counts = zip(scored.sum(1).tolist(), (batch.correct & scored).sum(1).tolist(), strict=True)
    values = batch.rewards.new_tensor([right_and_wrong(n, c) for n, c in counts])
    return torch.where(batch.correct, values[:, :1], values[:, 1:])


def _smoothed(batch: Outcomes, settings: ObjectiveSettings) -> Tensor:
    logprobs = batch.logprobs / batch.lengths if settings.smoothing_per_token else batch.logprobs
    bonus = torch.where(
        batch.correct, -settings.smoothing_correct * logprobs, settings.smoothing_wrong * logprobs
    )
    return group_advantages(batch.rewards) + bonus


def _w_reinforce(batch: Outcomes, settings: ObjectiveSettings) -> Tensor:
    return torch.full_like(batch.rewards, -1).masked_fill(batch.correct, settings.positive_advantage_weight)


RULES: dict[str, Rule] = {
    "standardized": lambda batch, _: group_advantages(batch.rewards),
    "centered": lambda batch, _: group_advantages(batch.rewards, "centered"),
    "maxrl": _maxrl,
    "pass_at_k": _pass_at_k,
    "smoothed": _smoothed,
    "w_reinforce": _w_reinforce,
}


def choose_rule(settings: ObjectiveSettings) -> Rule:
    name = settings.parts.advantage
    return RULES.get(name) or custom_rule(load_function(settings.advantage or name, "advantage"))


def rule_inputs(rule: Rule) -> Collection[str]:
    """Return the fields of `Outcomes` that a rule reads."""
    if rule in (RULES["standardized"], RULES["centered"]):
        return ["rewards"]
    usual = ["rewards", "correct"]
    return [*usual, "logprobs", "lengths"] if rule is _smoothed else getattr(rule, "inputs", usual)


def custom_rule(function: Callable[..., Tensor]) -> Rule:
    """Wrap a user's function, which takes any of the fields of `Outcomes` by name."""
    offered = [field.name for field in fields(Outcomes)]
    parameters = inspect.signature(function).parameters.values()
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    names = offered if takes_all else [p.name for p in parameters if p.name in offered]
    try:
        inspect.signature(function).bind(**dict.fromkeys(names))
    except TypeError as error:
        raise InputError(f"An advantage function may take {', '.join(offered)}, by name: {error}.") from None

    def rule(batch: Outcomes, settings: ObjectiveSettings) -> Tensor:
        given = {name: getattr(batch, name) for name in names}
        copies = {
            name: value.clone() if isinstance(value, Tensor) else value for name, value in given.items()
        }
        try:
            result = torch.as_tensor(function(**copies), dtype=batch.rewards.dtype)
        except Exception as error:
            raise InputError(
                f"The advantage function failed at step {batch.step}. {describe_error(error)}"
            ) from error
        if result.shape != batch.rewards.shape:
            raise InputError(
                f"The advantage function must return the shape {tuple(batch.rewards.shape)}, which is "
                f"[prompts, group], not {tuple(result.shape)}."
            )
        if not (result.isfinite() | batch.rewards.isnan()).all():
            raise InputError(
                f"The advantage function returned a value that is not finite at step {batch.step}. A group's "
                "rewards may all be equal, and a reward is NaN where there is no verdict."
            )
        return result

    rule.inputs = names  # type: ignore[attr-defined]
    return rule
