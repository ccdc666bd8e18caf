"""Output folders. Whatever is replaced in one is written beside it first, then renamed."""

import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from fgrpo.errors import InputError, summarise
from fgrpo.stopping import uninterrupted

FORMAT_VERSION = 1
CONFIG = "config.yaml"
_LIBRARIES = ("fgrpo", "torch", "transformers", "peft", "math-verify")
_FULL = re.compile("No space left|quota exceeded|File too large", re.IGNORECASE)


@contextmanager
def claimed(folder: Path, kind: str) -> Iterator[None]:
    """Hold a folder that is new, empty or of this kind. Unless a config is written, it is left as found."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"out must be a folder, and {folder} is a file.")
    if (folder / CONFIG).exists():
        if (found := read_config(folder)["kind"]) != kind:
            raise InputError(f"{folder} holds another kind of result ({found}). Choose another out.")
    elif folder.exists() and any(not entry.name.startswith(".") for entry in folder.iterdir()):
        raise InputError(f"{folder} holds files that are not fgrpo's. Choose another out.")
    created = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / ".lock").acquire(timeout=0)
    except Timeout:
        raise InputError(f"Another process is writing to {folder}.") from None
    with lock:
        try:
            yield
        finally:
            if created and not (folder / CONFIG).exists():
                shutil.rmtree(folder, ignore_errors=True)


def write_config(folder: Path, kind: str, values: Mapping[str, Any]) -> None:
    versions = {name: version(name) for name in _LIBRARIES}
    config = {"format_version": FORMAT_VERSION, "kind": kind, **values, "versions": versions}
    write_text(folder / CONFIG, yaml.safe_dump(config, sort_keys=False, allow_unicode=True))


def read_config(folder: Path) -> dict[str, Any]:
    path = folder / CONFIG
    if not path.is_file():
        raise InputError(f"{folder} is not a folder of fgrpo's results: it has no {CONFIG}.")
    try:
        config = yaml.safe_load(path.read_bytes())
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"Cannot read {path}. {summarise(error)}") from None
    if not isinstance(config, dict) or not {"format_version", "kind"} <= set(config):
        raise InputError(f"{folder} holds files that are not fgrpo's: its {CONFIG} is another program's.")
    check_format(config["format_version"], path)
    return config


def check_format(found: object, path: Path) -> None:
    if str(found) != str(FORMAT_VERSION):
        raise InputError(
            f"{path} has format version {found}, and this fgrpo reads {FORMAT_VERSION}. Upgrade it."
        )


def write_text(path: Path, text: str) -> None:
    draft = _draft(path)
    try:
        with _writing(path):
            draft.write_text(text, encoding="utf-8", errors="backslashreplace")
            flush(draft)
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_rows(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    write_text(path, "".join(json.dumps(row) + "\n" for row in rows))


def append_rows(log: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    with uninterrupted(), _writing(log), log.open("a", encoding="utf-8") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def scan_rows(log: Path) -> Iterator[tuple[range, dict[str, Any]]]:
    """Each row with the bytes that it takes up. A last line that was cut off is not a row."""
    if not log.exists():
        return
    start = 0
    with log.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                row = json.loads(line)
            except (ValueError, RecursionError):
                row = None
            if not (line.endswith(b"\n") and isinstance(row, dict)):
                if file.read(1):
                    raise InputError(f"{log}, line {number}: not a JSON object. Mend or remove that line.")
                return
            yield range(start, start + len(line)), row
            start += len(line)


def read_rows(log: Path) -> list[dict[str, Any]]:
    return [row for _, row in scan_rows(log)]


def row_at(log: Path, offset: int) -> dict[str, Any]:
    with log.open("rb") as file:
        file.seek(offset)
        return json.loads(file.readline())


def cut(log: Path, size: int) -> None:
    with log.open("ab") as file:
        file.truncate(size)


@contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """A draft folder, which takes the place of `folder` once it is complete."""
    draft = _draft(folder)
    shutil.rmtree(draft, ignore_errors=True)
    with _writing(folder):
        draft.mkdir(parents=True)
    try:
        with _writing(folder):
            yield draft
            flush(*draft.rglob("*"), draft)
            with uninterrupted():
                old = _moved_away(folder)
                draft.rename(folder)
            flush(folder.parent)
        shutil.rmtree(old, ignore_errors=True)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def discard(folder: Path) -> None:
    """Rename first, so that an interruption cannot leave half a folder under the real name."""
    shutil.rmtree(_moved_away(folder), ignore_errors=True)


def flush(*paths: Path) -> None:
    """Through to the disk. Otherwise a power cut could keep a rename and lose what was renamed."""
    for path in paths if os.name == "posix" else ():
        if path.exists():
            handle = os.open(path, os.O_RDONLY)
            try:
                os.fsync(handle)
            except OSError:
                if not path.is_dir():  # some network file systems cannot sync a folder
                    raise
            finally:
                os.close(handle)


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # safetensors and tokenizers raise their own
        if not (full := _FULL.search(str(error))):
            raise
        raise InputError(
            f"Cannot write {path}: the disk is full ({full[0]}). What was saved before is whole. Make room, "
            "and continue as after an interruption."
        ) from None


def _moved_away(folder: Path) -> Path:
    old = folder.with_name(f".{folder.name}.old")
    shutil.rmtree(old, ignore_errors=True)
    return folder.rename(old) if folder.exists() else old


def _draft(path: Path) -> Path:
    return path.with_name(f".{path.name}.draft")
