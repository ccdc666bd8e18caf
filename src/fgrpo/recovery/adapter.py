"""Blend a LoRA adapter with its own base by scaling it, which writes megabytes and not a whole model."""

import shutil
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import load_file, save_file

from fgrpo.model.loading import read_model_files
from fgrpo.storage.files import atomic_directory
from fgrpo.training.folder import RunFolder

_WEIGHTS = "adapter_model.safetensors"
_DOWN, _UP = (".lora_A.weight", ".lora_embedding_A"), (".lora_B.weight", ".lora_embedding_B")


def scalable_adapter(base: str, trained: str, run: RunFolder | None, trust_remote_code: bool) -> Path | None:
    """Return the adapter that is all that tells the trained model from `base`, if its update is linear."""
    if run and Path(trained).resolve() in (run.path.resolve(), run.model.resolve()) and run.adapter.is_dir():
        trained = str(run.adapter)  # the run's model is this adapter, merged
    files, first = (read_model_files(source, trust_remote_code) for source in (trained, base))
    if not files.adapter or first.adapter or not (path := Path(files.adapter, _WEIGHTS)).is_file():
        return None
    with safe_open(path, "pt") as file:
        linear = all(name.endswith((*_DOWN, *_UP)) for name in file.keys())  # noqa: SIM118
    same_base = Path(files.weights).resolve() == Path(first.weights).resolve()
    return path.parent.absolute() if linear and same_base else None


def write_scaled(adapter: Path, weight: float, out: Path) -> None:
    """Write the adapter whose update is `weight` times as large, with the same config and tokenizer."""
    tensors = load_file(adapter / _WEIGHTS)
    scaled = {
        name: value.float() * weight if name.endswith(_UP) else value for name, value in tensors.items()
    }
    with atomic_directory(out) as draft:
        for path in adapter.iterdir():
            if path.suffix in (".json", ".jinja", ".txt", ".model") and path.is_file():
                shutil.copyfile(path, draft / path.name)
        save_file(scaled, draft / _WEIGHTS, metadata={"format": "pt"})
