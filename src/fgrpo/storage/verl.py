"""The folder of a verl run: its checkpoints, their LoRA adapters and its logs. This needs no verl."""

import json
import re
import shlex
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock

from fgrpo.errors import InputError, describe_error
from fgrpo.storage.files import atomic_directory, read_rows
from fgrpo.storage.folders import is_of_kind, read_config

KIND, LOGS = "export", "logs"
MODEL, ADAPTER, _MERGED = "huggingface", "lora_adapter", "merged"  # in a checkpoint's `actor`
_LORA_META = "lora_train_meta.json"
_STEP = re.compile(r"global_step_(\d+)")
_LORA = re.compile(r"(base_model\.model\.(.+)\.lora_(?:embedding_)?[AB])(?:\.default)?(\.weight)?")
_FOCAL_LOG = "-focal.jsonl"


def actors(folder: Path) -> dict[int, Path]:
    """Return each whole checkpoint's `actor` by step, oldest first, in an export or a `default_local_dir`."""
    found = {}
    for path in (*folder.glob("global_step_*"), *folder.glob("checkpoints/global_step_*")):
        # verl writes data.pt after the actor, and deletes only the actor of a checkpoint that is too old.
        if (step := _STEP.fullmatch(path.name)) and (path / "data.pt").exists() and (path / "actor").is_dir():
            found[int(step[1])] = path / "actor"
    return dict(sorted(found.items()))


def find_actor(folder: Path) -> Path | None:
    """Return the `actor` of a run's newest checkpoint, or of the one that `folder` is or is part of."""
    for actor in (folder / "actor", folder, *[folder.parent] * (folder.name == MODEL)):
        if (actor / "fsdp_config.json").is_file():
            return actor
    return next(reversed(actors(folder).values()), None)


def export_of(folder: Path) -> Path | None:
    """Return the export whose `checkpoints` is `folder`, or holds it."""
    inside = (folder, *folder.parents[:3])
    return next((p.parent for p in inside if p.name == "checkpoints" and is_of_kind(p.parent, KIND)), None)


def model_of(actor: Path, resolve: Callable[[str], str]) -> Path:
    """Return the folder that transformers or peft can load. A missing adapter is written first.

    `resolve` gives the weights that an export's `model` stands for, since that may be a run.
    """
    if _names_base(actor / ADAPTER):
        return actor / ADAPTER
    model, export = _weights(actor), export_of(actor.resolve())
    whole, lora = any(model.glob("*.safetensors")), (actor / _LORA_META).is_file()
    if not whole or (lora and not export and model.name != _MERGED):
        missing = "names no base model" if whole else "holds only shards"
        paths = f"--local_dir {shlex.quote(str(actor))} --target_dir {shlex.quote(str(actor / _MERGED))}"
        raise InputError(
            f"verl's checkpoint {actor} {missing}. Convert it with verl:\n"
            f"python3 -m verl.model_merger merge --backend fsdp {paths}"
        )
    if not lora:
        return model
    # verl's merger leaves the base's weights in `model`, beside the adapter.
    base = resolve(read_config(export)["model"]) if export else str(model.resolve())
    try:
        with FileLock(actor / f".{ADAPTER}.lock"):  # every process of a distributed job comes here
            if not _names_base(actor / ADAPTER):
                write_adapter(actor, base)
    except OSError as error:
        raise InputError(
            f"Cannot write the adapter of {actor} beside it. Copy the run to a place where you can write. "
            + describe_error(error)
        ) from None
    return actor / ADAPTER


def write_adapter(actor: Path, base: str) -> None:
    """Write a peft adapter from verl's `hf_model`, which holds it under names that transformers ignores."""
    model = _weights(actor)
    tensors, modules = {}, set()
    for path in sorted([*model.glob("*.safetensors"), *model.glob(f"{ADAPTER}/*.safetensors")]):
        for name, entry in _header(path).items():
            if found := _LORA.fullmatch(name):
                tensors[found[1] + (found[3] or "")] = path, entry
                modules.add(found[2])
    if not tensors:
        raise InputError(f"{model} holds no LoRA weights, although verl trained an adapter.")
    config = json.loads((actor / _LORA_META).read_bytes())
    config |= {"peft_type": "LORA", "base_model_name_or_path": base, "target_modules": sorted(modules)}
    with atomic_directory(actor / ADAPTER) as draft:
        _copy_tensors(tensors, draft / "adapter_model.safetensors")
        (draft / "adapter_config.json").write_text(json.dumps(config, indent=2))
        for path in model.iterdir():  # the tokenizer, with the chat template that verl trained with
            if path.is_file() and not path.name.startswith(("model", "config.json", "generation_config")):
                shutil.copyfile(path, draft / path.name)


def log_files(folder: Path) -> list[Path]:
    """Return the files of verl's `file` logger, oldest first. An export names each by its launch's time."""

    def is_log(path: Path) -> bool:
        with path.open("rb") as file:
            return not path.name.endswith(_FOCAL_LOG) and file.read(8) == b'{"step":'

    own = sorted(folder.glob("*.jsonl"), key=lambda path: path.stat().st_mtime)
    return list(filter(is_log, [*own, *sorted(folder.glob(f"{LOGS}/*.jsonl"))]))


def read_logs(folder: Path) -> list[dict[str, Any]]:
    """Return each logged step's metrics under verl's names, with those of our estimator added."""
    rows = []
    for path in log_files(folder):
        focal = {row["step"]: row["data"] for row in read_rows(path.with_name(path.stem + _FOCAL_LOG))}
        rows += [
            {**row["data"], **focal.get(row["step"], {}), "step": row["step"]}
            for row in read_rows(path)
            if isinstance(row.get("data"), dict)
        ]
    return rows


def _weights(actor: Path) -> Path:
    return actor / (_MERGED if any(actor.glob(f"{_MERGED}/*.safetensors")) else MODEL)


def _names_base(adapter: Path) -> bool:
    path = adapter / "adapter_config.json"
    return path.is_file() and bool(json.loads(path.read_bytes()).get("base_model_name_or_path"))


def _header(path: Path) -> dict[str, dict[str, Any]]:
    """Return each tensor's type, shape and place in a safetensors file. Its library would need torch."""
    with path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        try:
            header = json.loads(file.read(min(size, path.stat().st_size)))
        except ValueError:
            raise InputError(f"{path} is damaged: it is no safetensors file.") from None
    header.pop("__metadata__", None)
    return {
        name: entry | {"data_offsets": [8 + size + offset for offset in entry["data_offsets"]]}
        for name, entry in header.items()
    }


def _copy_tensors(tensors: Mapping[str, tuple[Path, dict[str, Any]]], out: Path) -> None:
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    data = bytearray()
    for name, (path, entry) in tensors.items():
        start, end = entry["data_offsets"]
        if end > path.stat().st_size:
            raise InputError(f"{path} is cut short.")
        header[name] = entry | {"data_offsets": [len(data), len(data) + end - start]}
        with path.open("rb") as file:
            file.seek(start)
            data += file.read(end - start)
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)  # aligns the tensors
    out.write_bytes(len(text).to_bytes(8, "little") + text + data)
