"""Problems from a source: a file, `maze:SIZE[@SPLIT]`, or a hub dataset `NAME[:CONFIG][@SPLIT]`."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from fgrpo.errors import InputError, summarise
from fgrpo.tasks.files import Rows, is_data_file, read_rows
from fgrpo.tasks.layouts import recognise
from fgrpo.tasks.maze import maze_problems
from fgrpo.tasks.problem import Problem, ProblemSet
from fgrpo.tasks.settings import ColumnSettings

_NAMED = re.compile(r"(?P<name>[^:@]+)(?::(?P<config>[^@]*))?(?:@(?P<split>.+))?")


def load_problems(source: str, columns: ColumnSettings | None = None) -> ProblemSet:
    columns = columns or ColumnSettings()
    path = Path(source).expanduser()
    if path.is_file():
        return _from_rows(source, read_rows(path), columns)
    named = _NAMED.fullmatch(source)
    if named is None or is_data_file(source):
        raise InputError(f"There is no file {source!r}.")
    if named["name"] == "maze":
        return maze_problems(named["config"] or "11", named["split"] or "train")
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
            f"{name!r} is no file, and loading it as a dataset (NAME[:CONFIG][@SPLIT]) failed. Check "
            "the name "
            f"and the network; a gated dataset needs `hf auth login`.\n{summarise(error)}"
        ) from None
    if isinstance(dataset, Mapping):
        if "train" not in dataset and len(dataset) > 1:
            raise InputError(f"{name} has the splits {', '.join(dataset)}. Choose one with {name}@SPLIT.")
        dataset = dataset["train"] if "train" in dataset else next(iter(dataset.values()))
    return ((f"row {number}", row) for number, row in enumerate(dataset, 1))


def _from_rows(source: str, found: Rows, columns: ColumnSettings) -> ProblemSet:
    rows = list(found)
    if not rows:
        raise InputError(f"{source} holds no problems.")
    for place, row in rows:
        if not isinstance(row, Mapping):
            raise InputError(f"{source}, {place}: a problem must be an object with named fields.")
    try:
        layout = recognise([row for _, row in rows], columns)
    except InputError as error:
        raise InputError(f"{source}: {error}") from None
    problems = []
    for index, (place, row) in enumerate(rows):
        try:
            problems.append(layout.read(row, index))
        except InputError as error:
            raise InputError(f"{source}, {place}: {error}") from None

    notes = _notes(problems)
    if len({(problem.id, problem.key) for problem in problems}) > len({problem.id for problem in problems}):
        notes.append(f"different problems share an id in {layout.id!r}, so rows are numbered instead")
        problems = [replace(problem, id=str(index)) for index, problem in enumerate(problems)]
        layout = replace(layout, id=None)
    gradable = not layout.special and any(problem.answer for problem in problems)
    return ProblemSet(source, problems, layout.describe(), "math" if gradable else None, tuple(notes))


def _notes(problems: Sequence[Problem]) -> list[str]:
    notes = []
    prompts = Counter(problem.key for problem in problems)
    if len(prompts) < len(problems):
        notes.append(f"its {len(problems)} rows hold only {len(prompts)} distinct prompts")
    unanswered = [problem.id for problem in problems if problem.answer is None]
    if 0 < len(unanswered) < len(problems):
        notes.append(f"no answer in {len(unanswered)} of {len(problems)} rows (first: id {unanswered[0]})")
    return notes
