"""Swap faster layers into a model for a while, by replacing their `forward`."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn.functional import linear

from fgrpo.model import matmul
from fgrpo.model.policy import Policy

_BLOCK = 2048  # rows of a weight
_GPU_BLOCK = 2**28  # values, since a GPU pays for each launch
Forwards = dict[nn.Module, Callable[[Tensor], Tensor]]
MIN_WEIGHTS = 2**16  # in a smaller layer, the replacement costs more time than it saves
_MAX_PREPACKED = 4 * 2**30  # bytes


@dataclass(frozen=True)
class Products:
    """How to multiply: a function like `functional.linear`, and the precision."""

    linear: Callable[..., Tensor]
    dtype: torch.dtype
    _casts: dict[int, Tensor] = field(default_factory=dict)

    def cast(self, weight: Tensor) -> Tensor:
        """Each weight is cast once, so this object must not outlive a change of the weights."""
        if id(weight) not in self._casts:
            self._casts[id(weight)] = weight.detach().to(self.dtype)
        return self._casts[id(weight)]

    def accumulate(self, weight: Tensor, upstream: Tensor, inputs: Tensor) -> None:
        """Add to a weight's gradient."""
        upstream, inputs = upstream.reshape(-1, upstream.shape[-1]), inputs.reshape(-1, inputs.shape[-1])
        if self.linear is linear and self.dtype == weight.dtype:
            if weight.grad is None:  # filling it with zeros first would cost a pass over all weights
                weight.grad = upstream.T @ inputs
            else:
                weight.grad.addmm_(upstream.T, inputs)
            return
        add = Tensor.copy_ if weight.grad is None else Tensor.add_
        gradient = weight.grad = torch.empty_like(weight) if weight.grad is None else weight.grad
        # In blocks, so that the output layer needs no temporary as large as its weight.
        rows = _BLOCK if weight.is_cpu else _GPU_BLOCK // weight.shape[1]
        for block, columns in zip(gradient.split(rows), upstream.split(rows, 1), strict=True):
            add(block, self.linear(columns.T, inputs.T))


class Linear(torch.autograd.Function):
    """Adds directly into `.grad`. Autograd would allocate the gradient anew for every micro-batch."""

    @staticmethod
    def forward(ctx: Any, products: Products, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.products, ctx.trained = products, weight if weight.requires_grad else None
        inputs, weight = inputs.to(products.dtype), products.cast(weight)
        ctx.save_for_backward(None if ctx.trained is None else inputs, weight)
        return products.linear(inputs, weight, None if bias is None else products.cast(bias))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        if ctx.trained is not None:
            ctx.products.accumulate(ctx.trained, upstream, inputs)
        _, of_inputs, _, of_bias = ctx.needs_input_grad
        bias = upstream.reshape(-1, len(weight)).sum(0, dtype=torch.float32) if of_bias else None
        return None, ctx.products.linear(upstream, weight.T) if of_inputs else None, None, bias


class RMSNorm(torch.autograd.Function):
    """Keeps only its input, and returns the compute precision, so the layers after it need no cast each."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, epsilon: float, dtype: torch.dtype) -> Tensor:
        norms = torch.linalg.vector_norm(inputs, dim=-1, keepdim=True, dtype=torch.float32)
        scale = norms.square_().div_(len(weight)).add_(epsilon).rsqrt_()
        ctx.save_for_backward(inputs, weight, scale)
        return torch.mul(inputs * scale, weight, out=torch.empty_like(inputs, dtype=dtype))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight, scale = ctx.saved_tensors
        scaled = upstream * scale
        products, weight = (scaled * inputs).reshape(-1, len(weight)), weight.float()
        with torch.autocast(inputs.device.type, enabled=False):
            along = (products @ weight).view_as(scale) * scale.square() / -len(weight)
        gradient = scaled.mul_(weight).addcmul_(inputs, along)
        return gradient, products.sum(0) if ctx.needs_input_grad[1] else None, None, None


@contextmanager
def patched_forwards(
    policy: Policy, forwards: Mapping[nn.Module, Callable[[Tensor], Tensor]]
) -> Iterator[None]:
    """Every forward pass in the block must run under `policy.autocast`."""
    with ExitStack() as stack:
        if policy.adapter and policy.dtype != torch.float32:
            from peft.helpers import disable_input_dtype_casting

            # peft would cast each layer's input to float32, and autocast would cast it back.
            stack.enter_context(disable_input_dtype_casting(policy.model))
        for layer, forward in forwards.items():
            vars(layer)["forward"] = forward
            stack.callback(vars(layer).pop, "forward", None)
        yield


def decoding_forwards(policy: Policy, rows: int) -> Forwards:
    """On an x86 CPU, decode with a copy of the weights in oneDNN's layout. Any update makes it stale."""
    layers, dtype = _large(policy, nn.Linear), policy.dtype
    size = sum(layer.weight.numel() for layer in layers) * dtype.itemsize
    if policy.device.type != "cpu":
        # Decoding is bound by launches, so no layer gets a slower call than it needs.
        casts = {layer: layer.weight.detach().to(dtype) for layer in layers if layer.weight.dtype != dtype}
        return {layer: partial(linear, weight=weight, bias=layer.bias) for layer, weight in casts.items()}
    if not matmul.has_onednn(dtype) or size > _MAX_PREPACKED:
        return _scoring_forwards(policy)

    def packed(weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
        return matmul.onednn_linear(inputs.to(dtype), weight, bias)

    biases = {layer: None if layer.bias is None else layer.bias.to(dtype) for layer in layers}
    return {
        layer: partial(packed, matmul.prepack(layer.weight, dtype, rows), biases[layer]) for layer in layers
    }


def scoring_kernels(policy: Policy) -> AbstractContextManager[None]:
    """For forward passes without a gradient. The weights must not change in the block."""
    return patched_forwards(policy, _scoring_forwards(policy))


def training_kernels(policy: Policy) -> AbstractContextManager[None]:
    """For forward and backward passes. Gradients reach `.grad` directly, so hooks on weights do not run."""

    def lookup(layer: nn.Embedding, tokens: Tensor) -> Tensor:
        return nn.functional.embedding(tokens, layer.weight, layer.padding_idx, sparse=True)

    tables = [one for one in _large(policy, nn.Embedding) if one.weight.requires_grad and not one.max_norm]
    tables = tables if policy.device.type == "cpu" or policy.dtype == torch.float32 else []
    for table in tables:  # a sparse gradient is added to a dense one, but would not create it
        if table.weight.grad is None:
            table.weight.grad = torch.zeros_like(table.weight)
    return patched_forwards(
        policy, _scoring_forwards(policy) | {table: partial(lookup, table) for table in tables}
    )


def _scoring_forwards(policy: Policy) -> Forwards:
    products = Products(matmul.linear_function(policy.matmul_backend, policy.dtype), policy.dtype)

    def linear(layer: nn.Linear, inputs: Tensor) -> Tensor:
        return Linear.apply(products, inputs, layer.weight, layer.bias)

    def normalize(layer: Any, inputs: Tensor) -> Tensor:
        return RMSNorm.apply(inputs, layer.weight, layer.variance_epsilon, policy.dtype)

    norms = _plain_norms(policy) if policy.device.type != "cpu" and policy.dtype != torch.float32 else []
    forwards: Forwards = {layer: partial(linear, layer) for layer in _large(policy, nn.Linear)}
    return forwards | {layer: partial(normalize, layer) for layer in norms}


def _plain_norms(policy: Policy) -> list[nn.Module]:
    return [
        layer
        for layer in policy.model.modules()
        if _is_llamas_norm(layer.__class__) and "forward" not in vars(layer)
    ]


@cache
def _is_llamas_norm(kind: Any) -> bool:
    """transformers copies that class into most architectures. Others, such as Gemma's, differ slightly."""
    from transformers.models.llama.modeling_llama import LlamaRMSNorm

    own, llamas = (getattr(one.forward, "__code__", None) for one in (kind, LlamaRMSNorm))
    parts = ("co_code", "co_consts", "co_names")
    return own is not None and all(getattr(own, part) == getattr(llamas, part) for part in parts)


def _large(policy: Policy, kind: type[nn.Module]) -> list[Any]:
    layers: list[Any] = [
        layer for layer in policy.model.modules() if type(layer) is kind and "forward" not in vars(layer)
    ]
    return [layer for layer in layers if layer.weight.numel() >= MIN_WEIGHTS]
