"""Which columns hold the prompt, the gold answer and the id, and how to read them."""

import random
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from fgrpo.data import limits
from fgrpo.data.problem import Messages, Problem
from fgrpo.data.settings import ColumnSettings
from fgrpo.errors import InputError, suggestion
from fgrpo.verifiers.gold import as_text, extract_gold, parse_list

Row = Mapping[str, Any]

# In order of preference.
_PROMPTS = ("prompt", "problem", "question", "messages", "query", "input")
_ANSWERS = (
    "reward_model.ground_truth",
    "final_answer",
    "answer",
    "ground_truth",
    "gold",
    "target",
    "solution",
)
_IDS = ("problem_id", "id", "unique_id", "key", "idx", "record id", "extra_info.index")
_OPTIONS = ("correct answer", "incorrect answer 1", "incorrect answer 2", "incorrect answer 3")


class RowVerifiers(NamedTuple):
    """What a row may say about how it is graded."""

    names: Collection[str]  # the verifiers that it may name
    overridden: bool  # as by --verifier: its `error` column and any other name are then ignored


@dataclass(frozen=True)
class Layout:
    prompt: str | None
    answer: str | None
    id: str | None
    options: tuple[str, ...] = ()  # multiple choice: the right option's column, then the wrong ones'

    def describe(self) -> str:
        answer = f"answer from {self.answer!r}" if self.answer else "no answer column"
        if self.options:
            answer = "options shuffled by a fixed seed, the answer a letter"
        ids = f"id from {self.id!r}" if self.id else "rows numbered from 0"
        return f"prompt from {self.prompt!r}, {answer}, {ids}"

    def read(self, row: Row, index: int, row_verifiers: RowVerifiers) -> Problem:
        name = as_text(cell(row, self.id)) or str(index)
        prompt = _prompt(cell(row, self.prompt), self.prompt) if self.prompt else ""
        options = [as_text(cell(row, column)) for column in self.options]
        _check_length("prompt", [prompt] if isinstance(prompt, str) else [m["content"] for m in prompt])
        if any(options):
            return Problem(name, *_multiple_choice(str(prompt), options), row, "choice")
        value = cell(row, self.answer)
        _check_length("answer", [as_text(value)])
        if limits.too_deep(parse_list(value)):
            raise InputError(f"the answer is nested over {limits.NESTING} levels deep, which is the limit.")
        answer = extract_gold(value) or None
        verifier = _verifier(row, row_verifiers) or ("math" if answer else None)
        if verifier not in ("math", "choice"):
            answer = as_text(value) or None  # a box or #### marks the final answer only in math
        tolerance = 0.0 if row_verifiers.overridden else stated_error(row)
        raw = value if isinstance(value, list | Mapping | str) else as_text(value) or None
        raw = None if raw == answer else raw
        return Problem(name, prompt, answer, row, verifier, absolute_tolerance=tolerance, raw_answer=raw)


class Columns:
    """The column names that occur in any row. They are matched without regard to letter case."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self._rows = rows
        self._spellings: dict[str, list[str]] = {}
        for name in _columns(rows):
            self._spellings.setdefault(name.strip().lower(), []).append(name)
        self._names = {key: names[0] for key, names in self._spellings.items()}

    def __str__(self) -> str:
        names = [f"{name!r:.60}" for name in islice(self._names.values(), 41)]
        return f"the columns ({', '.join(names if len(names) <= 40 else [*names[:40], '...'])})"

    def find(self, usual: Sequence[str], given: str | None = None) -> str | None:
        """Return the column that the user named, or else the first of the usual names that is present."""
        if given is not None and given.strip().lower() not in self._names:
            raise InputError(f"{given!r} is not among {self}.{suggestion(given, self._names.values())}")
        key = next((name for name in usual if name in self._names), None) if given is None else given
        names = self._spellings.get((key or "").strip().lower(), []) if key is not None else []
        if given in names:
            return given
        if len(names) > 1 and any(len(set(names).intersection(row)) > 1 for row in self._rows):
            raise InputError(
                f"it has both {names[0]!r} and {names[1]!r}. Name one exactly, with a column flag."
            )
        return names[0] if names else None


def detect_layout(columns: Columns, named: ColumnSettings) -> Layout:
    options = [found for name in _OPTIONS if (found := columns.find([name]))]
    return Layout(
        prompt=columns.find(_PROMPTS, named.prompt_column),
        answer=columns.find(_ANSWERS, named.answer_column),
        id=columns.find(_IDS, named.id_column),
        options=tuple(options) if named.answer_column is None and len(options) == len(_OPTIONS) else (),
    )


def known_names(named: ColumnSettings, *others: str) -> set[str]:
    given = filter(None, (named.prompt_column, named.answer_column, named.id_column, *others))
    return {name.strip().lower() for name in (*_PROMPTS, *_ANSWERS, *_IDS, *_OPTIONS, *given)}


def _check_length(part: str, texts: Sequence[str]) -> None:
    if sum(map(len, texts)) > limits.FIELD_LENGTH:
        raise InputError(f"the {part} is over {limits.FIELD_LENGTH:,} characters long, which is the limit.")


def _verifier(row: Row, allowed: RowVerifiers) -> str | None:
    """Choose the built-in verifier for one row, so that a file may mix benchmarks."""
    if named := cell(row, "verifier"):
        if isinstance(named, str) and named in allowed.names:
            return named
        if not allowed.overridden:
            raise InputError(
                f"its verifier is {named!r:.60}, but a row may name only {', '.join(allowed.names)}. "
                "Pass --verifier to ignore that column."
            )
    if row.get("instruction_id_list"):
        return "ifeval"
    if cell(row, "metadata.source_dataset"):
        return "reasoning-gym"
    extra = row.get("extra_info")
    return "synlogic" if isinstance(extra, Mapping) and "game_data_str" in extra else None


def stated_error(row: Row) -> float:
    """OlympiadBench gives some answers an absolute tolerance, or one for each of their parts."""
    if "final_answer" not in row:
        return 0.0
    try:
        return max(
            (float(part) for part in as_text(row.get("error")).split(",") if part.strip()), default=0.0
        )
    except ValueError:
        raise InputError(
            f"its 'error' column is read as the tolerance of 'final_answer', but holds {row['error']!r:.60}. "
            "Pass --verifier to ignore that column."
        ) from None


def _columns(rows: Sequence[Row], prefix: str = "") -> list[str]:
    """List the column names in any row, with nested ones as `outer.inner`."""
    nested: dict[str, list[Row]] = {}
    for row in rows:
        for name, value in row.items():
            inner = nested.setdefault(name, [])
            if isinstance(value, dict):
                inner.append(value)
    return [
        found
        for name, inner in nested.items()
        for found in (prefix + name, *_columns(inner, f"{prefix}{name[:200]}."))
    ]


def cell(row: Any, column: str | None) -> Any:
    """Return a row's value in a column, ignoring letter case. A dot reaches into a nested field."""
    if column is None or not isinstance(row, Mapping):
        return None
    if column in row:
        return row[column]
    wanted = column.strip().lower()
    for name in row:
        if name.strip().lower() == wanted:
            return row[name]
    outer, dot, inner = column.partition(".")
    return cell(cell(row, outer), inner) if dot else None


def _prompt(value: Any, column: str) -> str | Messages:
    if isinstance(value, str) and value.strip():
        return value
    if isinstance(value, str) or not value:
        raise InputError(f"the prompt ({column!r}) is missing or empty.")
    if not isinstance(value, list) or not all(
        isinstance(m, Mapping) and isinstance(m.get(part), str) for m in value for part in ("role", "content")
    ):
        raise InputError(f"the prompt ({column!r}) must be text, or messages with a role and text content.")
    if column.lower() == "messages" and value[-1]["role"] == "assistant" and len(value) > 1:
        return value[:-1]  # a whole conversation, whose last turn would give the answer away
    return value


def _multiple_choice(question: str, options: list[str]) -> tuple[str, str]:
    if not all(options):
        raise InputError("an option of the multiple-choice question is empty.")
    rng = random.Random(question)
    order = sorted(range(len(options)), key=lambda _: rng.random())
    lines = [f"{'ABCD'[place]}) {options[option]}" for place, option in enumerate(order)]
    request = "Give the letter of the correct option in \\boxed{}."
    return "\n".join([question.strip(), "", *lines, "", request]), "ABCD"[order.index(0)]
