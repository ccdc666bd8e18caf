"""Read completions that another tool generated, and match each to its problem."""

import logging
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

from fgrpo.data.files import collect_rows, read_data_file
from fgrpo.data.layouts import Columns, Layout, Row, RowVerifiers, cell, detect_layout, known_names
from fgrpo.data.problem import Problem
from fgrpo.data.settings import ColumnSettings
from fgrpo.errors import InputError, error_location

log = logging.getLogger(__name__)

_COMPLETIONS = (
    *("completion", "completions", "response", "responses", "generation", "generations", "output", "outputs"),
    *("generated_text", "model_output", "prediction", "predictions", "resps", "samples"),
)
_ENDINGS = ("finish_reason", "finish_reasons", "finished")


@dataclass(frozen=True)
class Generation:
    place: str
    own: Problem  # as the row itself states it
    problem: Problem | None  # the problem that grades it, or None if the data has no match
    completions: list[tuple[str | None, bool]]  # the text (None if its request failed), and if it finished


def read_generations(
    path: Path,
    named: ColumnSettings,
    completion_columns: Sequence[str],
    data: Sequence[Problem] | None,
    row_verifiers: RowVerifiers,
) -> list[Generation]:
    if not path.is_file():
        raise InputError(f"There is no file {str(path)!r}.")
    known = known_names(named, *_COMPLETIONS, *completion_columns)
    rows = collect_rows(str(path), read_data_file(path, named.encoding, known))
    columns = Columns([row for _, row in rows])
    with error_location(str(path)):
        layout = detect_layout(columns, named)
        sources = [columns.find((), name) for name in completion_columns] or _usual_column(columns)
        if data is not None and not (layout.prompt or layout.id) and len(rows) != len(data):
            raise InputError(
                f"its {len(rows)} rows have no prompt or id by which to join the {len(data)} problems."
            )
    endings = columns.find(_ENDINGS)
    join = _Join(data, layout) if data is not None else None
    generations = []
    for index, (place, row) in enumerate(rows):
        with error_location(f"{path}, {place}"):
            # The completions are removed, or all of them would be sent to the verifier with each one.
            rest = {key: value for key, value in row.items() if key not in sources}
            own = layout.read(rest, index, row_verifiers)
            completions = [found for source in sources for found in _completions(row, source, endings)]
        generations.append(Generation(place, own, join(own, index) if join else own, completions))
    ways = ", ".join(f"{count:,} by {way}" for way, count in (+join.ways).items()) if join else ""
    gold = f"rows joined to the data: {ways or 'none'}" if join else f"answers from {layout.answer!r}"
    log.info("%s: completions from %s; %s.", path, ", ".join(map(repr, sources)), gold)
    return generations


def _usual_column(columns: Columns) -> list[str | None]:
    found = [column for name in _COMPLETIONS if (column := columns.find([name]))]
    if len(found) != 1:
        doubt = f"both {found[0]!r} and {found[1]!r} may" if found else f"none of {columns} is known to"
        raise InputError(f"{doubt} hold the completions. Name the column with --completion-column.")
    return [*found]


class _Join:
    """Matches rows to problems by prompt (even inside a template), then by id, and otherwise by position."""

    def __init__(self, data: Sequence[Problem], layout: Layout) -> None:
        self._data, self._layout = data, layout
        self._by_key = {problem.key: problem for problem in reversed(data)}
        shared = {problem.id.rpartition("#")[0] for problem in data}  # ids that name several problems
        self._by_id = {problem.id: problem for problem in data if problem.id not in shared}
        self._inside = cache(self._last_inside)
        self._template = "", ""  # the text before and after the last prompt that was found
        self.ways: Counter[str] = Counter()

    def __call__(self, own: Problem, index: int) -> Problem | None:
        way, problem = self._match(own, index)
        self.ways[way] += problem is not None
        return problem

    def _match(self, own: Problem, index: int) -> tuple[str, Problem | None]:
        by_id = self._by_id.get(own.id) if self._layout.id else None
        if not self._layout.prompt:
            return ("id", by_id) if self._layout.id else ("position", self._data[index])
        if by_id and by_id.key == own.key:
            return "prompt", by_id
        if own.key in self._by_key:
            return "prompt", self._by_key[own.key]
        if inside := self._inside(own.key):
            return "a prompt inside a template", inside
        return "id, though the prompt differs", by_id

    @cached_property
    def _by_word(self) -> dict[str, list[str]]:
        """Index each prompt by its rarest word or word pair, so that few prompts need to be searched for."""
        counts = Counter(term for key in self._by_key for term in _terms(key))
        index: dict[str, list[str]] = {}
        for key in self._by_key:
            index.setdefault(min(_terms(key), key=counts.__getitem__), []).append(key)
        return index

    def _last_inside(self, text: str) -> Problem | None:
        """Find the last problem that the text contains, since few-shot examples precede the question."""
        before, after = self._template
        inner = text.removeprefix(before).removesuffix(after)
        if inner in self._by_key and before + inner + after == text:
            return self._by_key[inner]
        ends = [
            (found.end(), len(key), key)
            for word in _terms(text)
            for key in self._by_word.get(word, ())
            if key in text
            for found in re.finditer(rf"(?<!\w){re.escape(key)}(?!\w|[.,]\d)", text)
        ]
        if not ends:
            return None
        end, length, key = max(ends)
        self._template = text[: end - length], text[end:]
        return self._by_key[key]


def _terms(text: str) -> set[str]:
    words = re.findall(r"\w+", text)
    return {"", *words, *map(" ".join, pairwise(words))}


def _completions(row: Row, column: str | None, endings: str | None) -> list[tuple[str | None, bool]]:
    found = _flatten(cell(row, column), column)
    reasons = cell(row, endings)
    if not isinstance(reasons, list):
        reasons = [reasons] * len(found)
    if len(reasons) != len(found):
        raise InputError(f"it has {len(found)} completions, but {len(reasons)} values in {endings!r}.")
    return [(text, _finished(own or reason)) for (text, own), reason in zip(found, reasons, strict=True)]


def _finished(reason: Any) -> bool:
    return str(cell(reason, "type") or reason).lower() not in ("length", "max_tokens", "false", "0")


def _flatten(value: Any, column: str | None) -> list[tuple[str | None, Any]]:
    """Return the completions in a cell, each with its own finish reason if it has one."""
    if value is None or isinstance(value, str):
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
