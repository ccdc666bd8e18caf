"""What a model's name refers to, found without loading it."""

import hashlib
from pathlib import Path

from fgrpo.disk import CONFIG

_PIECES, _PIECE = 512, 16_384


def model_source(source: str) -> str:
    """A run's folder stands for its model."""
    folder = Path(source)
    return str(folder / "model") if (folder / CONFIG).is_file() and (folder / "model").is_dir() else source


def weights_fingerprint(source: str) -> str | None:
    """Changes when a folder's model is trained further. It reads evenly spaced pieces, to stay quick."""
    folder = Path(model_source(source))
    if not folder.is_dir():
        return None
    digest = hashlib.sha256()
    for path in sorted([*folder.glob("*.safetensors"), *folder.glob("*.bin")]):
        size = path.stat().st_size
        with path.open("rb") as file:
            for start in range(0, size, max(_PIECE, size // _PIECES)):
                file.seek(start)
                digest.update(file.read(_PIECE))
    return digest.hexdigest()
