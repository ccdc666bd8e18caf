import inspect
import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from fgrpo.verifiers.ifeval.instructions import INSTRUCTIONS
from fgrpo.verifiers.ifeval.text import in_language
from fgrpo.verifiers.reply import after_thinking
from fgrpo.verifiers.verdict import Attempt, Grader, Verdict


class IFEvalGrader(Grader):
    """`correct` is prompt-level strict accuracy: the unmodified response follows every instruction."""

    needs_answer = False
    checks_problems = True

    def grade(self, attempts: Sequence[Attempt]) -> list[Verdict]:
        return [self._grade(attempt) for attempt in attempts]

    def unreadable(self, attempt: Attempt) -> bool:
        return not _checks(attempt)  # an unknown instruction or a missing argument raises

    def warm_up(self) -> None:
        in_language("Load the profiles.", "en")

    def _grade(self, attempt: Attempt) -> Verdict:
        reply = after_thinking(attempt.completion, attempt.thinking)
        checks, lenient = _checks(attempt), _lenient_readings(reply)
        strict = [bool(reply.strip()) and check(reply) for check in checks]
        loose = [met or any(map(check, lenient)) for met, check in zip(strict, checks, strict=True)]
        scores = {
            "prompts": 1,
            "prompt_strict": all(strict),
            "prompt_loose": all(loose),
            "instructions": len(checks),
            "instructions_strict": sum(strict),
            "instructions_loose": sum(loose),
        }
        return Verdict(float(all(strict)), all(strict), scores=scores)


def _checks(attempt: Attempt) -> list[Callable[[str], bool]]:
    names, arguments = (_listed(attempt.row[column]) for column in ("instruction_id_list", "kwargs"))
    checks: list[Callable[[str], bool]] = []
    for name, given in zip(names, arguments, strict=True):
        check = INSTRUCTIONS[name]
        # The hub's copy gives each instruction every argument, with null for those it does not use.
        wanted = {key: given[key] for key in list(inspect.signature(check).parameters)[1:]}
        if None in wanted.values():
            raise ValueError(f"{name} lacks an argument")
        checks.append(partial(check, **wanted))
    return checks


def _listed(value: Any) -> list[Any]:
    return json.loads(value) if isinstance(value, str) else value  # a CSV cell is text


def _lenient_readings(reply: str) -> list[str]:
    """Return the reply's variants for loose accuracy: without its first line, last line or asterisks."""
    lines = reply.split("\n")
    trimmed = [reply, *("\n".join(kept).strip() for kept in (lines[1:], lines[:-1], lines[1:-1]))]
    readings = dict.fromkeys([*trimmed, *(text.replace("*", "") for text in trimmed)])
    return [text for text in readings if text.strip()]
