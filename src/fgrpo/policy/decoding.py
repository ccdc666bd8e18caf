"""Next-token logits for a batch of growing rows, in three ways from fast to universal."""

import inspect
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from fgrpo.policy.packing import Branches, Pack, gather_rows
from fgrpo.policy.policy import Policy
from fgrpo.policy.scoring import plain_forward

Prompts = Sequence[Sequence[int]]


class Decoder(Protocol):
    """Starts with a row for each prompt."""

    logits: Tensor  # [rows, vocabulary]

    def select(self, rows: Tensor) -> None:
        """Go on with these rows, given in rising order. One that is named twice forks."""

    def advance(self, tokens: Tensor) -> None:
        """Append a token to each row, and set `logits`."""


def start_decoding(policy: Policy, prompts: Prompts) -> Decoder:
    kind = SharedDecoder if policy.shares_prefix else CachedDecoder if policy.caches else UncachedDecoder
    return kind(policy, prompts)


class SharedDecoder:
    """Stores each prompt's keys and values once, and each row's own beside them."""

    def __init__(self, policy: Policy, prompts: Prompts) -> None:
        device = policy.device
        self._policy = policy
        self._own: dict[int, tuple[Tensor, Tensor]] = {}  # [rows, heads, capacity, dim]
        self._length = 0

        lengths = torch.tensor([len(prompt) for prompt in prompts], device=device)
        columns = torch.arange(max(map(len, prompts)), device=device)
        ends = lengths.cumsum(0) - 1
        prefill = _Prefill(
            Pack([Branches(prompt, []) for prompt in prompts], device),
            slots=((ends + 1 - lengths)[:, None] + columns).minimum(ends[:, None]),
        )
        hidden = policy.hidden_states(prefill.pack.tokens, prefill.pack.positions, prefill)
        self._prefixes = prefill.stored  # [prompts, heads, length, dim]
        self._prompt_lengths = lengths
        self._prompt_padding = (columns >= lengths[:, None])[:, None, None]
        self._seat(torch.arange(len(prompts), device=device))
        self.logits = policy.head(hidden[ends])

    def select(self, rows: Tensor) -> None:
        self._seat(self._owners[rows])
        for layer, (keys, values) in self._own.items():
            self._own[layer] = keys.index_select(0, rows), values.index_select(0, rows)

    def _seat(self, owners: Tensor) -> None:
        """Note each row's prompt, and its place among that prompt's rows."""
        self._owners: Tensor = owners
        self._seats = torch.arange(len(owners), device=owners.device) - torch.searchsorted(owners, owners)
        self._seats_per_prompt = int(self._seats.max()) + 1
        self._padding, self._positions = self._prompt_padding[owners], self._prompt_lengths[owners]

    def advance(self, tokens: Tensor) -> None:
        self.logits = self._policy.head(
            self._policy.hidden_states(tokens, self._positions + self._length, self)
        )
        self._length += 1

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        keys, values = self._append(layer, key, value)
        prefix_keys, prefix_values = self._prefixes[layer]
        query = query.unflatten(1, (key.shape[1], -1)) * scale  # [rows, key heads, queries a key head, dim]
        on_prefix = self._times_prefix(query, prefix_keys.mT).masked_fill_(self._padding, -torch.inf)
        weights = torch.cat([on_prefix, query @ keys.mT], -1).softmax(-1, dtype=torch.float32).to(value.dtype)
        on_prefix, on_own = weights.split([prefix_keys.shape[2], keys.shape[2]], -1)
        return (self._times_prefix(on_prefix, prefix_values) + on_own @ values).flatten(1, 2)

    def _times_prefix(self, rows: Tensor, prefixes: Tensor) -> Tensor:
        """Multiply each row by its prompt's matrix, by seating the rows of a prompt together."""
        seated = rows.new_zeros(*prefixes.shape[:2], self._seats_per_prompt, *rows.shape[2:])
        seated[self._owners, :, self._seats] = rows
        product = (seated.flatten(2, 3) @ prefixes).unflatten(2, seated.shape[2:4])
        return product[self._owners, :, self._seats]

    def _append(self, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = self._own.get(layer) or (key[:, :, None][:, :, :0], value[:, :, None][:, :, :0])
        if self._length == keys.shape[2]:
            growth = (0, 0, 0, max(16, self._length // 4))
            keys, values = self._own[layer] = pad(keys, growth), pad(values, growth)
        keys[:, :, self._length], values[:, :, self._length] = key, value
        return keys[:, :, : self._length + 1], values[:, :, : self._length + 1]


class _Prefill:
    """A layout that keeps the keys and values passing through it."""

    def __init__(self, pack: Pack, slots: Tensor) -> None:
        self.pack = pack
        self.stored: dict[int, tuple[Tensor, Tensor]] = {}
        self._slots = slots

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        self.stored[layer] = (
            gather_rows(key, self._slots).contiguous(),
            gather_rows(value, self._slots).contiguous(),
        )
        return self.pack.attend(layer, query, key, value, scale)


class CachedDecoder:
    """The model's own cache: a prompt is computed once, then copied to each of its rows."""

    def __init__(self, policy: Policy, prompts: Prompts) -> None:
        self._model = policy.model
        self._accepted = inspect.signature(policy.model.forward).parameters
        # The argument's name differs among architectures and versions of transformers.
        self._cache_name = next(
            n for n in ("cache", "past_key_values", "cache_params") if n in self._accepted
        )
        self._cache: Any = None
        rows = [torch.tensor(prompt, device=policy.device) for prompt in prompts]
        self._mask = pad_sequence([torch.ones_like(row) for row in rows], True, padding_side="left")
        self._forward(pad_sequence(rows, True, padding_side="left"))

    def select(self, rows: Tensor) -> None:
        self._cache.reorder_cache(rows)
        self._mask = self._mask[rows]

    def advance(self, tokens: Tensor) -> None:
        self._mask = pad(self._mask, (0, 1), value=1)
        self._forward(tokens[:, None])

    def _forward(self, tokens: Tensor) -> None:
        positions = (self._mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        optional = {"position_ids": positions, "logits_to_keep": 1, self._cache_name: self._cache}
        inputs = {name: value for name, value in optional.items() if name in self._accepted}
        output = self._model(input_ids=tokens, attention_mask=self._mask, use_cache=True, **inputs)
        self._cache, self.logits = getattr(output, self._cache_name), output.logits[:, -1]


class UncachedDecoder:
    """Runs whole rows again for each token. Slow, and right for any causal model."""

    def __init__(self, policy: Policy, prompts: Prompts) -> None:
        self._policy = policy
        self._rows = [list(prompt) for prompt in prompts]
        self._forward()

    def select(self, rows: Tensor) -> None:
        self._rows = [list(self._rows[row]) for row in rows.tolist()]

    def advance(self, tokens: Tensor) -> None:
        for row, token in zip(self._rows, tokens.tolist(), strict=True):
            row.append(token)
        self._forward()

    def _forward(self) -> None:
        separate = self._policy.separate_head
        states = plain_forward(self._policy, self._rows, logits=not separate)
        last = states[range(len(self._rows)), [len(row) - 1 for row in self._rows]]
        self.logits = self._policy.head(last) if separate else last
