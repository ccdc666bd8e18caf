"""Resolve and fingerprint a model's folder without loading the model."""

import hashlib
from pathlib import Path

from fgrpo.storage.folders import CONFIG

_CHUNKS, _CHUNK = 512, 16_384


def model_source(source: str) -> str:
    """Return the model's folder if `source` is a run, and otherwise `source` itself."""
    folder = Path(source)
    return str(folder / "model") if (folder / CONFIG).is_file() and (folder / "model").is_dir() else source


def weights_fingerprint(source: str) -> str | None:
    """Hash evenly spaced chunks of a folder's weights, which is fast and detects further training."""
    folder = Path(model_source(source))
    if not folder.is_dir():
        return None
    digest = hashlib.sha256()
    for path in sorted([*folder.glob("*.safetensors"), *folder.glob("*.bin")]):
        size = path.stat().st_size
        with path.open("rb") as file:
            for start in range(0, size, max(_CHUNK, size // _CHUNKS)):
                file.seek(start)
                digest.update(file.read(_CHUNK))
    return digest.hexdigest()
