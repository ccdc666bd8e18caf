"""Decode a batch token by token, with each prompt's cache shared or with the model's own."""

import inspect
from collections.abc import Container, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from fgrpo.model.attention import Pack, PromptGroup, gather_rows
from fgrpo.model.logprobs import plain_forward
from fgrpo.model.policy import Policy

Prompts = Sequence[Sequence[int]]
_FIRST_CAPACITY = 256  # tokens per row; the cache grows from here, since a long limit is seldom reached


class Decoder(Protocol):
    refills: bool  # whether `add` may be called while other rows are being decoded
    logits: Tensor  # [rows, vocabulary]

    def add(self, prompts: Prompts) -> None:
        """Append a row for each prompt, with its `logits`."""

    def select(self, rows: np.ndarray) -> None:
        """Keep only these rows, which may be none. A row that is listed twice is duplicated."""

    def advance(self, tokens: np.ndarray) -> None:
        """Append a token to each row, and set `logits`."""


def new_decoder(policy: Policy, rows: int, limit: int, returning: Container[tuple[int, ...]] = ()) -> Decoder:
    if policy.shares_prefix:
        return SharedDecoder(policy, rows, limit, returning)
    return CachedDecoder(policy) if policy.caches else UncachedDecoder(policy)


class CachedDecoder:
    """Uses the model's own KV cache. A prompt is computed once, then copied to each of its rows."""

    refills = False

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._accepted = inspect.signature(policy.model.forward).parameters
        # The argument's name differs among architectures and versions of transformers.
        self._cache_name = next(
            n for n in ("cache", "past_key_values", "cache_params") if n in self._accepted
        )

    def add(self, prompts: Prompts) -> None:
        self._cache: Any = None
        rows = [torch.tensor(prompt, device=self._policy.device) for prompt in prompts]
        self._mask = pad_sequence([torch.ones_like(row) for row in rows], True, padding_side="left")
        self._forward(pad_sequence(rows, True, padding_side="left"))

    def select(self, rows: np.ndarray) -> None:
        if len(rows) and not np.array_equal(rows, np.arange(len(self._mask))):
            index = self._policy.tensor(rows)
            self._cache.reorder_cache(index)
            self._mask = self._mask[index]

    def advance(self, tokens: np.ndarray) -> None:
        self._mask = pad(self._mask, (0, 1), value=1)
        self._forward(self._policy.tensor(tokens)[:, None])

    def _forward(self, tokens: Tensor) -> None:
        positions = (self._mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        optional = {"position_ids": positions, "logits_to_keep": 1, self._cache_name: self._cache}
        inputs = {name: value for name, value in optional.items() if name in self._accepted}
        output = self._policy.model(input_ids=tokens, attention_mask=self._mask, use_cache=True, **inputs)
        self._cache, self.logits = getattr(output, self._cache_name), output.logits[:, -1]


class UncachedDecoder:
    """Runs whole rows again for each token. It is slow, but correct for any causal model."""

    refills = False

    def __init__(self, policy: Policy) -> None:
        self._policy = policy

    def add(self, prompts: Prompts) -> None:
        self._rows = [list(prompt) for prompt in prompts]
        self._forward()

    def select(self, rows: np.ndarray) -> None:
        self._rows = [list(self._rows[row]) for row in rows.tolist()]

    def advance(self, tokens: np.ndarray) -> None:
        for row, token in zip(self._rows, tokens.tolist(), strict=True):
            row.append(token)
        self._forward()

    def _forward(self) -> None:
        separate = self._policy.separate_head
        states = plain_forward(self._policy, self._rows, logits=not separate)
        last = states[range(len(self._rows)), [len(row) - 1 for row in self._rows]]
        self.logits = self._policy.head(last) if separate else last


class _Cache(NamedTuple):
    """Each is `[prompts or rows, key heads, tokens, dim]`."""

    keys: Tensor
    values: Tensor


class SharedDecoder:
    """Stores each prompt once. The host tracks every row's position, so nothing waits for the device."""

    refills = True
    logits: Tensor

    def __init__(
        self, policy: Policy, rows: int, limit: int, returning: Container[tuple[int, ...]] = ()
    ) -> None:
        """Decode at most `rows` rows at a time, each with up to `limit` tokens after its prompt.

        A prompt keeps its keys and values between its rows for as long as the caller has it in `returning`.
        """
        self._returning = returning
        self._parked: dict[tuple[int, ...], tuple[Tensor, dict[int, _Cache]]] = {}
        self._policy, self._max_rows, self._limit = policy, rows, limit
        self._prompts: list[tuple[int, ...]] = []
        self._prefixes: dict[int, _Cache] = {}
        self._own: dict[int, _Cache] = {}
        self._owners = self._lengths = np.empty(0, np.int64)  # each row's prompt and completion length

    def add(self, prompts: Sequence[Sequence[int]]) -> None:
        wanted = [tuple(prompt) for prompt in prompts]
        in_use = {*wanted, *(self._prompts[owner] for owner in np.unique(self._owners))}
        kept = np.array([n for n, prompt in enumerate(self._prompts) if prompt in in_use], np.int64)
        self._store(kept, [prompt for prompt in dict.fromkeys(wanted) if prompt not in self._prompts])
        places = {prompt: place for place, prompt in enumerate(self._prompts)}
        owners = np.array([places[prompt] for prompt in wanted])
        logits = self._policy.head(self._last_states[self._policy.tensor(owners)])
        self.logits = torch.cat([self.logits, logits]) if len(self._owners) else logits
        self._owners = np.concatenate([self._owners, owners])
        self._lengths = np.concatenate([self._lengths, np.zeros_like(owners)])

    def _store(self, kept: np.ndarray, new: list[tuple[int, ...]]) -> None:
        """Keep some of the stored prompts, and compute the new ones."""
        policy, index = self._policy, self._policy.tensor(kept)
        self._park(kept)
        parked = {prompt: self._parked.pop(prompt) for prompt in new if prompt in self._parked}
        new = [prompt for prompt in new if prompt not in parked]
        self._prompts = [*(self._prompts[place] for place in kept), *parked, *new]
        self._owners = kept.searchsorted(self._owners)
        self._prompt_lengths = np.array([len(prompt) for prompt in self._prompts])
        width = int(self._prompt_lengths.max())
        parts = list(parked.values())
        if new:
            prefill = _Prefill(policy, new, width)
            parts.append((prefill.last_states, prefill.stored))
        states = [self._last_states[index]] if len(kept) else []
        self._last_states: Tensor = torch.cat([*states, *(state for state, _ in parts)])
        for layer in list(self._prefixes or parts[0][1]):  # one at a time, so that memory is not doubled
            old = [[part.index_select(0, index) for part in self._prefixes[layer]]] if len(kept) else []
            halves = zip(*old, *(stored.pop(layer) for _, stored in parts), strict=True)
            self._prefixes[layer] = _Cache(*(_joined(half, width) for half in halves))

    def _park(self, kept: np.ndarray) -> None:
        """Set aside the returning prompts that are not `kept`, where no step has to read them."""
        self._parked = {prompt: found for prompt, found in self._parked.items() if prompt in self._returning}
        for place in {*range(len(self._prompts))} - {*kept.tolist()}:
            if (prompt := self._prompts[place]) in self._returning:
                self._parked[prompt] = (
                    self._last_states[place, None],
                    {
                        layer: _Cache(*(part[place, None, :, : len(prompt)].clone() for part in cache))
                        for layer, cache in self._prefixes.items()
                    },
                )

    def select(self, rows: np.ndarray) -> None:
        self._owners, self._lengths = self._owners[rows], self._lengths[rows]
        in_use = np.unique(self._owners)
        if 0 < len(in_use) < 0.7 * len(self._prompts):  # every stored prompt is read at every step
            self._store(in_use, [])
        moved = np.flatnonzero((rows != np.arange(len(rows))) & (self._lengths > 0))
        if len(moved):
            targets, sources = self._policy.tensor(np.stack([moved, rows[moved]]))
            width = int(self._lengths[moved].max())
            for part in (part[:, :, :width] for cache in self._own.values() for part in cache):
                part.index_copy_(0, targets, part.index_select(0, sources))

    def advance(self, tokens: np.ndarray) -> None:
        policy, starts = self._policy, self._prompt_lengths[self._owners]
        numbers = np.stack([tokens, starts, self._lengths])
        fed, prompt_lengths, lengths = policy.tensor(numbers)
        self._width = int(self._lengths.max()) + 1
        before = (
            torch.arange(int(self._prompt_lengths.max()), device=policy.device) >= prompt_lengths[:, None]
        )
        after = torch.arange(self._width, device=policy.device) > lengths[:, None]
        unseen = torch.cat([before, after], 1)[:, None]
        self._mask = torch.zeros(unseen.shape, device=policy.device).masked_fill_(unseen, -torch.inf)
        self._indices: dict[tuple[int, ...], tuple[Tensor, ...]] = {}
        self.logits = policy.head(policy.hidden_states(fed, prompt_lengths + lengths, self))
        self._lengths = self._lengths + 1

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        if value.dtype == torch.float32:
            return self._attend(layer, query, key, value, scale)
        # Scores stay in float32, as in the fused kernels. Qwen2.5's are too large for bfloat16's precision.
        with torch.autocast(value.device.type, enabled=False):
            return self._attend(layer, query.float(), *_as_cached(key, value), scale).to(value.dtype)

    def _attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        rows, heads = key.shape[:2]
        own, prefix = self._grown_cache(layer, key, value), self._prefixes[layer]
        ends, gather, scatter = self._indexed(heads, own.keys.shape[2])
        for part, new in zip(own, (key, value), strict=True):
            part.flatten(0, 2).index_copy_(0, ends, new.flatten(0, 1))
        keys, values = (part[:rows, :, : self._width].flatten(0, 1) for part in own)

        def times_prefix(left: Tensor, right: Tensor) -> Tensor:
            """Group the rows by prompt, so that one matrix product serves all of a prompt's rows."""
            grouped = left.index_select(0, gather).view(len(right) * heads, -1, left.shape[2])
            return (
                grouped.bmm(right.flatten(0, 1))
                .view(len(gather), -1, right.shape[3])
                .index_select(0, scatter)
            )

        query = (query * scale).reshape(rows * heads, -1, key.shape[2])  # a key head's queries together
        scores = torch.cat([times_prefix(query, prefix.keys.mT), query.bmm(keys.mT)], 2)
        scores.view(rows, -1, scores.shape[2]).add_(self._mask)
        weights = scores.softmax(2).to(value.dtype)
        on_prefix, on_own = weights.split([prefix.keys.shape[2], self._width], 2)
        return times_prefix(on_prefix, prefix.values).baddbmm_(on_own, values).view(rows, -1, value.shape[2])

    def _grown_cache(self, layer: int, key: Tensor, value: Tensor) -> _Cache:
        if layer not in self._own:
            shape = self._max_rows, key.shape[1], min(self._limit, _FIRST_CAPACITY)
            self._own[layer] = _Cache(*(part.new_zeros(*shape, part.shape[2]) for part in (key, value)))
        elif self._width > self._own[layer].keys.shape[2]:
            capacity = min(self._limit, self._width * 3 // 2)
            self._own[layer] = _Cache(*(_resized(part, capacity) for part in self._own[layer]))
        return self._own[layer]

    def _indexed(self, heads: int, capacity: int) -> tuple[Tensor, ...]:
        """Return the cache index of each new token, and the indices that group and ungroup rows by prompt."""
        if (heads, capacity) not in self._indices:
            ranks = _ranks(self._owners)
            per_prompt = int(ranks.max()) + 1
            flat = np.arange(len(ranks) * heads)
            scatter = (
                (self._owners[:, None] * heads + np.arange(heads)) * per_prompt + ranks[:, None]
            ).ravel()
            gather = np.zeros(len(self._prompts) * heads * per_prompt, np.int64)  # padding repeats row 0
            gather[scatter] = flat
            ends = flat * capacity + self._lengths.repeat(heads)
            self._indices[heads, capacity] = tuple(map(self._policy.tensor, (ends, gather, scatter)))
        return self._indices[heads, capacity]


def _as_cached(key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    # On a CPU, a bfloat16 product compiles a kernel for each shape, and the shape changes with every token.
    return key.float(), value.float() if value.is_cpu else value


def _ranks(owners: np.ndarray) -> np.ndarray:
    """Return each item's index among the items with the same owner."""
    order = owners.argsort(kind="stable")
    places = np.empty_like(order)
    places[order] = np.arange(len(order)) - owners[order].searchsorted(owners[order])
    return places


def _joined(parts: Sequence[Tensor], tokens: int) -> Tensor:
    resized = [_resized(part, tokens) for part in parts]
    return torch.cat(resized) if len(resized) > 1 else resized[0].contiguous()


def _resized(part: Tensor, tokens: int) -> Tensor:
    return part if tokens == part.shape[2] else pad(part, (0, 0, 0, tokens - part.shape[2]))


class _Prefill:
    """A layout that runs the prompts through the model and stores their keys and values."""

    def __init__(self, policy: Policy, prompts: Sequence[Sequence[int]], width: int) -> None:
        self.stored: dict[int, _Cache] = {}
        self._pack = pack = Pack([PromptGroup(prompt, []) for prompt in prompts], policy.device)
        columns = np.arange(width)
        self._slots = policy.tensor(np.stack([slots.take(columns, mode="clip") for slots in pack.prompts]))
        self.last_states = policy.hidden_states(pack.tokens, pack.positions, self)[self._slots[:, -1]]

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        self.stored[layer] = _Cache(
            *(gather_rows(part, self._slots).contiguous() for part in _as_cached(key, value))
        )
        return self._pack.attend(layer, query, key, value, scale)
