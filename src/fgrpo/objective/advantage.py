"""From verdicts to advantages: the rules, and the focal weight. A NaN reward marks a missing verdict."""

import inspect
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, fields, replace
from typing import NamedTuple, overload

import torch
from torch import Tensor

from fgrpo.errors import InputError, describe_error
from fgrpo.objective.settings import CORRECTNESS_ONLY, STD_EPS, Advantage, ObjectiveSettings
from fgrpo.runtime.user_code import load_function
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


def overlong_penalties(lengths: Tensor, limit: Tensor | int, buffer: int) -> Tensor:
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


class Advantages(NamedTuple):
    plain: Tensor  # `[prompts, group]`, from the rule
    weights: Tensor  # `[prompts]`, the focal weights
    shaping: Tensor  # `[prompts, group]`, from the part of the rewards that the rule ignores

    @property
    def weighted(self) -> Tensor:
        return self.plain * self.weights[:, None] + self.shaping


def compute_advantages(
    batch: Outcomes,
    rule: Rule,
    settings: ObjectiveSettings,
    failed: Tensor | None = None,
    scored: Tensor | None = None,
) -> Advantages:
    """Go from verdicts to advantages, for our trainer and the plug-ins.

    Args:
        failed: The rollouts on which the verifier failed, which rank last in their group.
        scored: Those that count in the success rate, if not all that have a reward.
    """
    failed = torch.zeros_like(batch.correct) if failed is None else failed
    batch = replace(batch, rewards=_with_failures_last(batch.rewards, batch.correct, failed))
    rewarded = ~batch.rewards.isnan()
    plain = rule(batch, settings).where(rewarded, 0)
    # Some rules reorder rollouts by more than their rewards.
    plain = plain.minimum(_lowest(plain, ~failed & rewarded)).where(failed, plain)
    counted = batch.rewards if scored is None else torch.zeros_like(batch.rewards).where(scored, math.nan)
    weights = focal_weight(success_rates(counted, batch.correct), settings.gamma_at(batch.step))
    shaping = torch.zeros_like(plain)
    if settings.parts.advantage in CORRECTNESS_ONLY:
        shaping = _shaping(batch.rewards.masked_fill(failed, math.nan), batch.correct)
        shaping = shaping.amin(1, keepdim=True).where(failed, shaping)
    return Advantages(plain, weights.clamp(min=settings.min_focal_weight), shaping)


def _shaping(rewards: Tensor, correct: Tensor) -> Tensor:
    """Compare correct rollouts only with each other, and wrong ones likewise.

    The result sums to 0 on each side, so the rule alone sets the weight of correct against wrong.
    """
    right, wrong = (
        group_advantages(rewards.where(side, math.nan), "centered") for side in (correct, ~correct)
    )
    return right + wrong


def _with_failures_last(rewards: Tensor, correct: Tensor, failed: Tensor) -> Tensor:
    """Give a failure its group's lowest reward, or the batch's if all others in its group are correct."""
    graded = ~failed & ~rewards.isnan()
    lowest = _lowest(rewards, graded)
    has_wrong = (graded & ~correct).any(1, keepdim=True) | ~graded.any(1, keepdim=True)
    lowest = lowest.where(has_wrong, lowest.min())
    return rewards.fmin(lowest.where(lowest.isfinite(), math.nan)).where(failed, rewards)


def _lowest(values: Tensor, among: Tensor) -> Tensor:
    return values.where(among, math.inf).amin(1, keepdim=True)
