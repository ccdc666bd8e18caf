"""Read a stored model's tensors one at a time, with any LoRA adapter folded in."""

import json
import re
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.utils import cached_file

from fgrpo.errors import InputError
from fgrpo.model.loading import ModelFiles, explain_load_errors
from fgrpo.model.quantization import rounded

HEAD = "lm_head.weight"
# Which of these a file has depends on the class and the version that saved it.
_PREFIXES = re.compile(r"^(?:(?:base_model|model|transformer|language_model)\.)+")
_BUFFERS = re.compile(
    r"(?:^|\.)(?:h\.\d+\.attn\.(?:masked_)?bias|(?:gpt_neox\.layers\.\d+|attn)\.attention\.(?:masked_)?bias|inv_freq|position_ids)$"
)
_LORA = re.compile(r"(.+)\.lora_(?:embedding_)?(A|B|magnitude_vector)(?:\.weight)?")
_EMBEDDING = re.compile(r"(?:\w+\.)?(?:embed_tokens|embed_in|wte|word_embeddings|embeddings)\.weight")
_UNSUPPORTED = ("layer_replication", "alora_invocation_tokens", "ensure_weight_tying")
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_ADAPTERS = ("adapter_model.safetensors", "adapter_model.bin")

Reader = Callable[[], Tensor]


class StoredTensors:
    """Tensors are keyed by their names without a prefix. The files are mapped into memory, not read whole."""

    def __init__(self, files: ModelFiles, rounded_layers: Collection[str] = ()) -> None:
        """`rounded_layers` are read with the values that they have in 4 bits."""
        self._rounded = {_key(f"{layer}.weight") for layer in rounded_layers}
        self._transposed = files.config.model_type in ("gpt2", "openai-gpt")
        self.source = files.adapter or files.weights
        self._lora: Any = files.lora
        self._factors: dict[str, dict[str, Reader]] = {}
        self._modules: dict[str, str] = {}
        with explain_load_errors(files.weights):
            self.folder = Path(cached_file(files.weights, "config.json")).parent
            stored = _readers(files.weights, _WEIGHTS)
        self.names = {_key(name): name for name in stored if not _BUFFERS.search(name)}
        self._readers = {key: stored[name] for key, name in self.names.items()}
        embedding = next(filter(_EMBEDDING.fullmatch, self.names), None)
        configs = files.config, files.config.get_text_config()
        self.tied = any(getattr(config, "tie_word_embeddings", False) for config in configs)
        if self.tied and embedding and HEAD not in self.names:
            self.names[HEAD], self._readers[HEAD] = HEAD, self._readers[embedding]
        if files.adapter:
            with explain_load_errors(files.adapter):
                adapter = _readers(files.adapter, _ADAPTERS)
            self._add_adapter(adapter)
        # An adapter, or a file with a head of its own, can untie what the config ties.
        if self.tied and embedding and self._may_differ(HEAD, embedding):
            self.tied = torch.equal(self.merged(HEAD), self.merged(embedding))

    def stored(self, key: str) -> Tensor:
        """Return the tensor without its LoRA update. Its shape and type cost no reading."""
        return self._readers[key]()

    def merged(self, key: str) -> Tensor:
        weight = rounded(self.stored(key), self._transposed) if key in self._rounded else self.stored(key)
        if not (factors := self._factors.get(key)):
            return weight
        from peft.utils.other import get_pattern_key

        down, up, lora = factors["A"]().float(), factors["B"]().float(), self._lora
        pattern = get_pattern_key(lora.alpha_pattern, self._modules[key])
        scale = lora.alpha_pattern.get(pattern, lora.lora_alpha) / len(down) ** (
            0.5 if lora.use_rslora else 1
        )
        transposed = "embedding" in factors or (
            (lora.fan_in_fan_out or self._transposed) and not key.startswith("lm_head")
        )
        merged = weight.to(torch.float32, copy=True)
        rows = (merged.T if transposed else merged).addmm_(up, down, alpha=scale)
        if magnitude := factors.get("magnitude_vector"):  # DoRA
            rows.mul_(magnitude().float().view(-1, 1) / rows.norm(dim=1, keepdim=True))
        return merged

    def _may_differ(self, first: str, second: str) -> bool:
        return self._readers[first] is not self._readers[second] or bool({first, second} & set(self._factors))

    def _add_adapter(self, adapter: dict[str, Reader]) -> None:
        options = [name for name in _UNSUPPORTED if getattr(self._lora, name, None)]
        if str(self._lora.init_lora_weights).lower().startswith(_CHANGES_THE_BASE):
            options.append(f"init_lora_weights {self._lora.init_lora_weights}")
        for name, reader in adapter.items():
            found = _LORA.fullmatch(name)
            key = _key(f"{found[1]}.weight" if found else name.replace(".base_layer.", "."))
            if options or key not in self._readers:
                raise InputError(
                    f"The adapter {self.source} has {[*options, name][0]}, so it cannot be folded into its "
                    "base here. Merge it with peft's merge_and_unload, and pass the saved model."
                )
            if not found:  # a module that was trained whole
                self._readers[key] = reader
                continue
            self._modules[key] = found[1].removeprefix("base_model.model.")
            self._factors.setdefault(key, {})[found[2]] = reader
            if "lora_embedding" in name:
                self._factors[key]["embedding"] = reader


def _key(name: str) -> str:
    return _PREFIXES.sub("", name)


def _readers(source: str, names: tuple[str, ...]) -> dict[str, Reader]:
    for name in names:
        if path := cached_file(source, name, _raise_exceptions_for_missing_entries=False):
            return _file_readers(path)
        if index := cached_file(source, f"{name}.index.json", _raise_exceptions_for_missing_entries=False):
            shards = dict.fromkeys(json.loads(Path(index).read_bytes())["weight_map"].values())
            return {k: v for shard in shards for k, v in _file_readers(cached_file(source, shard)).items()}
    raise OSError(f"it has no {' or '.join(names)}")


def _file_readers(path: str) -> dict[str, Reader]:
    """Each read maps the file anew, so that its pages leave this process with the tensor."""
    if path.endswith(".bin"):
        load = partial(torch.load, path, map_location="cpu", mmap=True, weights_only=True)
        return {name: partial(lambda name: load()[name], name) for name in load()}

    def read(name: str) -> Tensor:
        with safe_open(path, "pt") as file:
            return file.get_tensor(name)

    with safe_open(path, "pt") as file:
        return {name: partial(read, name) for name in file.keys()}  # noqa: SIM118


def round_stochastically(values: Tensor, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    """Round to either neighbour, with the probabilities that keep the mean.

    Rounding to the nearest would put most weights that moved by a fraction of a step back where they began.
    """
    nearest = values.to(dtype)
    error = values - nearest.float()
    other = torch.nextafter(nearest, torch.where(error > 0, torch.inf, -torch.inf).to(dtype))
    draws = torch.rand(values.shape, generator=generator)
    return torch.where(draws * (other.float() - nearest.float()).abs() < error.abs(), other, nearest)
