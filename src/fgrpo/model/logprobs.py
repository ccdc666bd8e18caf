"""Compute the log-probabilities of given completions, a chunk of logits at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

from fgrpo.errors import explain_out_of_memory
from fgrpo.model.attention import Pack, PromptGroup
from fgrpo.model.kernels import scoring_kernels
from fgrpo.model.policy import Policy
from fgrpo.model.prefix import Prefix

MAX_LOGITS_PER_CHUNK = 2**26  # 256 MB in float32, whatever the vocabulary and the completions' length
GPU_CHUNK_FACTOR = 4  # each chunk adds a whole gradient to the output layer's, so a GPU takes larger ones


@dataclass(frozen=True)
class TokenLogprobs:
    """A value for each completion token, in the batch's order."""

    logprobs: Tensor
    entropy: Tensor | None
    top_logprobs: Tensor | None = None  # `[top_k, tokens]`, the likeliest first


@dataclass(frozen=True)
class MicroBatch:
    batch: list[PromptGroup]
    rollouts: slice  # which of the whole batch's completions these are
    tokens: int
    split: bool  # it holds part of a group that is split over several micro-batches


def logits_per_chunk(device: torch.device) -> int:
    return MAX_LOGITS_PER_CHUNK * (1 if device.type == "cpu" else GPU_CHUNK_FACTOR)


def token_logprobs(
    policy: Policy,
    batch: Sequence[PromptGroup],
    temperature: float = 1.0,
    entropy: bool = False,
    prefix: Prefix | None = None,
    top_k: int = 0,
) -> TokenLogprobs:
    """Compute each completion token's log-probability, and optionally its entropy, in one pass."""
    targets = _targets(batch)
    with policy.autocast():
        states, predictors = _states(policy, batch, prefix)
        values = selective_log_softmax(policy, states, predictors, targets, temperature, entropy, top_k)
    top_logprobs = values[1 : len(values) - entropy] if top_k else None
    return TokenLogprobs(values[0], values[-1] if entropy else None, top_logprobs)


def micro_batches(policy: Policy, batch: Sequence[PromptGroup], budget: int | None) -> Iterator[MicroBatch]:
    """Cut a batch into passes of at most `budget` tokens, keeping its order.

    A group that fits one pass is kept whole. A larger one is split over passes of its own, each of which
    counts its prompt. A rollout over the budget gets a pass to itself.
    """
    budget = policy.token_budget(budget)
    passes: list[tuple[list[PromptGroup], bool]] = []
    for group in (group for group in batch if group.completions):
        pieces = _pieces(policy, group, budget)
        if (
            len(pieces) == 1
            and passes
            and not passes[-1][1]
            and _cost(policy, passes[-1][0] + pieces) <= budget
        ):
            passes[-1][0].append(group)
        else:
            passes += [([piece], len(pieces) > 1) for piece in pieces]
    start = 0
    for part, split in passes:
        count = sum(len(completions) for _, completions in part)
        yield MicroBatch(part, slice(start, start + count), _cost(policy, part), split)
        start += count


def _pieces(policy: Policy, group: PromptGroup, budget: int) -> list[PromptGroup]:
    if _cost(policy, [group]) <= budget:
        return [group]
    prompt, completions = group
    filled = [[completions[0]]]
    for completion in completions[1:]:
        if _cost(policy, [PromptGroup(prompt, [*filled[-1], completion])]) > budget:
            filled.append([])
        filled[-1].append(completion)
    # Small matrix products are slow, so equal pieces are faster than full ones plus a small remainder.
    cuts = np.array_split(np.arange(len(completions)), len(filled))
    even = [PromptGroup(prompt, [completions[index] for index in cut]) for cut in cuts]
    fits = all(_cost(policy, [piece]) <= budget for piece in even)
    return even if fits else [PromptGroup(prompt, piece) for piece in filled]


def _cost(policy: Policy, batch: Sequence[PromptGroup]) -> int:
    if policy.shares_prefix:
        return sum(len(prompt) + sum(map(len, completions)) for prompt, completions in batch)
    longest = max(len(prompt) + max(map(len, completions)) for prompt, completions in batch)
    return longest * sum(len(completions) for _, completions in batch)


def _states(policy: Policy, batch: Sequence[PromptGroup], prefix: Prefix | None) -> tuple[Tensor, np.ndarray]:
    """Return hidden states (logits, without a separate head), and the row that predicts each token."""
    if policy.shares_prefix:
        pack = Pack(batch, policy.device)
        states = prefix.states(pack) if prefix else policy.hidden_states(pack.tokens, pack.positions, pack)
        return states, pack.predictors

    rows = [(len(prompt), [*prompt, *c[:-1]]) for prompt, completions in batch for c in completions]
    states = plain_forward(policy, [row for _, row in rows], logits=not policy.separate_head)
    width = states.shape[1]
    places = np.concatenate([i * width + np.arange(n - 1, len(row)) for i, (n, row) in enumerate(rows)])
    return states.flatten(0, 1), places


def plain_forward(policy: Policy, rows: Sequence[Sequence[int]], logits: bool) -> Tensor:
    """Run the unmodified model on padded rows: `[rows, length, vocabulary or width]`."""
    # Padding on the right needs no mask, since no real token looks ahead, and leaves positions alone.
    tokens = pad_sequence([torch.tensor(row) for row in rows], batch_first=True).to(policy.device)
    inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "use_cache": False}
    return policy.model(**inputs).logits if logits else policy.model.base_model(**inputs).last_hidden_state


def sequence_logprobs(
    policy: Policy, batch: Sequence[PromptGroup], budget: int | None, temperature: float = 1.0
) -> np.ndarray:
    """Return the log-probability of each whole completion."""
    return tempered_sequence_logprobs(policy, batch, budget, [temperature])[0]


@torch.no_grad()
@explain_out_of_memory("scoring", "Lower micro_batch_tokens.")
def tempered_sequence_logprobs(
    policy: Policy, batch: Sequence[PromptGroup], budget: int | None, temperatures: Sequence[float]
) -> np.ndarray:
    """Return `[temperatures, completions]`. One forward pass serves all the temperatures."""
    with scoring_kernels(policy), policy.autocast():
        parts = [
            tempered_log_softmax(
                policy, *_states(policy, part.batch, None), _targets(part.batch), temperatures
            )
            for part in micro_batches(policy, batch, budget)
        ]
    if not parts:
        return np.empty((len(temperatures), 0))
    lengths = np.array([len(completion) for _, completions in batch for completion in completions])
    return np.add.reduceat(torch.cat(parts, 1).double().cpu().numpy(), lengths.cumsum() - lengths, 1)


def _targets(batch: Sequence[PromptGroup]) -> np.ndarray:
    return np.fromiter(chain.from_iterable(c for _, completions in batch for c in completions), np.int64)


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
        wanted = targets[None]
        if top_k:
            wanted = torch.cat([wanted, logits.detach().topk(min(top_k, logits.shape[1])).indices[rows].T])
        values = _SelectiveLogSoftmax.apply(
            logits, rows.repeat(len(wanted)), wanted.flatten(), temperature, entropy
        ).unflatten(1, wanted.shape)
        return torch.cat([values[0], values[1:, 0]])

    used, rows = np.unique(predictors, return_inverse=True)
    states = states.index_select(0, policy.tensor(used))
    size = max(1, logits_per_chunk(policy.device) // policy.config.vocab_size)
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
    """Overwrites the log-probabilities with their gradient, where autograd would make several copies."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, rows: Tensor, targets: Tensor, temperature: float, entropy: bool
    ) -> Tensor:
        scaled = logits if temperature == 1 else logits.div_(temperature)
        every = torch.log_softmax(scaled, 1, out=scaled if scaled.is_cpu else None)
        entropies = torch.special.entr(every.exp()).sum(1) if entropy else None
        ctx.save_for_backward(every, rows, targets, entropies)
        ctx.temperature = temperature
        logprobs = every[rows, targets]
        return logprobs[None] if entropies is None else torch.stack([logprobs, entropies[rows]])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        every, rows, targets, entropies = ctx.saved_tensors
        probs, upstream = every.exp_(), upstream / ctx.temperature
        by_row = upstream.new_zeros(len(upstream), len(probs)).index_add_(1, rows, upstream)[:, :, None]
        if entropies is None:
            gradient = probs.mul_(-by_row[0])
        else:
            own = torch.special.entr(probs).mul_(by_row[1])
            gradient = probs.mul_(-by_row[0] - by_row[1] * entropies[:, None]).add_(own)
        # Unlike index_put_, this adds in a fixed order on a CPU.
        gradient.view(-1).index_add_(0, rows * gradient.shape[1] + targets, upstream[0])
        return gradient, None, None, None, None
