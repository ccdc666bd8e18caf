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
_IDS = ("id", "problem_id", "unique_id", "key", "idx", "record id", "extra_info.index")
_OPTIONS = ("correct answer", "incorrect answer 1", "incorrect answer 2", "incorrect answer 3")
_OWN_VERIFIER = {"instruction_id_list": "IFEval", "extra_info.game_data_str": "SynLogic"}
_WORKED_GOLD = re.compile(r"(?:####|\nA:)[ \t]*([^\n]*)$")


@dataclass(frozen=True)
class Layout:
    prompt: str
    answer: str | None
    id: str | None
    options: tuple[str, ...] = ()  # multiple choice: the right option's column, then the wrong ones'
    special: str | None = None  # a benchmark that a gold answer cannot grade

    def describe(self) -> str:
        answer = f"answer from {self.answer!r}" if self.answer else "no answer column"
        if self.options:
            answer = "options shuffled by a fixed seed, the answer a letter"
        ids = f"id from {self.id!r}" if self.id else "rows numbered from 0"
        return f"{self.special + ', ' if self.special else ''}prompt from {self.prompt!r}, {answer}, {ids}"

    def read(self, row: Row, index: int) -> Problem:
        name = _cell(row, self.id)
        prompt = _prompt(_cell(row, self.prompt), self.prompt)
        if self.options:
            prompt, answer = _multiple_choice(str(prompt), [_written(_cell(row, c)) for c in self.options])
            return Problem(_written(name) or str(index), prompt, answer, row)
        return Problem(_written(name) or str(index), prompt, _gold(_cell(row, self.answer)) or None, row)


def recognise(rows: Sequence[Row], named: ColumnSettings) -> Layout:
    columns = {name.strip().lower(): name for name in _columns(rows)}

    def find(setting: str, usual: Sequence[str]) -> str | None:
        given = getattr(named, setting)
        if given is None:
            return next((columns[name] for name in usual if name in columns), None)
        if given.strip().lower() not in columns:
            raise InputError(
                f"{setting} {given!r} is not among {listed}.{suggestion(given, columns.values())}"
            )
        return given if given in columns.values() else columns[given.strip().lower()]

    listed = f"the columns ({', '.join(map(repr, columns.values()))})"
    prompt = find("prompt_column", _PROMPTS)
    if prompt is None:
        raise InputError(f"none of {listed} is known to hold a prompt. Name one with --prompt-column.")
    choice = named.answer_column is None and all(name in columns for name in _OPTIONS)
    return Layout(
        prompt=prompt,
        answer=find("answer_column", _ANSWERS),
        id=find("id_column", _IDS),
        options=tuple(columns[name] for name in _OPTIONS) if choice else (),
        special=next((name for column, name in _OWN_VERIFIER.items() if column in columns), None),
    )


def _columns(rows: Sequence[Row], prefix: str = "") -> list[str]:
    """The names in any row, with nested ones as `outer.inner`."""
    names = []
    for name in dict.fromkeys(name for row in rows for name in row):
        nested = [row[name] for row in rows if isinstance(row.get(name), Mapping)]
        names += [prefix + name, *_columns(nested, f"{prefix}{name}.")]
    return names


def _cell(row: Any, column: str | None) -> Any:
    if column is None or not isinstance(row, Mapping):
        return None
    outer, dot, inner = column.partition(".")
    return row[column] if column in row else _cell(row.get(outer), inner) if dot else None


def _prompt(value: Any, column: str) -> str | Messages:
    if isinstance(value, str) and value.strip():
        return value
    if isinstance(value, str) or not value:
        raise InputError(f"the prompt ({column!r}) is missing or empty.")
    if not isinstance(value, list) or not all(
        isinstance(_cell(message, part), str) for message in value for part in ("role", "content")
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
