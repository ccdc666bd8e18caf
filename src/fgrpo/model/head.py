"""Compute the log-probabilities of chosen tokens from hidden states, a chunk of logits at a time."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

from fgrpo.model.policy import Policy

MAX_LOGITS_PER_CHUNK = 2**26  # 256 MB in float32, whatever the vocabulary and the completions' length


def selective_log_softmax(
    policy: Policy,
    states: Tensor,
    predictors: np.ndarray,
    targets: np.ndarray,
    temperature: float,
    entropy: bool,
    top_k: int = 0,
) -> Tensor:
    """Return `[values, targets]`: the target's log-probability, the `top_k` highest, and any entropy.

    `predictors` has the row of `states` that predicts each target. Without a separate head,
    `states` are the logits.
    """

    def run(states: Tensor, rows: Tensor, targets: Tensor) -> Tensor:
        logits = policy.head(states).float() if policy.separate_head else states.to(torch.float32, copy=True)
        if not top_k:
            return _SelectiveLogSoftmax.apply(logits, rows, targets, temperature, entropy)
        wanted = torch.cat([targets[None], logits.topk(min(top_k, logits.shape[1])).indices[rows].T])
        values = _SelectiveLogSoftmax.apply(
            logits, rows.repeat(len(wanted)), wanted.flatten(), temperature, entropy
        ).unflatten(1, wanted.shape)
        return torch.cat([values[0], values[1:, 0]])

    used, rows = np.unique(predictors, return_inverse=True)
    states = states.index_select(0, policy.tensor(used))
    size = max(1, MAX_LOGITS_PER_CHUNK // policy.config.vocab_size)
    if len(used) <= size:
        return run(states, policy.tensor(rows), policy.tensor(targets))
    order = rows.argsort(kind="stable")
    members = np.split(order, rows[order].searchsorted(range(size, len(used), size)))
    parts = [
        checkpoint(run, chunk, policy.tensor(rows[m] % size), policy.tensor(targets[m]), use_reentrant=False)
        for chunk, m in zip(states.split(size), members, strict=True)
    ]
    return torch.cat(parts, 1).index_select(1, policy.tensor(order.argsort()))


def tempered_log_softmax(
    policy: Policy, states: Tensor, predictors: np.ndarray, targets: np.ndarray, temperatures: Sequence[float]
) -> Tensor:
    """Like `selective_log_softmax` without a gradient, but return `[temperatures, targets]`."""
    used, rows = np.unique(predictors, return_inverse=True)
    result = states.new_empty((len(temperatures), len(targets)), dtype=torch.float32)
    size = max(1, MAX_LOGITS_PER_CHUNK // 2 // policy.config.vocab_size)
    for start in range(0, len(used), size):
        chunk = states.index_select(0, policy.tensor(used[start : start + size]))
        logits = (policy.head(chunk) if policy.separate_head else chunk).float()
        logits -= logits.amax(1, keepdim=True)
        members = np.flatnonzero(rows // size == start // size)
        places, own, tokens = map(policy.tensor, (members, rows[members] - start, targets[members]))
        scaled = torch.empty_like(logits)
        for number, temperature in enumerate(temperatures):
            chosen = torch.div(logits, temperature, out=scaled)[own, tokens]
            # The largest term is 1, so these add nothing, and underflow makes exp several times slower.
            result[number, places] = chosen - scaled.clamp_(min=-80).exp_().sum(1).log()[own]
    return result


class _SelectiveLogSoftmax(torch.autograd.Function):
    """Overwrites the logits with probabilities and then with their gradient. Autograd would copy them."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, rows: Tensor, targets: Tensor, temperature: float, entropy: bool
    ) -> Tensor:
        shifted = logits.sub_(logits.amax(1, keepdim=True)).div_(temperature)
        chosen = shifted[rows, targets]
        totals = shifted.exp_().sum(1)
        probs = shifted.div_(totals[:, None])
        entropies = torch.special.entr(probs).sum(1) if entropy else None
        ctx.save_for_backward(probs, rows, targets, entropies)
        ctx.temperature = temperature
        logprobs = chosen - totals.log()[rows]
        return logprobs[None] if entropies is None else torch.stack([logprobs, entropies[rows]])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        probs, rows, targets, entropies = ctx.saved_tensors
        upstream = upstream / ctx.temperature
        by_row = upstream.new_zeros(len(upstream), len(probs)).index_add_(1, rows, upstream)[:, :, None]
        if entropies is None:
            gradient = probs.mul_(-by_row[0])
        else:
            own = torch.special.entr(probs).mul_(by_row[1])
            gradient = probs.mul_(-by_row[0] - by_row[1] * entropies[:, None]).add_(own)
        # Unlike index_put_, this adds in a fixed order on a CPU.
        gradient.view(-1).index_add_(0, rows * gradient.shape[1] + targets, upstream[0])
        return gradient, None, None, None, None
