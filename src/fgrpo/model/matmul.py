"""The fastest matrix products that PyTorch offers on this CPU.

Its default float32 product comes from MKL, which runs at as little as half of oneDNN's rate on AMD.
"""

import platform
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from fgrpo.errors import InputError

_kernels = torch.ops.mkldnn


def resolve_matmul_backend(name: str, device: torch.device) -> str:
    """Return onednn or default. The choice follows the processor's maker, since a timing would vary."""
    if device.type != "cpu":
        return "default"
    if name == "onednn" and not has_onednn(torch.float32):
        raise InputError(
            "matmul_backend is onednn, which this processor or PyTorch lacks. Set it to default."
        )
    if name == "auto":
        return "onednn" if has_onednn(torch.float32) and _is_amd() else "default"
    return name


@cache
def has_onednn(dtype: torch.dtype) -> bool:
    return (
        torch.backends.cpu.get_cpu_capability().startswith("AVX")
        and hasattr(_kernels, "_reorder_linear_weight")
        and hasattr(_kernels, "_linear_pointwise")
        and (dtype == torch.float32 or _kernels._is_mkldnn_bf16_supported())
    )


def _is_amd() -> bool:
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        return any("AuthenticAMD" in line for line in lines)
    return "AuthenticAMD" in platform.processor()


def onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Like `functional.linear`, without a gradient. The weight may be transposed, or prepacked."""
    return _kernels._linear_pointwise(inputs, weight, bias, "none", [], "")


def prepack(weight: Tensor, dtype: torch.dtype, rows: int) -> Tensor:
    """Copy a weight into oneDNN's own layout, which is faster for few rows on any x86 processor."""
    return _kernels._reorder_linear_weight(weight.detach().to(dtype), rows)


def linear_function(backend: str, dtype: torch.dtype) -> Callable[..., Tensor]:
    # PyTorch's bfloat16 product already comes from oneDNN.
    return onednn_linear if backend == "onednn" and dtype == torch.float32 else torch.nn.functional.linear
