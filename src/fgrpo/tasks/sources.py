"""Look up a data source: a benchmark, a suite, a generated task, or else a file or dataset."""

import logging
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from fgrpo.config import PythonObject
from fgrpo.data.benchmarks import BENCHMARKS, SUITES
from fgrpo.data.columns import Columns, fill, named_columns
from fgrpo.data.files import is_data_file
from fgrpo.data.problem import Generated, ProblemSet
from fgrpo.data.settings import ReadSettings
from fgrpo.data.sources import NAME_CONFIG_SPLIT, read_problems, source_name
from fgrpo.errors import InputError
from fgrpo.storage.folders import CONFIG
from fgrpo.tasks.registry import TASKS, row_verifiers
from fgrpo.tasks.task import Task

log = logging.getLogger(__name__)

_LABEL = re.compile(r"^[\w-]+=")


class TaskSource(NamedTuple):
    task: Task
    spec: str
    split: str | None


def task_source(source: str) -> TaskSource | None:
    """Parse `[NAME=]TASK[:SPEC][@SPLIT]`, or return None if the source is not a generated task."""
    found = NAME_CONFIG_SPLIT.fullmatch(_LABEL.sub("", source))
    if not found or found["name"] not in TASKS or is_data_file(source):
        return None
    return TaskSource(TASKS[found["name"]], found["config"] or "", found["split"])


def task_limit(source: str) -> int | None:
    """Return the tokens of a generated task's longest correct completion, if it has such a bound."""
    found = task_source(source)
    return found.task.load(found.spec, found.split or "train").longest_completion if found else None


def name_of(source: str) -> str:
    """Return the name by which a mix, its metrics and the setting `sources` know a source."""
    labelled = _LABEL.match(source) and not Path(source).exists()
    return source.partition("=")[0] if labelled else source_name(source)


def is_built_in(source: str) -> bool:
    """Return whether the source names a benchmark, suite or task. Such a name never means a local path."""
    return source in BENCHMARKS or source in SUITES or task_source(source) is not None


def refuse_if_shadowed(source: str, folder: Path) -> None:
    """Refuse a built-in source's name if `folder` has data under that name, since either may be meant."""
    path = folder / (name := _LABEL.sub("", source).partition("@")[0])
    if is_built_in(source) and path.is_dir() and _holds_data(path):
        raise InputError(
            f"{source!r} is a built-in source, and {path} is a folder of data too. For the folder, pass "
            f"./{name}. For the built-in source, rename the folder."
        )


def _holds_data(folder: Path) -> bool:
    if any((folder / name).exists() for name in (CONFIG, "config.json")):  # our results, or a model
        return False
    return any(is_data_file(file.name) for pattern in ("*", "data/*") for file in folder.glob(pattern))


def load_problems(
    source: str, columns: ReadSettings | None = None, split: str = "train", verifier: str | None = None
) -> ProblemSet:
    """Load a source as one set. A suite's problems get their benchmark's name in their ids."""
    sets = load_benchmarks(source, columns, split, verifier)
    if len(sets) == 1:
        return next(iter(sets.values()))
    problems = [replace(p, id=f"{name}/{p.id}") for name, found in sets.items() for p in found.problems]
    notes = tuple(note for found in sets.values() for note in found.notes)
    return ProblemSet(source, problems, ", ".join(sets), notes=notes)


def load_benchmarks(
    source: str, columns: ReadSettings | None = None, split: str = "train", verifier: str | None = None
) -> dict[str, ProblemSet]:
    """Load a source under its name, or each benchmark of a suite. `NAME=SOURCE` chooses the name.

    Args:
        source: The source as the user gave it.
        columns: The columns that the user named.
        split: The split of a generated task whose source names none.
        verifier: The verifier that the user chose for all rows, if any.
    """

    named = columns or ReadSettings()

    def load(place: str) -> ProblemSet:
        if generated := task_source(place):
            return _with_template(generated.task.load(generated.spec, generated.split or split), named)
        return read_problems(place, named, row_verifiers(verifier))

    refuse_if_shadowed(source, Path())
    if isinstance(source, PythonObject):
        name, found = source_name(source), load(source)
        return {name: _benchmark(name, source, lambda _: found) if name in BENCHMARKS else found}
    exists = Path(source).exists()
    name, _, place = source.partition("=") if _LABEL.match(source) and not exists else (source, "", "")
    if name in SUITES and not is_data_file(place):
        return {member: _benchmark(member, found, load) for member, found in _members(name, place).items()}
    if name in BENCHMARKS:
        return {name: _benchmark(name, place or BENCHMARKS[name].hub, load)}
    return {name if place else source_name(source): load(place or source)}


def _with_template(found: ProblemSet, named: ReadSettings) -> ProblemSet:
    """Apply a `prompt_template` that names columns to generated problems."""
    template, problems = named.prompt_template, found.problems
    if not template:
        return found
    columns, notes = named_columns(template, Columns([problems[0].row]))
    filled = Generated(len(problems), lambda index: fill(problems[index], template, columns, {}))
    return replace(found, problems=filled if columns else problems, notes=(*found.notes, *notes))


def _members(suite: str, folder: str) -> dict[str, str]:
    if not folder:
        return {name: BENCHMARKS[name].hub for name in SUITES[suite]}
    files = {
        source_name(str(f)): str(f)
        for f in sorted(Path(folder).expanduser().glob("*"))
        if is_data_file(f.name)
    }
    missing = [name for name in SUITES[suite] if name not in files]
    if len(missing) == len(SUITES[suite]):
        raise InputError(f"{folder} must be a folder with files such as {missing[0]}.jsonl.")
    if missing:
        log.warning(
            "The suite %s leaves out %s, for which %s has no file.", suite, ", ".join(missing), folder
        )
    return {name: files[name] for name in SUITES[suite] if name in files}


def _benchmark(name: str, source: str, load: Callable[[str], ProblemSet]) -> ProblemSet:
    found = load(source)
    problems = [BENCHMARKS[name].apply(problem) for problem in found.problems_to_check]
    return replace(found, problems=problems, doubts=())  # a benchmark's layout is known
