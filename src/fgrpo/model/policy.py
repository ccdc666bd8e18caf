"""A causal language model with its tokenizer, and the fast paths that it supports."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.modeling_layers import GradientCheckpointingLayer

from fgrpo.data.stop_tokens import find_stop_tokens
from fgrpo.model.attention import Layout, upload, without_cudnn_attention
from fgrpo.model.footprint import default_token_budget
from fgrpo.model.matmul import resolve_matmul_backend
from fgrpo.model.quantization import quantized_layers


class Policy:
    """The model stays in eval mode: dropout would make the ratio differ from 1 before any update."""

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        dtype: torch.dtype = torch.float32,
        adapter: Any = None,
        multimodal_base: Path | None = None,
        matmul_backend: str = "auto",
    ) -> None:
        self.model = model.eval()
        self.tokenizer = tokenizer
        self.dtype = dtype
        self.adapter = adapter  # the PeftModel around `model`, under LoRA
        self.multimodal_base = multimodal_base  # the folder with the parts that were not loaded
        self.device: torch.device = model.device
        self.matmul_backend = resolve_matmul_backend(matmul_backend, self.device)
        self.config = model.config.get_text_config()
        # These defaults suit any causal LM. `detect_capabilities` turns on the fast paths that work.
        self.shares_prefix = False
        self.caches = False
        self.separate_head = False
        self._recompute = False
        for module in model.modules():
            block = type(module).__name__ in (model._no_split_modules or ())
            if block or isinstance(module, GradientCheckpointingLayer):
                module.forward = self._checkpointed(module.forward)

    @cached_property
    def stop_tokens(self) -> list[int]:
        return find_stop_tokens(self.tokenizer, self.config, getattr(self.model, "generation_config", None))

    @property
    def context_length(self) -> int | None:
        return find_context_length(self.config)

    @property
    def head(self) -> nn.Module:
        return self.model.get_output_embeddings()

    @cached_property
    def quantized_layers(self) -> list[str]:
        return list(quantized_layers(self.model))

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}

    def tensor(self, array: np.ndarray) -> Tensor:
        return upload(array, self.device)

    def token_budget(self, chosen: int | None) -> int:
        return chosen or default_token_budget(self.config, self.dtype, self.device)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)

    @contextmanager
    def inference_mode(self) -> Iterator[None]:
        """Disable gradients and enable autocast, for decoding."""
        # Inference mode has less overhead, but under it autocast would cast the weights for every token,
        # and an unknown architecture might keep a tensor that a gradient pass cannot use.
        lean = self.shares_prefix and self.dtype == torch.float32
        with torch.inference_mode() if lean else torch.no_grad(), self.autocast():
            yield

    def hidden_states(self, tokens: Tensor, positions: Tensor, layout: Layout) -> Tensor:
        """Run flat `[tokens]` through the shared-prefix path, up to the head."""
        return self.model.base_model(
            input_ids=tokens[None], position_ids=positions[None], use_cache=False, fgrpo_layout=layout
        ).last_hidden_state[0]

    @contextmanager
    def activation_checkpointing(self, enabled: bool) -> Iterator[None]:
        """Turn activation checkpointing on or off for the forward passes in the block."""
        self._recompute = enabled
        try:
            yield
        finally:
            self._recompute = False

    @contextmanager
    def swapped_weights(self, weights: dict[str, Tensor]) -> Iterator[None]:
        """Temporarily replace the trainable weights, which gives a reference model even under LoRA."""
        parameters = self.trainable()
        own = {name: parameter.data for name, parameter in parameters.items()}
        try:
            for name, parameter in parameters.items():
                parameter.data = weights[name]
            yield
        finally:
            for name, parameter in parameters.items():
                parameter.data = own[name]

    def _checkpointed(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        # transformers' own checkpointing acts only in train mode, which would turn dropout on.
        def run(*args: Any, **kwargs: Any) -> Any:
            if self._recompute and torch.is_grad_enabled():
                return checkpoint(safe, *args, use_reentrant=False, **kwargs)
            return safe(*args, **kwargs)

        safe = without_cudnn_attention(forward)  # inside the checkpoint, so that it applies to the replay too
        return run


def find_context_length(config: Any) -> int | None:
    length = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", 0)
    return length if length and length > 0 else None
