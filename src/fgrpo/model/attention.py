"""An attention function for transformers models that delegates to a `Layout`.

The model sees a flat sequence of tokens with their positions, and the layout decides which token attends to
which. The rest of the model is unchanged.
"""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

IMPLEMENTATION = "fgrpo_shared_prefix"
_UNSUPPORTED = ("softcap", "s_aux", "position_bias", "head_mask")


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
