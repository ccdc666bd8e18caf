"""Which columns hold the prompt, the gold answer and the id, and how to read them."""

import json
import math
import random
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from fgrpo.errors import InputError, suggestion
from fgrpo.latex import last_box
from fgrpo.tasks.files import WrittenFloat
from fgrpo.tasks.problem import Messages, Problem
from fgrpo.tasks.settings import ColumnSettings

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
_VERIFIERS = ("math", "choice", "ifeval", "maze", "reasoning-gym", "synlogic")
_WORKED_GOLD = re.compile(r"(?:####|\nA:)[ \t]*([^\n]*)$")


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

    def read(self, row: Row, index: int) -> Problem:
        name = _written(cell(row, self.id)) or str(index)
        prompt = _prompt(cell(row, self.prompt), self.prompt) if self.prompt else ""
        options = [_written(cell(row, column)) for column in self.options]
        if any(options):
            return Problem(name, *_multiple_choice(str(prompt), options), row, "choice")
        value = cell(row, self.answer)
        answer = _gold(value) or None
        verifier = _verifier(row) or ("math" if answer else None)
        if verifier not in ("math", "choice"):
            answer = _written(value) or None  # not mathematics, so a box or #### in it means nothing
        return Problem(name, prompt, answer, row, verifier, absolute_tolerance=_stated_error(row))


class Columns:
    """The names in any row, matched in any letter case."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self._names = {name.strip().lower(): name for name in _columns(rows)}

    def __str__(self) -> str:
        return f"the columns ({', '.join(map(repr, self._names.values()))})"

    def find(self, usual: Sequence[str], given: str | None = None) -> str | None:
        """The column that the user named, or else the first usual one."""
        if given is None:
            return next((self._names[name] for name in usual if name in self._names), None)
        if given.strip().lower() not in self._names:
            raise InputError(f"{given!r} is not among {self}.{suggestion(given, self._names.values())}")
        return self._names[given.strip().lower()]


def recognise(columns: Columns, named: ColumnSettings) -> Layout:
    options = [found for name in _OPTIONS if (found := columns.find([name]))]
    return Layout(
        prompt=columns.find(_PROMPTS, named.prompt_column),
        answer=columns.find(_ANSWERS, named.answer_column),
        id=columns.find(_IDS, named.id_column),
        options=tuple(options) if named.answer_column is None and len(options) == len(_OPTIONS) else (),
    )


def _verifier(row: Row) -> str | None:
    """Decided row by row, so that one file may mix benchmarks."""
    if named := row.get("verifier"):
        # A data file must not be able to run code, so FILE.py:FUNCTION is no choice here.
        if named not in _VERIFIERS:
            raise InputError(f"its verifier is {named!r}, but a row may name only {', '.join(_VERIFIERS)}.")
        return named
    if row.get("instruction_id_list"):
        return "ifeval"
    if cell(row, "metadata.source_dataset"):
        return "reasoning-gym"
    extra = row.get("extra_info")
    return "synlogic" if isinstance(extra, Mapping) and "game_data_str" in extra else None


def _stated_error(row: Row) -> float:
    """OlympiadBench gives some answers an absolute tolerance, or one for each of their parts."""
    if "final_answer" not in row:
        return 0.0
    try:
        return max(
            (float(part) for part in _written(row.get("error")).split(",") if part.strip()), default=0.0
        )
    except ValueError:
        raise InputError(f"its tolerance ('error') is not a number: {row['error']!r}.") from None


def _columns(rows: Sequence[Row], prefix: str = "") -> list[str]:
    """The names in any row, with nested ones as `outer.inner`."""
    names = []
    for name in dict.fromkeys(name for row in rows for name in row):
        nested = [row[name] for row in rows if isinstance(row.get(name), Mapping)]
        names += [prefix + name, *_columns(nested, f"{prefix}{name}.")]
    return names


def cell(row: Any, column: str | None) -> Any:
    if column is None or not isinstance(row, Mapping):
        return None
    outer, dot, inner = column.partition(".")
    return row[column] if column in row else cell(row.get(outer), inner) if dot else None


def _prompt(value: Any, column: str) -> str | Messages:
    if isinstance(value, str) and value.strip():
        return value
    if isinstance(value, str) or not value:
        raise InputError(f"the prompt ({column!r}) is missing or empty.")
    if not isinstance(value, list) or not all(
        isinstance(cell(message, part), str) for message in value for part in ("role", "content")
    ):
        raise InputError(f"the prompt ({column!r}) must be text, or messages with a role and text content.")
    if column.lower() == "messages" and value[-1]["role"] == "assistant" and len(value) > 1:
        return value[:-1]  # a whole conversation, whose last turn would give the answer away
    return value


def _gold(value: Any) -> str:
    """The final answer, whether it stands alone, in a list, or at the end of a worked solution."""
    if isinstance(value, str) and value.startswith('["'):
        try:
            value = json.loads(value)
        except ValueError:
            return value
    if isinstance(value, list):
        return ", ".join(map(_gold, value))
    text = _written(value)
    if worked := _WORKED_GOLD.search(text):
        return worked[1].strip()
    return (last_box(text) or text).strip()


def _written(value: Any) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, WrittenFloat):
        return value.text
    if isinstance(value, str | int | float | Decimal):
        return str(value).strip()
    return json.dumps(value, ensure_ascii=False, default=str)


def _multiple_choice(question: str, options: list[str]) -> tuple[str, str]:
    if not all(options):
        raise InputError("an option of the multiple-choice question is empty.")
    rng = random.Random(question)
    order = sorted(range(len(options)), key=lambda _: rng.random())
    lines = [f"{'ABCD'[place]}) {options[option]}" for place, option in enumerate(order)]
    request = "Give the letter of the correct option in \\boxed{}."
    return "\n".join([question.strip(), "", *lines, "", request]), "ABCD"[order.index(0)]
