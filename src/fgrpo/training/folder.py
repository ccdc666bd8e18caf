"""A run's folder. Whatever is replaced there is written beside it first, then renamed."""

import json
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from fgrpo.errors import InputError

LOGS = ("metrics.jsonl", "evals.jsonl", "rollouts.jsonl")
_LOCK = ".lock"


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.config = self.path / "config.yaml"
        self.metrics, self.evals, self.rollouts = (self.path / name for name in LOGS)
        self.warmed = self.path / "warmup"
        self.model = self.path / "model"
        self.adapter = self.path / "adapter"
        self.checkpoints = self.path / "checkpoints"

    @contextmanager
    def claimed(self, resume: bool) -> Iterator[None]:
        """Hold the folder for one run. If that run never starts, the folder is left as it was found."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"out must be a folder, and {self.path} is a file.")
        used = self.path.exists() and any(not entry.name.startswith(".") for entry in self.path.iterdir())
        if used and not self.config.exists():
            raise InputError(f"{self.path} holds files that are not a run's. Choose another out.")
        if used and not resume:
            raise InputError(
                f"{self.path} already holds a run. Continue it with --resume, or choose another out."
            )
        created = not self.path.exists()
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / _LOCK).acquire(timeout=0)
        except Timeout:
            raise InputError(f"Another run is writing to {self.path}.") from None
        with lock:
            try:
                yield
            finally:
                if created and not self.config.exists():
                    shutil.rmtree(self.path, ignore_errors=True)

    def write_config(self, text: str) -> None:
        draft = _draft(self.config)
        draft.write_text(text, encoding="utf-8")
        draft.replace(self.config)

    def rewind(self, step: int) -> None:
        """Drop log rows that come after `step`, since a resumed run makes them again."""
        for log in (self.metrics, self.evals, self.rollouts):
            with log.open("a+b") as file:
                file.seek(0)
                end = 0
                for line in file:
                    if not line.endswith(b"\n") or json.loads(line)["step"] > step:
                        break
                    end += len(line)
                file.truncate(end)


def append_rows(log: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    with log.open("a", encoding="utf-8") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def read_rows(log: Path) -> list[dict[str, Any]]:
    with log.open(encoding="utf-8") as file:
        return [json.loads(line) for line in file]


@contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """A draft folder, which takes the place of `folder` once it is complete."""
    draft = _draft(folder)
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        yield draft
        discard(folder)
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def discard(folder: Path) -> None:
    """Rename first, so that an interruption cannot leave half a folder under the real name."""
    old = folder.with_name(f".{folder.name}.old")
    shutil.rmtree(old, ignore_errors=True)
    if folder.exists():
        shutil.rmtree(folder.rename(old))


def _draft(path: Path) -> Path:
    return path.with_name(f".{path.name}.draft")
