"""The memory that a model needs for each token and each decoded row, and the batch sizes that follow."""

from typing import Any

import torch

from fgrpo.runtime.machine import device_memory

_CPU_ROWS, _MAX_ROWS = 64, 1024
MIN_TOKENS, MAX_TOKENS = 512, 16384  # in a pass. More would not be faster.


def _sizes(config: Any) -> tuple[int, int, int, int]:
    """Return the layers, and the widths of the model, of its queries and of its keys."""
    names = ("num_hidden_layers", "hidden_size", "num_attention_heads")
    layers, width, heads = (getattr(config, name, 32) for name in names)
    head = getattr(config, "head_dim", None) or width // heads
    return layers, width, heads * head, (getattr(config, "num_key_value_heads", None) or heads) * head


def activation_bytes(config: Any, dtype: torch.dtype, lora: bool = False) -> int:
    """Return what a gradient pass keeps for each token, counted for Llama's layers."""
    layers, width, queries, keys = _sizes(config)
    size, inner = dtype.itemsize, getattr(config, "intermediate_size", None)
    mlp = 4 * size * (inner if isinstance(inner, int) else 4 * width)
    residual = size if lora else 4  # trained weights make it float32
    # Each of two norms keeps its input and its output. In float32 they are the model's own, with a third
    # copy.
    norms = 2 * width * (residual + size + 4 * (size == 4))
    attention = size * (3 * queries + 2 * keys) * 5 // 4  # rows are padded, and each has the prompt
    return layers * (mlp + norms + attention)


def default_token_budget(config: Any, dtype: torch.dtype, device: torch.device) -> int:
    """Return the tokens per pass whose activations take about 2 GB, or a fifth of a GPU."""
    memory = device_memory(device) / 5 if device.type == "cuda" else 2e9
    return min(MAX_TOKENS, max(MIN_TOKENS, int(memory // activation_bytes(config, dtype))))


def cache_values(config: Any) -> int:
    """Return the size of one token's keys in all layers. Its values have the same size."""
    layers, _, _, keys = _sizes(config)
    return layers * keys


def row_bytes(config: Any, dtype: torch.dtype, device: torch.device, tokens: int) -> int:
    """Return what our decoder needs for a row of so many tokens: its cache, and copies of its logits."""
    values = 4 if device.type == "cpu" else dtype.itemsize  # keys are always float32
    return tokens * cache_values(config) * (4 + values) + 16 * getattr(config, "vocab_size", 0)


def default_rows(config: Any, dtype: torch.dtype, device: torch.device, tokens: int, room: float) -> int:
    """A GPU takes about as long for any number of rows, so it gets as many as fit in `room`."""
    if device.type != "cuda":
        return _CPU_ROWS
    return min(_MAX_ROWS, max(1, int(room // row_bytes(config, dtype, device, tokens))))
