"""Faster float32 arithmetic for large linear layers. It temporarily replaces their `forward`."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from fgrpo.model.policy import Policy

Forwards = Mapping[nn.Module, Callable[[Tensor], Tensor]]

MIN_WEIGHTS = 2**16  # in a smaller layer, the replacement costs more time than it saves
_MAX_PREPACKED = 2**30  # weights in total, so that the copy takes at most 4 GB


@contextmanager
def patched_forwards(forwards: Forwards) -> Iterator[None]:
    try:
        for layer, forward in forwards.items():
            vars(layer)["forward"] = forward
        yield
    finally:
        for layer in forwards:
            vars(layer).pop("forward", None)


def prepacked_forwards(policy: Policy, rows: int) -> Forwards:
    """On an x86 CPU, decode with a copy of the weights in oneDNN's layout. Any update makes it stale."""
    layers, kernels = _large(policy, nn.Linear), torch.ops.mkldnn
    if (
        policy.device.type != "cpu"
        or not torch.backends.cpu.get_cpu_capability().startswith("AVX")
        or not (hasattr(kernels, "_reorder_linear_weight") and hasattr(kernels, "_linear_pointwise"))
        or sum(layer.weight.numel() for layer in layers) > _MAX_PREPACKED
    ):
        return {}

    def linear(weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
        return kernels._linear_pointwise(inputs, weight, bias, "none", [], "")

    return {
        layer: partial(linear, kernels._reorder_linear_weight(layer.weight.detach(), rows), layer.bias)
        for layer in layers
    }


def accumulate_in_place(policy: Policy) -> AbstractContextManager[None]:
    """Make the backward pass add directly into `.grad`, where autograd would allocate a new tensor."""

    def linear(layer: nn.Linear, inputs: Tensor) -> Tensor:
        product = _Linear.apply(inputs, layer.weight)
        return product if layer.bias is None else product + layer.bias

    def lookup(layer: nn.Embedding, tokens: Tensor) -> Tensor:
        return nn.functional.embedding(tokens, layer.weight, layer.padding_idx, sparse=True)

    forwards: dict[nn.Module, Callable[[Tensor], Tensor]] = {
        **{layer: partial(linear, layer) for layer in _large(policy, nn.Linear)},
        **{layer: partial(lookup, layer) for layer in _large(policy, nn.Embedding) if not layer.max_norm},
    }
    trained: list[Any] = [layer for layer in forwards if layer.weight.requires_grad]
    for weight in (layer.weight for layer in trained):
        if weight.grad is None:
            weight.grad = torch.zeros_like(weight)
    return patched_forwards({layer: forwards[layer] for layer in trained})


def _large(policy: Policy, kind: type[nn.Module]) -> list[Any]:
    layers: list[Any] = [layer for layer in policy.model.modules() if type(layer) is kind]
    plain = policy.dtype == torch.float32
    return [
        one for one in layers if plain and one.weight.numel() >= MIN_WEIGHTS and "forward" not in vars(one)
    ]


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        ctx.gradient = weight.grad
        return nn.functional.linear(inputs, weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        inputs, weight = ctx.saved_tensors
        ctx.gradient.addmm_(upstream.reshape(-1, len(weight)).T, inputs.reshape(-1, weight.shape[1]))
        return upstream @ weight, None
