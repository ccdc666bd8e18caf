import json as json_module
import logging
from typing import Annotated, Any

from cyclopts import Parameter

from fgrpo.cli.flags import with_flags
from fgrpo.cli.output import printable
from fgrpo.errors import InputError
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
    json: Annotated[bool, Parameter(negative=())] = False,
    limit: int | None = None,
    **columns: Any,
) -> None:
    """Show what is read from a data source, and how.

    Args:
        source: A file, a hub dataset NAME[:CONFIG][@SPLIT], or maze:SIZE.
        json: Print each problem's id, prompt and answer as a line of JSON.
        limit: How many problems to show; unless set 3, or with --json all (1,000 of a maze's).
    """
    if limit is not None and limit < 0:
        raise InputError(f"--limit cannot be negative, and is {limit}.")
    found = load_problems(source, ColumnSettings.from_values(columns))
    for note in found.notes:
        log.warning("%s: %s.", source, note)
    if json:
        for problem in found.problems[: 1000 if limit is None and found.generated else limit]:
            print(json_module.dumps({"id": problem.id, "prompt": problem.prompt, "answer": problem.answer}))
    else:
        print(printable("\n".join(_summary(found, 3 if limit is None else limit))))
        _check_answers(found)


def _summary(found: ProblemSet, limit: int) -> list[str]:
    lines = [
        f"Source:   {found.source}",
        f"Problems: {len(found.problems):,}",
        f"Layout:   {found.layout}",
        f"Verifier: {found.verifier or 'none built in; pass --verifier FILE.py:FUNCTION to train'}",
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
    if found.verifier is None or found.generated:
        return
    from fgrpo.verifiers.verifier import Verifier

    with Verifier(found.verifier, VerifierSettings()) as verifier:
        unusable = verifier.unusable_answers(problem.answer for problem in found.problems)
    for problem in found.problems:
        if problem.answer and problem.answer in unusable:
            log.warning(
                "Training leaves out id %s, whose answer is unreadable: %s",
                problem.id,
                _brief(problem.answer),
            )
