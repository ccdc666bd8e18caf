"""The shared-prefix layout of a forward pass: each prompt once, then its completions, with no padding.

Only attention sees rows. It gathers them from the packed tokens and calls the fused kernel. It keeps no
state, so activation checkpointing can replay any layer.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention


class Branches(NamedTuple):
    """One prompt and completions of it."""

    prompt: Sequence[int]
    completions: Sequence[Sequence[int]]


class _Row(NamedTuple):
    slots: np.ndarray  # where its tokens are in the pack
    inherited: int  # how many of them are a prompt that another row computes


@dataclass(frozen=True)
class _Block:
    """Rows of like length, padded on the right, for one call of the kernel."""

    queries: Tensor  # [rows, q] slots
    keys: Tensor  # [rows, k] slots
    mask: Tensor | None  # [rows, 1, q, k], or None for plain causal attention


class Pack:
    def __init__(self, batch: Sequence[Branches], device: torch.device) -> None:
        tokens: list[int] = []
        positions: list[int] = []
        rows: list[_Row] = []
        predictors = [np.empty(0, np.int64)]

        def place(new: Sequence[int], position: int) -> np.ndarray:
            tokens.extend(new)
            positions.extend(range(position, position + len(new)))
            return np.arange(len(tokens) - len(new), len(tokens))

        for prompt, completions in batch:
            prefix = place(prompt, 0)
            rows.append(_Row(prefix, 0))
            placed: dict[tuple[int, ...], np.ndarray] = {
                (): prefix
            }  # identical completions share their slots too
            for completion in completions:
                fed = tuple(completion[:-1])  # the last token predicts nothing
                if fed not in placed:
                    placed[fed] = np.concatenate([prefix, place(fed, len(prompt))])
                    rows.append(_Row(placed[fed], len(prompt)))
                predictors.append(placed[fed][len(prompt) - 1 :])

        self.tokens = torch.from_numpy(np.array(tokens)).to(device)
        self.positions = torch.from_numpy(np.array(positions)).to(device)
        self.predictors = torch.from_numpy(np.concatenate(predictors)).to(device)  # one a completion token
        self._blocks, self._outputs = _plan(rows, len(tokens), device)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        repeats = query.shape[1] // key.shape[1]
        if repeats > 1 and query.is_cuda:
            # CUDA's memory-efficient kernel, the one for masks and float32, needs equal head counts.
            key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
        outputs = [
            scaled_dot_product_attention(
                gather_rows(query, block.queries),
                gather_rows(key, block.keys),
                gather_rows(value, block.keys),
                attn_mask=block.mask,
                is_causal=block.mask is None,
                scale=scale,
                enable_gqa=query.shape[1] != key.shape[1],
            )
            for block in self._blocks
        ]
        return torch.cat([out.transpose(1, 2).flatten(0, 1) for out in outputs]).index_select(
            0, self._outputs
        )


def gather_rows(states: Tensor, slots: Tensor) -> Tensor:
    """`[tokens, heads, dim]` and `[rows, length]` to `[rows, heads, length, dim]`."""
    return states.index_select(0, slots.flatten()).unflatten(0, slots.shape).transpose(1, 2)


def _plan(rows: list[_Row], size: int, device: torch.device) -> tuple[list[_Block], Tensor]:
    """The blocks, and for each slot the place of its result among their joined outputs."""
    blocks = []
    outputs = np.empty(size, np.int64)
    done = 0
    for masked, members in _buckets(rows):
        keys = np.zeros((len(members), max(len(row.slots) for row in members)), np.int64)
        first = np.array([row.inherited if masked else 0 for row in members])
        width = max(len(row.slots) - start for row, start in zip(members, first, strict=True))
        for index, (slots, inherited) in enumerate(members):
            keys[index, : len(slots)] = slots
            outputs[slots[inherited:]] = done + np.arange(inherited, len(slots)) - first[index]
            done += width
        key_slots = torch.from_numpy(keys).to(device)
        columns = torch.from_numpy(first[:, None] + np.arange(width)).to(device).clamp(max=keys.shape[1] - 1)
        mask = torch.arange(keys.shape[1], device=device) <= columns[:, None, :, None] if masked else None
        blocks.append(_Block(key_slots.gather(1, columns), key_slots, mask))
    return blocks, torch.from_numpy(outputs).to(device)


def _buckets(rows: list[_Row]) -> Iterator[tuple[bool, list[_Row]]]:
    """Rows within a factor of two in length, and whether they need a mask.

    A completion shorter than its prompt queries alone, under a small mask. A longer one queries with
    its prompt and discards that part: at most a quarter more attention, and no mask of 8k x 8k.
    """
    for masked in (False, True):
        bucket: list[_Row] = []
        alike = (row for row in rows if (len(row.slots) < 2 * row.inherited) == masked)
        for row in sorted(alike, key=lambda row: -len(row.slots)):
            if bucket and 2 * len(row.slots) < len(bucket[0].slots):
                yield masked, bucket
                bucket = []
            bucket.append(row)
        if bucket:
            yield masked, bucket
