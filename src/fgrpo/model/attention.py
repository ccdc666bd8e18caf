"""Attention over shared prefixes: the function that transformers calls, and the layout of a gradient pass.

The model sees a flat sequence of tokens with their positions, and a `Layout` decides which token attends to
which. A `Pack` holds each prompt once and no state, so activation checkpointing can replay any layer.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

IMPLEMENTATION = "fgrpo_shared_prefix"
_UNSUPPORTED = ("softcap", "s_aux", "position_bias", "head_mask")
_SHORT_ROW = 512  # up to this length, the causal kernel on a CPU skips no work
_BRANCHED_QUERIES = 512  # the most queries in a row that holds several sequences, which bounds its mask
_MASK_ALIGNMENT = 8  # CUDA copies a mask of any other width, in every layer


class Layout(Protocol):
    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Take and return `[tokens, heads, dim]`. Keys and values may have fewer heads."""


def without_cudnn_attention(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Keep PyTorch from choosing cuDNN's attention kernel, whose gradient can be NaN under an explicit mask.

    See pytorch/pytorch#196678 and huggingface/trl#7181. Flash and memory-efficient attention stay available.
    """

    def run(*args: Any, **kwargs: Any) -> Any:
        enabled = torch.backends.cuda.cudnn_sdp_enabled()
        torch.backends.cuda.enable_cudnn_sdp(False)
        try:
            return forward(*args, **kwargs)
        finally:
            torch.backends.cuda.enable_cudnn_sdp(enabled)

    return run


def register() -> None:
    AttentionInterface.register(IMPLEMENTATION, _attend)


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    fgrpo_layout: Layout,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if attention_mask is not None or any(options.get(name) is not None for name in _UNSUPPORTED):
        raise NotImplementedError("its attention is not a plain causal softmax")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    # Under autocast, rotary embeddings leave queries and keys in float32.
    query, key, value = (states[0].transpose(0, 1).to(value.dtype) for states in (query, key, value))
    return fgrpo_layout.attend(id(module), query, key, value, scale)[None], None


class PromptGroup(NamedTuple):
    """The tokens of one prompt and of its completions."""

    prompt: Sequence[int]
    completions: Sequence[Sequence[int]]


class _Row(NamedTuple):
    slots: np.ndarray  # where its tokens are in the pack
    inherited: int  # how many of its first tokens another row computes
    branched: bool = False  # it holds several sequences, one after another

    @property
    def masked(self) -> bool:
        factor = 8 if len(self.slots) <= _SHORT_ROW else 2
        return self.branched or len(self.slots) < factor * self.inherited


@dataclass
class _Block:
    """Rows of similar length, padded on the right, for one call of the kernel."""

    queries: Tensor  # [rows, q] slots
    keys: Tensor  # [rows, k] slots
    mask: Tensor | None  # [rows, 1, q, k], or None for plain causal attention


class _Slots(NamedTuple):
    """Those of all blocks. One gather for them all makes one gradient, and not one for each block."""

    flat: Tensor
    shapes: list[torch.Size]

    @classmethod
    def of(cls, blocks: Sequence[Tensor]) -> "_Slots":
        return cls(torch.cat([slots.flatten() for slots in blocks]), [slots.shape for slots in blocks])


def _gather_blocks(states: Tensor, slots: _Slots) -> list[Tensor]:
    rows = states.index_select(0, slots.flat)
    parts = rows.split([shape.numel() for shape in slots.shapes]) if slots.shapes[1:] else [rows]
    return [part.unflatten(0, shape).transpose(1, 2) for part, shape in zip(parts, slots.shapes, strict=True)]


class Pack:
    """A flat batch in which a prefix that several sequences share, even in completions, is stored once."""

    def __init__(self, batch: Sequence[PromptGroup], device: torch.device) -> None:
        # The last token of a completion predicts nothing.
        fed = [[(*prompt, *c[:-1]) for c in completions] for prompt, completions in batch]
        rows: dict[tuple[int, ...], _Row] = {}
        tokens, positions = [], []
        before = slots = np.empty(0, np.int64)
        size = 0
        # In sorted order, a sequence has the most in common with the one before it.
        for sequence in sorted({*(tuple(prompt) for prompt, _ in batch), *chain.from_iterable(fed)}):
            own = np.array(sequence)
            shared = _common_length(before, own)
            tokens.append(own[shared:])
            positions.append(np.arange(shared, len(own)))
            slots = np.concatenate([slots[:shared], positions[-1] + size - shared])
            rows[sequence], before, size = _Row(slots, shared), own, int(slots[-1]) + 1

        self.tokens = upload(np.concatenate(tokens), device)
        self.positions = upload(np.concatenate(positions), device)
        self.prompts = [rows[tuple(prompt)].slots for prompt, _ in batch]
        predicting = (
            rows[sequence].slots[len(prompt) - 1 :]
            for (prompt, _), sequences in zip(batch, fed, strict=True)
            for sequence in sequences
        )
        self.predictors = np.concatenate([slots[:0], *predicting])  # a slot for each completion token
        self._blocks, self._outputs = _plan(list(rows.values()), size, device)
        self._queries, self._keys = (
            _Slots.of([getattr(b, part) for b in self._blocks]) for part in ("queries", "keys")
        )

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        if query.is_cpu and query.dtype != torch.float32 and any(b.mask is not None for b in self._blocks):
            # On a CPU, bfloat16's backward pass over these short rows takes twice as long as float32's.
            with torch.autocast("cpu", enabled=False):
                return self._attend(query.float(), key.float(), value.float(), scale).to(value.dtype)
        return self._attend(query, key, value, scale)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        outputs = []
        gathered = (
            _gather_blocks(states, slots)
            for states, slots in [(query, self._queries), (key, self._keys), (value, self._keys)]
        )
        for block, queries, keys, values in zip(self._blocks, *gathered, strict=True):
            block.mask = None if block.mask is None else block.mask.to(query.dtype)  # once, for all layers
            repeats = query.shape[1] // key.shape[1]
            if repeats > 1 and query.is_cuda and (block.mask is not None or query.dtype == torch.float32):
                # CUDA's memory-efficient kernel, the one for masks and float32, needs equal head counts.
                keys, values = (
                    part[:, :, None].expand(-1, -1, repeats, -1, -1).flatten(1, 2) for part in (keys, values)
                )
            outputs.append(
                scaled_dot_product_attention(
                    queries,
                    keys,
                    values,
                    attn_mask=block.mask,
                    is_causal=block.mask is None,
                    scale=scale,
                    enable_gqa=query.shape[1] != keys.shape[1],
                )
            )
        flat = [out.transpose(1, 2).flatten(0, 1) for out in outputs]
        return (flat[0] if len(flat) == 1 else torch.cat(flat)).index_select(0, self._outputs)


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy an array to the device, without waiting for the work that is queued there."""
    return torch.from_numpy(array).to(device, non_blocking=True)


def gather_rows(states: Tensor, slots: Tensor) -> Tensor:
    """`[tokens, heads, dim]` and `[rows, length]` to `[rows, heads, length, dim]`."""
    return states.index_select(0, slots.flatten()).unflatten(0, slots.shape).transpose(1, 2)


def _common_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    return int(np.append(first[:length] != second[:length], True).argmax())


def _plan(rows: list[_Row], size: int, device: torch.device) -> tuple[list[_Block], Tensor]:
    """Return the blocks, and for each slot the index of its result in their concatenated outputs."""
    blocks = []
    outputs = np.empty(size, np.int64)
    done = 0
    # Slots are in depth-first order, so a token's descendants are the slots from it up to its end.
    ends = np.empty(size, np.int64)
    for row in rows:
        ends[row.slots] = row.slots[-1] + 1
    for masked, members in _buckets(_joined(rows)):
        longest = max(len(row.slots) for row in members)
        padding = -longest % _MASK_ALIGNMENT if masked and device.type == "cuda" else 0
        keys = np.zeros((len(members), longest + padding), np.int64)
        first = np.array([row.inherited if masked else 0 for row in members])
        width = max(len(row.slots) - start for row, start in zip(members, first, strict=True))
        for index, (slots, inherited, _) in enumerate(members):
            keys[index, : len(slots)] = slots
            outputs[slots[inherited:]] = done + np.arange(inherited, len(slots)) - first[index]
            done += width
        key_slots = upload(keys, device)
        columns = upload(first[:, None] + np.arange(width), device).clamp(max=keys.shape[1] - 1)
        query_slots, mask = key_slots.gather(1, columns), None
        if masked:
            seen = torch.arange(keys.shape[1], device=device) <= columns[:, None, :, None]
            seen &= query_slots[:, None, :, None] < upload(ends[keys], device)[:, None, None]
            mask = torch.where(seen, 0.0, -torch.inf)  # each layer would copy a boolean mask
        blocks.append(_Block(query_slots, key_slots, mask))
    return blocks, upload(outputs, device)


def _joined(rows: list[_Row]) -> list[_Row]:
    """Merge short branches into one row, so that their prompt's keys and values are gathered once."""
    joined = rows[:1]
    for row in rows[1:]:
        slots = np.concatenate([joined[-1].slots, row.slots[row.inherited :]])
        queries = len(slots) - joined[-1].inherited
        if len(slots) <= 2 * row.inherited and queries <= max(_BRANCHED_QUERIES, row.inherited // 4):
            joined[-1] = _Row(slots, joined[-1].inherited, branched=True)
        else:
            joined.append(row)
    return joined


def _buckets(rows: list[_Row]) -> Iterator[tuple[bool, list[_Row]]]:
    """Yield buckets of rows within a factor of two in length, and whether each bucket needs a mask.

    A row that inherits most of its tokens, or a short one that inherits some, computes attention only for the
    others, under a small mask. Any other row computes it for all tokens, which avoids a quadratic mask.
    """
    for masked in (False, True):
        bucket: list[_Row] = []
        matching = (row for row in rows if row.masked == masked)
        for row in sorted(matching, key=lambda row: -len(row.slots)):
            if bucket and 2 * len(row.slots) < len(bucket[0].slots):
                yield masked, bucket
                bucket = []
            bucket.append(row)
        if bucket:
            yield masked, bucket
