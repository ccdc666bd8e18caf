"""Short names for folders, models and numbers."""

import os
from collections.abc import Sequence
from pathlib import Path

from fgrpo.errors import InputError


def labels(folders: Sequence[Path | str]) -> list[str]:
    """Return the shortest suffixes of the paths that tell them apart."""
    paths = [Path(os.path.normpath(Path(folder).absolute())).parts for folder in folders]
    if len(set(paths)) < len(paths):
        raise InputError("A folder is named twice.")

    def shortest(parts: tuple[str, ...]) -> str:
        depth = 2 if parts[-1] in ("model", "adapter") else 1
        while sum(other[-depth:] == parts[-depth:] for other in paths) > 1:
            depth += 1
        return "/".join(parts[-depth:])

    return [shortest(parts) for parts in paths]


def number_name(value: float) -> str:
    """Return a temperature or a weight as a key or part of a folder's name, such as 0.5 or 1."""
    return repr(float(value)).removesuffix(".0")
