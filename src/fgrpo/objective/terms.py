"""What a method adds to the policy loss, behind one interface. SimKO is here, the others in `training`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fgrpo.objective.settings import ObjectiveSettings


@dataclass(frozen=True)
class LossInputs:
    """Every tensor is `[tokens]`."""

    logprobs: Tensor
    old_logprobs: Tensor
    advantages: Tensor
    loss_weights: Tensor  # normalized over the whole mini-batch, so micro-batch losses simply add up
    reference_logprobs: Tensor | None = None
    entropy: Tensor | None = None
    importance_weights: Tensor | None = None  # correct for a sampler that differs from the old policy
    rollout_index: Tensor | None = None  # needed by some terms, and for a ratio over whole completions
    top_logprobs: Tensor | None = None  # `[top_k, tokens]`, the likeliest first


class LossTerm:
    """A subclass overrides what it needs. The learner calls every method of every term."""

    top_k = 0  # how many of the likeliest tokens' log-probabilities `adjust` reads
    needs_entropy = False

    def prepare(self, collector: Any, step: int) -> None:
        """Draw or read what the term needs, before the run continues after `step`."""

    def on_batch(self, groups: Sequence[Any], step: int) -> None:
        """See the graded groups that a step is about to train on."""

    def adjust(self, tokens: LossInputs) -> LossInputs:
        """Return the log-probabilities and advantages that the surrogate trains on."""
        return tokens

    def backward(self, step: int, mini_batch: int, mini_batches: int) -> float:
        """Back-propagate a loss on data of the term's own, and return this rank's part of its value."""
        return 0.0


class SimKO(LossTerm):
    """arXiv 2510.14807: keep the likeliest token from taking all the probability at uncertain steps."""

    needs_entropy = True

    def __init__(self, settings: ObjectiveSettings) -> None:
        self._settings, self.top_k = settings, settings.simko_top_k

    def adjust(self, tokens: LossInputs) -> LossInputs:
        """Only the gradient of the log-probabilities moves, so ratios and clipping are unchanged."""
        logprobs, top, advantages, settings = (
            tokens.logprobs,
            tokens.top_logprobs,
            tokens.advantages,
            self._settings,
        )
        if tokens.entropy is None or tokens.rollout_index is None or top is None:
            raise ValueError("SimKO needs each token's entropy, rollout_index and top_logprobs.")
        mask, quantile = tokens.loss_weights > 0, settings.simko_entropy_quantile
        forks = _high_entropy_tokens(tokens.entropy, tokens.rollout_index, mask, quantile)
        shift = top.mean(0) - logprobs
        smoothed = logprobs + settings.simko_alpha * (forks & (advantages > 0)) * (shift - shift.detach())
        wrong_and_likeliest = forks & (advantages < 0) & (logprobs >= top[0])
        scaled = torch.where(wrong_and_likeliest, settings.simko_lambda * advantages, advantages)
        return replace(tokens, logprobs=smoothed, advantages=scaled)


def _high_entropy_tokens(entropy: Tensor, rollout_index: Tensor, mask: Tensor, quantile: float) -> Tensor:
    """Mark the tokens whose entropy is above a quantile of their rollout's tokens in the mask."""
    rows = entropy.detach().where(mask, torch.nan).split(rollout_index.bincount().tolist())
    padded = torch.nn.utils.rnn.pad_sequence(list(rows), batch_first=True, padding_value=torch.nan)
    return entropy > padded.nanquantile(quantile, 1)[rollout_index]
