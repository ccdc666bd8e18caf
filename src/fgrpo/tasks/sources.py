"""Problems from a source: a file, a benchmark or suite, a generator, or a hub dataset."""

import logging
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from fgrpo.errors import InputError, located, summarise
from fgrpo.hub import advice
from fgrpo.tasks import limits
from fgrpo.tasks.audit import findings
from fgrpo.tasks.benchmarks import BENCHMARKS, SUITES
from fgrpo.tasks.files import Rows, is_data_file, is_table, read_rows
from fgrpo.tasks.gym import gym_problems
from fgrpo.tasks.layouts import Columns, Row, known_names, recognise
from fgrpo.tasks.maze import maze_problems
from fgrpo.tasks.problem import ProblemSet
from fgrpo.tasks.settings import ColumnSettings

log = logging.getLogger(__name__)

_NAMED = re.compile(r"(?P<name>[^:@]+)(?::(?P<config>[^@]*))?(?:@(?P<split>.+))?")


def load_problems(source: str, columns: ColumnSettings | None = None) -> ProblemSet:
    """One set of problems. A suite becomes one set, with each benchmark's name in its ids."""
    sets = load_benchmarks(source, columns)
    if len(sets) == 1:
        return next(iter(sets.values()))
    problems = [replace(p, id=f"{name}/{p.id}") for name, found in sets.items() for p in found.problems]
    return ProblemSet(
        source, problems, ", ".join(sets), notes=sum((found.notes for found in sets.values()), ())
    )


def load_benchmarks(
    source: str, columns: ColumnSettings | None = None, split: str = "train"
) -> dict[str, ProblemSet]:
    """The source under its name; for a suite, each of its benchmarks. `NAME=SOURCE` gives the name.

    `split` is that of a generator whose source names none.
    """
    columns = columns or ColumnSettings()
    named = re.match(r"[\w-]+=", source) and not Path(source).exists()
    name, _, place = source.partition("=") if named else (source, "", "")
    if name in SUITES:
        return {member: _benchmark(member, found, columns) for member, found in _members(name, place).items()}
    if name in BENCHMARKS:
        return {name: _benchmark(name, place or BENCHMARKS[name].hub, columns)}
    return {name if place else source_name(source): _load(place or source, columns, split)}


def source_name(source: str) -> str:
    return (
        Path(source.removesuffix(".gz")).stem
        if is_data_file(source)
        else source.rstrip("/").rpartition("/")[2]
    )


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
            "The suite %s goes without %s, for which %s has no file.", suite, ", ".join(missing), folder
        )
    return {name: files[name] for name in SUITES[suite] if name in files}


def _benchmark(name: str, source: str, columns: ColumnSettings) -> ProblemSet:
    found = _load(source, columns)
    return replace(found, problems=[BENCHMARKS[name].adopt(problem) for problem in found.examined])


def _load(source: str, columns: ColumnSettings, split: str = "train") -> ProblemSet:
    path = Path(source).expanduser()
    if path.is_file():
        return _from_rows(source, read_rows(path, columns.encoding, known_names(columns)), columns)
    named = _NAMED.fullmatch(source)
    if named is None or is_data_file(source):
        raise InputError(f"There is no file {source!r}.")
    if named["name"] == "maze":
        return maze_problems(named["config"] or "11", named["split"] or split)
    if named["name"] == "reasoning-gym":
        return gym_problems(named["config"] or "", named["split"] or split)
    return _from_rows(source, _dataset_rows(**named.groupdict()), columns)


def _dataset_rows(name: str, config: str | None, split: str | None) -> Rows:
    import datasets

    try:
        if any((Path(name) / marker).exists() for marker in ("state.json", "dataset_dict.json")):
            dataset = datasets.load_from_disk(name)
            dataset = dataset[split] if split else dataset
        else:
            dataset = datasets.load_dataset(name, config, split=split)
    except Exception as error:  # the hub client and every format's builder have errors of their own
        raise InputError(
            f"{name!r} is no file, and loading it as a dataset (NAME[:CONFIG][@SPLIT]) failed. "
            f"{advice(error)}\n{summarise(error)}"
        ) from None
    if isinstance(dataset, Mapping):
        if "train" not in dataset and len(dataset) > 1:
            raise InputError(f"{name} has the splits {', '.join(dataset)}. Choose one with {name}@SPLIT.")
        dataset = dataset["train"] if "train" in dataset else next(iter(dataset.values()))
    return ((f"row {number}", row) for number, row in enumerate(dataset, 1))


def read_table(source: str, found: Rows) -> tuple[list[tuple[str, Row]], Columns]:
    rows = []
    for place, row in found:
        if not isinstance(row, Mapping) or not row:
            raise InputError(f"{source}, {place}: a problem must be an object with named fields.")
        rows.append((place, row))
        if len(rows) > limits.ROWS:
            raise InputError(
                f"{source} has over {limits.ROWS:,} rows, which is the limit. Take a part of it."
            )
    if not rows:
        raise InputError(f"{source} holds no problems.")
    return rows, Columns([row for _, row in rows])


def _from_rows(source: str, found: Rows, named: ColumnSettings) -> ProblemSet:
    rows, columns = read_table(source, found)
    with located(source):
        layout = recognise(columns, named)
        if layout.prompt is None:
            raise InputError(f"none of {columns} is known to hold a prompt. Name one with --prompt-column.")
    problems = []
    for index, (place, row) in enumerate(rows):
        with located(f"{source}, {place}"):
            problems.append(layout.read(row, index))

    notes = findings(problems, is_table(source))
    names: dict[str, dict[str, str]] = {}  # for each id, a name for each prompt that has it
    for index, problem in enumerate(problems):
        known = names.setdefault(problem.id, {})
        name = known.setdefault(problem.key, f"{problem.id}#{len(known) + 1}" if known else problem.id)
        if name != problem.id:
            problems[index] = replace(problem, id=name)
    if shared := [name for name, known in names.items() if len(known) > 1]:
        notes.append(f"different problems share an id, so later ones are renamed, as {shared[0]}#2")
    return ProblemSet(source, problems, layout.describe(), notes=tuple(notes))
