"""`fgrpo.blend`: interpolate between the weights of a base model and of one trained from it (WiSE-FT)."""

import json
import shutil
import zlib
from collections.abc import Iterator
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from fgrpo.errors import InputError
from fgrpo.evaluation.inheritance import copy_origin
from fgrpo.evaluation.settings import BlendSettings
from fgrpo.model.loading import ModelFiles, read_model_files
from fgrpo.model.multimodal import copy_processor_files
from fgrpo.model.quantization import recorded_layers, write_record
from fgrpo.model.source import BLEND_RECORD
from fgrpo.model.tensors import HEAD, StoredTensors, round_stochastically
from fgrpo.runtime.progress import progress
from fgrpo.runtime.signals import handle_sigterm
from fgrpo.storage.files import atomic_directory
from fgrpo.storage.folders import lock_new_dir
from fgrpo.storage.upgrade import FORMAT_VERSION

SHARD_BYTES = 500_000_000  # a shard is held in memory until it is written
_CHUNK = 2**22  # values
# Models that differ in one of these may have tensors of the same shapes, and still compute other things.
_ARCHITECTURE = ("model_type", "num_attention_heads", "hidden_act")
# transformers drops these when it loads a model for text: multi-token prediction, and other modalities.
_DROPPED = ("mtp.", "visual.", "vision_", "audio_", "embed_vision.", "embed_audio.", "multi_modal_projector.")
_SAMPLING = ("repetition_penalty", "min_p", "typical_p")


@handle_sigterm()
def blend(base: str | PathLike[str], trained: str | PathLike[str], **settings: Any) -> Path:
    """Write `(1 - weight) * base + weight * trained`, as `fgrpo blend` does.

    Args:
        base: A hub name, or the folder of a model, a LoRA adapter or a run.
        trained: The same, for a model trained from it. Its config and tokenizer are kept.
        **settings: `weight` and `out`, and optionally `dtype` and `trust_remote_code`.

    Returns:
        The model's folder.
    """
    resolved = BlendSettings.from_values(settings)
    out = Path(resolved.out).expanduser().resolve()
    base, trained = (
        str(Path(s).expanduser()) if fspath(s)[:1] == "~" else fspath(s) for s in (base, trained)
    )
    with lock_new_dir(out):
        Blender(base, trained, resolved.trust_remote_code).write(resolved.weight, out, resolved.dtype)
    return out


class Blender:
    def __init__(self, base: str, trained: str, trust_remote_code: bool = False) -> None:
        """Refuse models that do not match."""
        first, self.files = (read_model_files(source, trust_remote_code) for source in (base, trained))
        self._sources = {"base": _absolute(base), "trained": _absolute(trained)}
        self.same_template = first.tokenizer.chat_template == self.files.tokenizer.chat_template
        reason = _config_mismatch(first, self.files)
        if not reason:
            # Training on a 4-bit base began from the rounded weights. A merged model has those already.
            self._rounded = recorded_layers(self.files.adapter or self.files.weights)
            self._base, self._trained = (
                StoredTensors(files, () if recorded_layers(files.weights) else self._rounded)
                for files in (first, self.files)
            )
            self._tied = self._base.tied and self._trained.tied
            self._keys = [key for key in self._trained.names if not (self._tied and key == HEAD)]
            reason = self._tensor_mismatch()
        if reason:
            raise InputError(f"Cannot blend {base} with {trained}: {reason}.")
        types = {side.stored(key).dtype for side in (self._base, self._trained) for key in self._keys}
        types = {kind for kind in types if kind.is_floating_point}
        self._adapted = bool(first.lora or self.files.lora or self._rounded)
        self._dtype = types.pop() if len(types) == 1 and not self._adapted else torch.float32
        self.rounded_to = self._sixteen_bit_type()

    def write(self, weight: float, out: Path, dtype: str = "auto", temperature: float | None = None) -> None:
        """Write the blend, replacing `out`. A `temperature` goes into its generation config."""
        kind = self._dtype if dtype == "auto" else getattr(torch, dtype)
        with atomic_directory(out) as draft:
            _save_shards(self._blended(weight, kind), draft)
            self._save_configs(draft, str(kind).removeprefix("torch."), temperature)
            write_record(draft, self._rounded)
            record: dict[str, Any] = {"format_version": FORMAT_VERSION, **self._sources, "weight": weight}
            record["run"] = copy_origin(self._sources["trained"], draft)
            (draft / BLEND_RECORD).write_text(json.dumps(record, indent=1))

    def _sixteen_bit_type(self) -> torch.dtype | None:
        """Return the type that either model's weights fit exactly, in which a GPU would load the blend."""
        key = next(key for key in self._keys if self._base.stored(key).ndim > 1)
        for side in (self._base, self._trained):
            values = side.stored(key).reshape(-1)[:_CHUNK]
            if values.dtype == torch.float16:
                return torch.float16
            if torch.equal(values.bfloat16().to(values.dtype), values):  # also if it was saved in float32
                return torch.bfloat16
        return None

    def _tensor_mismatch(self) -> str | None:
        if extra := [key for key in self._keys if key not in self._base.names]:
            return f"only the trained model has the tensor {self._trained.names[extra[0]]}"
        unused = (*_DROPPED, *[HEAD] * self._tied)
        if extra := [
            k for k in self._base.names if k not in self._trained.names and not k.startswith(unused)
        ]:
            return f"only the base has the tensor {self._base.names[extra[0]]}"
        for key in self._keys:
            first, second = (tuple(side.stored(key).shape) for side in (self._base, self._trained))
            if first != second:
                return (
                    f"{self._trained.names[key]} has the shape {first} in the base, and {second} in the other"
                )
        return None

    def _blended(self, weight: float, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        # At either end the blend is that model as it was measured, unless it has an adapter to fold in.
        grid = self.rounded_to if 0 < weight < 1 or self._adapted else None
        grid = dtype if grid and dtype.itemsize == 2 else grid
        with progress("tensors", 0, len(self._keys), shown=len(self._keys) > 100) as advance:
            for key in self._keys:
                rounding = grid, zlib.crc32(key.encode())
                yield (
                    self._trained.names[key],
                    _lerp(self._base.merged(key), self._trained.merged(key), weight, dtype, *rounding),
                )
                advance("")

    def _save_configs(self, folder: Path, dtype: str, temperature: float | None) -> None:
        source = self._trained.folder
        config = json.loads((source / "config.json").read_bytes())
        for part in (config, *(value for value in config.values() if isinstance(value, dict))):
            part.update({key: dtype for key in ("dtype", "torch_dtype") if key in part})
        if not self._tied:
            for part in (config, config.get("text_config") or {}):
                part["tie_word_embeddings"] = False
        (folder / "config.json").write_text(json.dumps(config, indent=2))
        self.files.tokenizer.save_pretrained(folder)
        copy_processor_files(source, folder)
        for path in source.glob("*.py") if "auto_map" in config else ():
            shutil.copyfile(path, folder / path.name)
        stored = self.files.generation_config()
        generation = json.loads(stored.to_json_string()) if stored else {}
        if temperature is not None:  # any other shipped setting would change what the search measured
            generation = {key: value for key, value in generation.items() if key not in _SAMPLING}
            generation |= {"do_sample": True, "temperature": temperature, "top_k": 0, "top_p": 1.0}
            generation |= {"eos_token_id": self.files.stop_tokens(), "_from_model_config": False}
        if generation:
            (folder / "generation_config.json").write_text(json.dumps(generation, indent=2))


def _absolute(source: str) -> str:
    return str(Path(source).absolute()) if Path(source).is_dir() else source


def _config_mismatch(base: ModelFiles, trained: ModelFiles) -> str | None:
    if any(getattr(files.config, "quantization_config", None) for files in (base, trained)):
        return "quantized weights cannot be averaged"
    for key in _ARCHITECTURE:
        first, second = (getattr(files.config.get_text_config(), key, None) for files in (base, trained))
        if first != second:
            return f"{key} is {first} in the base, and {second} in the other"
    # Training may add tokens, such as one for padding, in rows that the embedding already has.
    if not base.tokenizer.get_vocab().items() <= trained.tokenizer.get_vocab().items():
        return "their tokenizers number the tokens differently"
    return None


def _lerp(
    start: Tensor, end: Tensor, weight: float, dtype: torch.dtype, grid: torch.dtype | None, seed: int
) -> Tensor:
    """Compute in float32, a chunk at a time, and round to values that the type `grid` holds exactly."""
    if not end.is_floating_point():  # indices and the like are the trained model's
        return end.clone(memory_format=torch.contiguous_format)
    result, generator = torch.empty(end.shape, dtype=dtype), torch.Generator().manual_seed(seed)
    for part, first, second in zip(*(t.reshape(-1).split(_CHUNK) for t in (result, start, end)), strict=True):
        exact = torch.lerp(first.float(), second.float(), weight)
        part.copy_(round_stochastically(exact, grid, generator) if grid else exact)
    return result


def _save_shards(tensors: Iterator[tuple[str, Tensor]], folder: Path) -> None:
    shards: list[list[str]] = []
    held: dict[str, Tensor] = {}
    total = 0

    def save() -> None:
        save_file(held, folder / f"{len(shards)}.part", metadata={"format": "pt"})
        shards.append(list(held))
        held.clear()

    for name, tensor in tensors:
        held[name], total = tensor, total + tensor.nbytes
        del tensor  # or it would stay in memory while the next is computed
        if sum(part.nbytes for part in held.values()) >= SHARD_BYTES:
            save()
    if held:
        save()
    count = len(shards)
    files = [f"model-{number + 1:05d}-of-{count:05d}.safetensors" for number in range(count)]
    for number, file in enumerate(files):
        (folder / f"{number}.part").rename(folder / (file if count > 1 else "model.safetensors"))
    if count > 1:
        places = {name: file for names, file in zip(shards, files, strict=True) for name in names}
        index = {"metadata": {"total_size": total}, "weight_map": places}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=1))
