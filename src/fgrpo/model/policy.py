"""A causal language model with its tokenizer, and the fast paths that it supports."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.modeling_layers import GradientCheckpointingLayer

from fgrpo.errors import InputError
from fgrpo.model.attention import Layout


class Policy:
    """The model stays in eval mode: dropout would make the ratio differ from 1 before any update."""

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        dtype: torch.dtype = torch.float32,
        adapter: Any = None,
    ) -> None:
        self.model = model.eval()
        self.tokenizer = tokenizer
        self.dtype = dtype
        self.adapter = adapter  # the PeftModel around `model`, under LoRA
        self.device: torch.device = model.device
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
        found: set[int] = set()
        for source in (self.tokenizer, self.config, getattr(self.model, "generation_config", None)):
            ids = getattr(source, "eos_token_id", None)
            found.update([ids] if isinstance(ids, int) else ids or [])
        if not found:
            raise InputError("The model and its tokenizer name no end-of-sequence token.")
        return sorted(found)

    @property
    def context_length(self) -> int | None:
        length = getattr(self.config, "max_position_embeddings", None) or getattr(
            self.config, "max_seq_len", 0
        )
        return length if length and length > 0 else None

    @property
    def head(self) -> nn.Module:
        return self.model.get_output_embeddings()

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}

    def tensor(self, array: np.ndarray) -> Tensor:
        """Copy an array to the model's device, without waiting for the work that is queued there."""
        return torch.from_numpy(array).to(self.device, non_blocking=True)

    def token_budget(self, chosen: int | None) -> int:
        """Return the tokens per pass. The default gives about 1 GB of activations, or 8 GB on a GPU."""
        if chosen:
            return chosen
        layers, width = (getattr(self.config, name, 32) for name in ("num_hidden_layers", "hidden_size"))
        size = 90 * layers * width * self.dtype.itemsize // 4  # bytes per token, as measured on Llama
        return min(16384, max(512, (8 if self.device.type == "cuda" else 1) * 10**9 // size))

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
                return checkpoint(forward, *args, use_reentrant=False, **kwargs)
            return forward(*args, **kwargs)

        return run
