"""A frozen base in 4 bits, as in QLoRA (arXiv 2305.14314).

An adapter that was trained on it belongs to the rounded weights, and not to the original ones. So its folder
lists the rounded layers, and whatever uses it rounds them again.
"""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fgrpo.errors import InputError
from fgrpo.storage.upgrade import FORMAT_VERSION, check_format

RECORD = "quantized.json"


def import_bitsandbytes(needed_by: str = "load_in_4bit") -> Any:
    try:
        import bitsandbytes
    except ImportError:
        raise InputError(
            f"{needed_by} needs bitsandbytes. Install the extra: pip install '.[bitsandbytes]'."
        ) from None
    return bitsandbytes


def loading_options(dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
    """Return the arguments of `from_pretrained`. Scales stay exact, so that any device rounds alike."""
    from transformers import BitsAndBytesConfig

    import_bitsandbytes()
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
    return {"quantization_config": config, "device_map": {"": str(device)}}


def quantized_layers(model: Any) -> dict[str, Any]:
    """Return the 4-bit layers, under the names that they have without an adapter."""
    found = {name: layer for name, layer in model.named_modules() if hasattr(layer, "quant_storage")}
    return {name.removesuffix(".base_layer"): layer for name, layer in found.items()}


def keep_differentiable(model: Any) -> None:
    """On some CPUs, a layer's first pass without a gradient would repack it for inference only."""
    for layer in quantized_layers(model).values():
        layer.support_avx512bf16_for_cpu = False


def write_record(folder: Path, layers: Collection[str]) -> None:
    if layers:
        (folder / RECORD).write_text(json.dumps({"format_version": FORMAT_VERSION, "layers": sorted(layers)}))


def recorded_layers(folder: str | Path) -> list[str]:
    """Return the layers whose base weights were rounded when this adapter or merged model was trained."""
    if not (path := Path(folder, RECORD)).is_file():
        return []
    record = json.loads(path.read_bytes())
    check_format(record["format_version"], path)
    return record["layers"]


def rounded(weight: Tensor, transposed: bool = False) -> Tensor:
    """Return the values that a weight has in 4 bits, as float32. GPT-2 stores its weights transposed."""
    functional, rows = import_bitsandbytes().functional, weight.T if transposed else weight
    values = functional.dequantize_4bit(
        *functional.quantize_4bit(rows.float().contiguous(), quant_type="nf4")
    )
    return (values.T if transposed else values).contiguous()
