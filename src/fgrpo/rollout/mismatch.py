"""Compare a server's log-probabilities with the trainer's, to learn whether it has the same weights."""

from collections.abc import Sequence
from itertools import chain

import torch

from fgrpo.errors import FgrpoError
from fgrpo.model.attention import PromptGroup
from fgrpo.model.logprobs import micro_batches, token_logprobs
from fgrpo.model.policy import Policy
from fgrpo.rollout.rollout import Rollout


def default_max_gap(trainer_dtype: torch.dtype, server_dtype: str) -> float:
    """Rounding alone gives a gap of about 1e-6 in float32, and of 0.01 to 0.02 in bfloat16."""
    return 0.005 if trainer_dtype == torch.float32 and server_dtype == "float32" else 0.1


@torch.no_grad()
def logprob_gap(
    policy: Policy, prompt: Sequence[int], rollouts: Sequence[Rollout], temperature: float = 1.0
) -> float:
    """Return the mean absolute difference per token between the sampler's values and the policy's."""
    parts = micro_batches(policy, [PromptGroup(prompt, [rollout.tokens for rollout in rollouts])], None)
    own = torch.cat([token_logprobs(policy, part.batch, temperature).logprobs for part in parts]).cpu()
    sampled = torch.tensor([*chain.from_iterable(rollout.logprobs for rollout in rollouts)])
    mask = torch.tensor([*chain.from_iterable(rollout.loss_mask for rollout in rollouts)])
    return (own - sampled)[mask].abs().mean().item()


def check_gap(gap: float, limit: float) -> None:
    if gap > limit:
        raise FgrpoError(
            f"sampler_logprob_gap is {gap:.3g}, above max_logprob_gap of {limit:g}: the vLLM server is not "
            "sampling from the weights that were sent to it. It may have kept an old adapter or "
            "an old prefix cache, or have another model. Check its log, "
            "restart it and resume. If the gap is expected, as with quantization, raise max_logprob_gap."
        )
