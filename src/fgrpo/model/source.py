"""Resolve and fingerprint a model's folder without loading the model."""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fgrpo.config import PythonObject
from fgrpo.errors import InputError
from fgrpo.storage import verl
from fgrpo.storage.folders import CONFIG, is_of_kind, read_config

STEP_MARK = ".step"  # holds the step of a run's `model`, which is out of date while the run is being extended
BLEND_RECORD = "blend.json"
_CHUNKS, _CHUNK = 512, 16_384


def model_source(source: str) -> str:
    """Return a run's model, or the newest checkpoint of TRL or verl, and otherwise `source` itself."""
    folder = Path(source)
    if (folder / CONFIG).is_file() and (folder / "model").is_dir():
        return str(folder / "model")
    if (folder.name == verl.MODEL or not holds_model(folder)) and (actor := verl.find_actor(folder)):
        return str(verl.model_of(actor, model_source))
    return source if holds_model(folder) else str(next(reversed(trl_checkpoints(folder).values()), source))


def refuse_unfinished_run(source: str) -> None:
    if is_of_kind(Path(source), "run") and not (Path(source) / "model").is_dir():
        raise InputError(f"The run {source} has not finished. Resume it, or pass one of its checkpoints.")
    if is_of_kind(Path(source), verl.KIND) and not verl.actors(Path(source)):
        raise InputError(f"verl has saved no checkpoint in {source} yet. Its run.sh trains the model.")


def holds_model(folder: Path) -> bool:
    return (folder / "config.json").is_file() or (folder / "adapter_config.json").is_file()


def trl_checkpoints(folder: Path) -> dict[int, Path]:
    """Return the checkpoints in a `Trainer`'s output_dir by step, oldest first."""
    steps = {path.name.removeprefix("checkpoint-"): path for path in folder.glob("checkpoint-*")}
    return dict(
        sorted((int(step), path) for step, path in steps.items() if step.isdecimal() and holds_model(path))
    )


def checkpoints_of(folder: Path) -> dict[int, Path]:
    """Return a run's checkpoints and final model, or those of TRL or verl, by step, oldest first."""
    if actors := verl.actors(folder):
        return {step: verl.model_of(actor, model_source) for step, actor in actors.items()}
    if not (folder / CONFIG).is_file():
        return trl_checkpoints(folder)
    steps = {path.name.removeprefix("step-"): path for path in folder.glob("checkpoints/step-*")}
    found = {int(step): path for step, path in steps.items() if step.isdecimal()}
    if (mark := folder / "model" / STEP_MARK).is_file():
        found.setdefault(int(mark.read_text()), mark.parent)
    return dict(sorted(found.items()))


def owning_run(source: str) -> Path | None:
    """Return the folder with our config.yaml that `source` is, or is the model or a checkpoint of."""
    for folder in (Path(source), Path(source).resolve()) if Path(source).is_dir() else ():
        if export := verl.export_of(folder):
            return export
        if folder.parent.name == "checkpoints":
            folder = folder.parent.parent
        elif folder.name in ("model", "adapter", "best", "warmup") and not (folder / CONFIG).is_file():
            folder = folder.parent
        if (folder / CONFIG).is_file():
            return folder
    return None


def lineage(source: str) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Yield the folder and config of each run, export and recovery that a model came from, the latest first.

    A blend stands in for its run if that is gone.
    """
    seen = set()
    while source not in seen:
        seen.add(source)
        folder, record = owning_run(source), blend_record(source)
        blend = Path(model_source(source))
        if folder and any(is_of_kind(folder, kind) for kind in ("run", verl.KIND, "recovery")):
            yield folder, (config := read_config(folder))
            source = config.get("evaluation", config)["model"]
        elif record:
            source = record["trained"]
        if record.get("run") and is_gone(source):
            yield blend, record["run"]


def blend_record(source: str) -> dict[str, Any]:
    """Return what a blend or a recovered model records about its making. Other models have nothing."""
    path = Path(model_source(source), BLEND_RECORD)
    return json.loads(path.read_bytes()) if path.is_file() else {}


def is_gone(source: str) -> bool:
    return Path(source).is_absolute() and not Path(source).exists()


def weights_fingerprint(source: str) -> str | None:
    """Hash evenly spaced chunks of a model's weights, which is fast and detects further training."""
    digest = hashlib.sha256()
    if isinstance(source, PythonObject):
        for weight in source.value[0].parameters():
            flat = weight.detach().flatten()
            digest.update(flat[:: max(1, len(flat) // _CHUNK) | 1].float().cpu().numpy().tobytes())
        return digest.hexdigest()
    folder = Path(model_source(source))
    if not folder.is_dir():
        return None
    for path in sorted([*folder.glob("*.safetensors"), *folder.glob("*.bin")]):
        size = path.stat().st_size
        with path.open("rb") as file:
            for start in range(0, size, max(_CHUNK, size // _CHUNKS)):
                file.seek(start)
                digest.update(file.read(_CHUNK))
    return digest.hexdigest()
