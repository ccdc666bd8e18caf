"""The correct completions of a problem, where its verifier accepts only a known list."""

from collections.abc import Iterable
from typing import Any

from fgrpo.data.problem import Problem
from fgrpo.tasks.registry import TASKS
from fgrpo.verifiers.exact_match import EXACT_MATCH, accepted_completions


def listed_solutions(problem: Problem, verifier: str | None) -> list[tuple[str, ...]]:
    """Return each solution's accepted spellings, the usual one first, or nothing if they are unknown."""
    name = verifier or problem.verifier or ""
    if name == EXACT_MATCH:
        return [*accepted_completions(problem.attempt().answer)]
    return [(text,) for text in TASKS[name].solutions(problem)] if name in TASKS else []


def scores_exactly(problems: Iterable[Problem], verifier: str | None, tokenizer: Any) -> bool:
    """Return whether `listed_solutions` has every text that the model can write and the verifier accepts."""
    # One verifier and one token limit are used for all, so a source's own rule that out.
    names = {
        (verifier or problem.verifier or "")
        * problem.overrides.keys().isdisjoint(("verifier", "max_new_tokens"))
        for problem in problems
    } - {EXACT_MATCH}
    return all(name in TASKS and TASKS[name].scores_exactly(tokenizer) for name in names)
