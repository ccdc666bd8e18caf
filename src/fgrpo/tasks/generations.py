"""Completions that other tools made, each with its problem."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from fgrpo.errors import InputError, located
from fgrpo.tasks.files import read_rows
from fgrpo.tasks.layouts import Layout, Row, cell, recognise
from fgrpo.tasks.problem import Problem
from fgrpo.tasks.settings import ColumnSettings
from fgrpo.tasks.sources import read_table

_COMPLETIONS = (
    *("completion", "completions", "response", "responses", "generation", "generations", "output", "outputs"),
    *("generated_text", "model_output", "prediction", "predictions", "resps", "samples"),
)
_ENDINGS = ("finish_reason", "finish_reasons", "finished")


@dataclass(frozen=True)
class Generation:
    place: str
    own: Problem  # as the row itself states it
    problem: Problem | None  # the one to grade by; None if the data has no match
    completions: list[tuple[str, bool]]  # text, and whether it ended by itself


def read_generations(
    path: Path, named: ColumnSettings, completion_columns: Sequence[str], data: Sequence[Problem] | None
) -> list[Generation]:
    if not path.is_file():
        raise InputError(f"There is no file {str(path)!r}.")
    rows, columns = read_table(str(path), read_rows(path))
    with located(str(path)):
        layout = recognise(columns, named)
        sources = [columns.find((), name) for name in completion_columns] or [columns.find(_COMPLETIONS)]
        if sources == [None]:
            raise InputError(
                f"none of {columns} is known to hold completions. Name one with --completion-column."
            )
        if data is not None and not (layout.prompt or layout.id) and len(rows) != len(data):
            raise InputError(
                f"its {len(rows)} rows have no prompt or id by which to join the {len(data)} problems."
            )
    endings = columns.find(_ENDINGS)
    join = _Join(data, layout) if data is not None else None
    generations = []
    for index, (place, row) in enumerate(rows):
        with located(f"{path}, {place}"):
            # Without the completions, which would otherwise go to the verifier again with each of them.
            own = layout.read({key: value for key, value in row.items() if key not in sources}, index)
            completions = [found for source in sources for found in _completions(row, source, endings)]
        generations.append(Generation(place, own, join(own, index) if join else own, completions))
    return generations


class _Join:
    """By prompt, also inside a template, then by id; with neither, by position."""

    def __init__(self, data: Sequence[Problem], layout: Layout) -> None:
        self._data, self._layout = data, layout
        self._by_key = {problem.key: problem for problem in reversed(data)}
        self._by_id = {problem.id: problem for problem in reversed(data)}
        self._wrapped = cache(lambda key: max((k for k in self._by_key if k in key), key=len, default=""))

    def __call__(self, own: Problem, index: int) -> Problem | None:
        if not (self._layout.prompt or self._layout.id):
            return self._data[index]
        by_id = self._by_id.get(own.id) if self._layout.id else None
        if not self._layout.prompt or (by_id and by_id.key == own.key):
            return by_id
        return self._by_key.get(own.key) or self._by_key.get(self._wrapped(own.key)) or by_id


def _completions(row: Row, column: str | None, endings: str | None) -> list[tuple[str, bool]]:
    found = _flatten(cell(row, column), column)
    reasons = cell(row, endings)
    if not isinstance(reasons, list):
        reasons = [reasons] * len(found)
    if len(reasons) != len(found):
        raise InputError(f"it has {len(found)} completions, but {len(reasons)} values in {endings!r}.")
    cut_off = ("length", "max_tokens", "false")
    return [
        (text, str(own or reason).lower() not in cut_off)
        for (text, own), reason in zip(found, reasons, strict=True)
    ]


def _flatten(value: Any, column: str | None) -> list[tuple[str, str | None]]:
    """Texts, each with its own finish reason if it has one."""
    if isinstance(value, str):
        return [(value, None)]
    if isinstance(value, int | float):
        return [(getattr(value, "text", str(value)), None)]
    if isinstance(value, list) and value:
        if any(cell(item, "role") in ("user", "system", "tool") for item in value):
            value = value[-1:]  # one conversation, not several completions
        return [found for item in value for found in _flatten(item, column)]
    if isinstance(value, Mapping):
        for key in ("text", "content", "message.content", "completion", "response"):
            if isinstance(text := cell(value, key), str):
                return [(text, value.get("finish_reason"))]
    raise InputError(
        f"the completion ({column!r}) must be text, a message, or a list of them, not {value!r:.40}."
    )
