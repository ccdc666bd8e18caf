"""Next-token logits for a batch of growing sequences. The three decoders trade speed for generality."""

import inspect
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from fgrpo.model.logprobs import plain_forward
from fgrpo.model.policy import Policy
from fgrpo.model.shared_decoding import SharedDecoder

Prompts = Sequence[Sequence[int]]


class Decoder(Protocol):
    refills: bool  # whether `add` may be called while other rows are being decoded
    logits: Tensor  # [rows, vocabulary]

    def add(self, prompts: Prompts) -> None:
        """Append a row for each prompt, with its `logits`."""

    def select(self, rows: np.ndarray) -> None:
        """Keep only these rows, which may be none. A row that is listed twice is duplicated."""

    def advance(self, tokens: np.ndarray) -> None:
        """Append a token to each row, and set `logits`."""


def new_decoder(policy: Policy, rows: int, limit: int) -> Decoder:
    if policy.shares_prefix:
        return SharedDecoder(policy, rows, limit)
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
