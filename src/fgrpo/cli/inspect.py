import json as json_module
import logging
from itertools import compress
from typing import Any

from fgrpo.cli.flags import Switch, with_flags
from fgrpo.errors import InputError, printable
from fgrpo.tasks.problem import ProblemSet
from fgrpo.tasks.settings import ColumnSettings
from fgrpo.tasks.sources import load_problems
from fgrpo.verifiers.settings import VerifierSettings

log = logging.getLogger(__name__)


@with_flags(ColumnSettings)
def inspect(
    source: str,
    /,
    *,
    json: Switch = False,
    limit: int | None = None,
    **columns: Any,
) -> None:
    """Show what is read from a data source, and how.

    Args:
        source: A file, a benchmark, a hub dataset NAME[:CONFIG][@SPLIT], reasoning-gym:TASK or maze:SIZE.
        json: Print each problem's id, prompt and answer as a line of JSON.
        limit: How many problems to show; unless set 3, or with --json all (1,000 generated ones).
    """
    if limit is not None and limit < 0:
        raise InputError(f"--limit cannot be negative, and is {limit}.")
    found = load_problems(source, ColumnSettings.from_values(columns))
    found.warn(source)
    if json:
        for problem in found.first(limit):
            print(json_module.dumps({"id": problem.id, "prompt": problem.prompt, "answer": problem.answer}))
    else:
        print(printable("\n".join(_summary(found, 3 if limit is None else limit))))
        _check_answers(found)


def _summary(found: ProblemSet, limit: int) -> list[str]:
    verifiers = dict.fromkeys(problem.verifier for problem in found.examined if problem.verifier)
    lines = [
        f"Source:   {found.source}",
        f"Problems: {len(found.problems):,}",
        f"Layout:   {found.layout}",
        f"Verifier: {', '.join(verifiers) or 'none built in; pass --verifier FILE.py:FUNCTION'}",
    ]
    for problem in found.problems[:limit]:
        prompt = problem.prompt
        turns = (
            [("prompt", prompt)] if isinstance(prompt, str) else [(m["role"], m["content"]) for m in prompt]
        )
        fields = [("id", problem.id), *turns, ("answer", problem.answer or "(none)")]
        lines += ["", *(f"{name + ':':<10}{_brief(text)}" for name, text in fields)]
    return lines


def _brief(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= 400 else f"{text[:400]}..."


def _check_answers(found: ProblemSet) -> None:
    from fgrpo.sampling.completion import attempt
    from fgrpo.verifiers.verifier import Verifier

    problems = [problem for problem in found.examined if problem.verifier in ("math", "choice", "ifeval")]
    with Verifier(VerifierSettings()) as verifier:
        unusable = verifier.unusable([attempt(problem) for problem in problems])
    for problem in compress(problems, unusable):
        log.warning(
            "id %s cannot be graded, and will be left out. Its answer: %s",
            problem.id,
            _brief(str(problem.answer)),
        )
