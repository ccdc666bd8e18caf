"""reasoning-gym's own scorers. Some call `eval` on model output; `eval_guard` allows only arithmetic."""

import json
import re
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from fgrpo.errors import InputError
from fgrpo.verifiers.eval_guard import only_arithmetic
from fgrpo.verifiers.latex import last_box
from fgrpo.verifiers.math.extract import final_answer
from fgrpo.verifiers.reply import after_thinking, last_tagged
from fgrpo.verifiers.verdict import Attempt, Grader, Verdict


class GymGrader(Grader):
    """Only a full score is correct. Partial credit is dropped, because some tasks give it to any text."""

    needs_answer = False  # a task with many solutions stores none
    checks_problems = True

    def __init__(self) -> None:
        if (found := find_spec("reasoning_gym")) is None:
            raise InputError("reasoning-gym is not installed: pip install reasoning-gym")
        self._folder = Path(str(found.origin)).parent

    def grade(self, attempts: Sequence[Attempt]) -> list[Verdict]:
        given = [(attempt, _given(attempt)) for attempt in attempts]
        with only_arithmetic(self._folder):
            return [
                Verdict.binary(
                    bool(text and _task(a).score_answer(text, dict(a.row)) >= 1), text and text[:200]
                )
                for a, text in given
            ]

    def unreadable(self, attempt: Attempt) -> bool:
        return _task(attempt) is None

    def warm_up(self) -> None:
        import reasoning_gym  # noqa: F401


def _given(attempt: Attempt) -> str | None:
    text = after_thinking(attempt.completion, attempt.thinking)
    if (tagged := last_tagged(text)) is not None:
        return tagged
    if re.fullmatch(r"-?[\d.]+", attempt.answer or ""):
        return final_answer(text, attempt.finished)
    return last_box(text) or (text.strip() if attempt.finished else None)


def _task(attempt: Attempt) -> Any:
    return _create(attempt.row["metadata"]["source_dataset"], json.dumps(attempt.row.get("options") or {}))


@cache
def _create(name: str, options: str) -> Any:
    from reasoning_gym.factory import DATASETS, create_dataset

    return create_dataset(name, **json.loads(options)) if name in DATASETS else None
