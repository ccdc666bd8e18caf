"""An output folder: its lock, and the `config.yaml` that records its kind, settings and format version."""

import shutil
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from filelock import FileLock, Timeout

from fgrpo.config import MAY_CHANGE, PythonObject, Settings
from fgrpo.errors import InputError, describe_error
from fgrpo.storage.files import write_text
from fgrpo.storage.upgrade import FORMAT_VERSION, upgrade

CONFIG = "config.yaml"
VLLM_LOG, VLLM_WEIGHTS, VLLM_BASE = "vllm.log", ".vllm-weights", ".vllm-base"
_LIBRARIES = ("fgrpo", "torch", "transformers", "peft", "math-verify")
yaml.SafeDumper.add_representer(PythonObject, lambda dumper, name: dumper.represent_str(str(name)))


@contextmanager
def lock_output_dir(folder: Path, kind: str) -> Iterator[None]:
    """Lock a folder that is new, empty or of this kind. A new one is removed if nothing is kept in it."""
    check_kind(folder, kind)
    created = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    with _locked(folder / ".lock", folder):
        check_kind(folder, kind)  # another command may have ended in between
        try:
            yield
        finally:
            # The log of a server that failed to start is what explains the failure.
            if created and not any((folder / name).exists() for name in (CONFIG, VLLM_LOG)):
                shutil.rmtree(folder, ignore_errors=True)


class Record(NamedTuple):
    """Something beside the settings that continued work must share with the stored work."""

    value: Any
    if_changed: str | Callable[[], str]  # what the refusal says


@contextmanager
def open_output_dir(
    folder: Path,
    kind: str,
    settings: Settings,
    read_stored: Callable[[Path], Mapping[str, Any] | None],
    records: Mapping[str, Record] | None = None,
    **exceptions: Any,
) -> Iterator[Mapping[str, Any] | None]:
    """Lock a folder, and yield the config of the work in it, which this must continue, or None.

    `read_stored` returns None for a folder that holds no work yet. `exceptions` go to `check_continues`.
    """
    with lock_output_dir(folder, kind):
        if stored := read_stored(folder):
            check_continues(folder, stored, settings, records, **exceptions)
        yield stored


def check_continues(
    folder: Path | str,
    stored: Mapping[str, Any],
    settings: Settings,
    records: Mapping[str, Record] | None = None,
    verb: str = "continue",
    free: Collection[str] = (),
    fixed: Collection[str] = (),
) -> None:
    """Refuse a change to what the results depend on. `free` and `fixed` are a command's exceptions."""
    may_change = {*settings.tagged(MAY_CHANGE), *free} - {*fixed}
    keys = settings.differences(stored, [key for key in type(settings).model_fields if key not in may_change])
    if changes := [f"{key} was {stored[key]!r} and is now {getattr(settings, key)!r}" for key in keys]:
        raise InputError(f"Cannot {verb} {folder} with different settings: {'; '.join(changes)}.")
    for key, (value, why) in (records or {}).items():
        if stored[key] != value:
            raise InputError(f"Cannot {verb} {folder}: {why() if callable(why) else why}")


def config_if(has_work: Callable[[Path], object]) -> Callable[[Path], Mapping[str, Any] | None]:
    """Make the usual `read_stored`, for a command that can tell from its files whether work has begun."""
    return lambda folder: read_config(folder) if (folder / CONFIG).exists() and has_work(folder) else None


@contextmanager
def lock_new_dir(folder: Path) -> Iterator[None]:
    """Lock the place of a folder that will be written whole, and so cannot hold its own lock."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with _locked(path := folder.with_name(f".{folder.name}.lock"), folder):
        try:
            if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
                raise InputError(f"{folder} exists already, and is not an empty folder. Choose another out.")
            yield
        finally:
            with suppress(OSError):
                path.unlink()


def _locked(path: Path, folder: Path) -> AbstractContextManager[Any]:
    try:
        return FileLock(path).acquire(timeout=0)
    except Timeout:
        raise InputError(f"Another process is writing to {folder}.") from None


def check_kind(folder: Path, kind: str) -> None:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"out must be a folder, and {folder} is a file.")
    if (folder / CONFIG).exists():
        if (found := read_config(folder)["kind"]) != kind:
            raise InputError(f"{folder} holds another kind of result ({found}). Choose another out.")
    elif folder.exists() and any(e.name[0] != "." and e.name != VLLM_LOG for e in folder.iterdir()):
        raise InputError(f"{folder} holds files that are not fgrpo's. Choose another out.")


def write_config(folder: Path, kind: str, values: Mapping[str, Any]) -> None:
    config = {"format_version": FORMAT_VERSION, "kind": kind, **values, "versions": library_versions()}
    write_text(folder / CONFIG, yaml.safe_dump(config, sort_keys=False, allow_unicode=True))


def library_versions() -> dict[str, str]:
    return {name: version(name) for name in _LIBRARIES}


def read_config(folder: Path) -> dict[str, Any]:
    path = folder / CONFIG
    if not path.is_file():
        raise InputError(f"{folder} is not a folder of fgrpo's results: it has no {CONFIG}.")
    try:
        config = yaml.safe_load(path.read_bytes())
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"Cannot read {path}. {describe_error(error)}") from None
    if not isinstance(config, dict) or not {"format_version", "kind"} <= set(config):
        raise InputError(f"{folder} holds files that are not fgrpo's: its {CONFIG} is another program's.")
    return upgrade(config, path)


def is_of_kind(folder: Path, kind: str) -> bool:
    try:
        return read_config(folder)["kind"] == kind
    except InputError:  # it has no config.yaml, or another program's
        return False
