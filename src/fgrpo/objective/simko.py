"""SimKO (arXiv 2510.14807): keep the likeliest token from taking all the probability at uncertain steps."""

import torch
from torch import Tensor

from fgrpo.objective.settings import ObjectiveSettings


def simko(
    logprobs: Tensor, top_logprobs: Tensor, advantages: Tensor, forks: Tensor, settings: ObjectiveSettings
) -> tuple[Tensor, Tensor]:
    """Return the log-probabilities and advantages to train on. `top_logprobs` is `[top_k, tokens]`.

    The log-probabilities keep their values, so ratios and clipping are unchanged. Only their gradient moves.
    """
    shift = top_logprobs.mean(0) - logprobs
    smoothed = logprobs + settings.simko_alpha * (forks & (advantages > 0)) * (shift - shift.detach())
    wrong_and_likeliest = forks & (advantages < 0) & (logprobs >= top_logprobs[0])
    return smoothed, torch.where(wrong_and_likeliest, settings.simko_lambda * advantages, advantages)


def high_entropy_tokens(entropy: Tensor, rollout_index: Tensor, mask: Tensor, quantile: float) -> Tensor:
    """Mark the tokens whose entropy is above a quantile of their rollout's tokens in the mask."""
    rows = entropy.detach().where(mask, torch.nan).split(rollout_index.bincount().tolist())
    padded = torch.nn.utils.rnn.pad_sequence(list(rows), batch_first=True, padding_value=torch.nan)
    return entropy > padded.nanquantile(quantile, 1)[rollout_index]
