"""The loss on given completions, which the supervised warm-up and DPH-RL share."""

from collections.abc import Sequence

from fgrpo.model.kernels import training_kernels
from fgrpo.model.logprobs import micro_batches, token_logprobs
from fgrpo.model.packing import PromptGroup
from fgrpo.model.policy import Policy
from fgrpo.runtime.distributed import Distributed


def backward_nll(
    policy: Policy,
    batch: Sequence[PromptGroup],
    distributed: Distributed,
    micro_batch_tokens: int | None,
    activation_checkpointing: bool,
    weight: float = 1.0,
    temperature: float = 1.0,
) -> float:
    """Back-propagate `weight` times the batch's mean NLL per token, and return this rank's part of it."""
    tokens = sum(len(completion) for _, completions in batch for completion in completions)
    shard = batch[distributed.rank :: distributed.world_size]
    total = 0.0
    with training_kernels(policy):
        for part in micro_batches(policy, shard, micro_batch_tokens):
            oversized = part.tokens > policy.token_budget(micro_batch_tokens)
            with policy.activation_checkpointing(activation_checkpointing or oversized):
                loss = -weight * token_logprobs(policy, part.batch, temperature).logprobs.sum() / tokens
            loss.backward()
            total += loss.item()
    return total
