"""The `exact_match` verifier. It accepts finitely many completions, so their probability can be computed."""

from collections.abc import Sequence
from typing import Any

from fgrpo.verifiers.gold import as_text, parse_list
from fgrpo.verifiers.verdict import Attempt, Grader, Verdict

EXACT_MATCH = "exact_match"


def accepted_completions(gold: Any) -> list[tuple[str, str]]:
    """Return each listed answer alone and after a space, which a model without a chat template writes."""
    listed = parse_list(gold.strip() if isinstance(gold, str) else gold)
    answers = map(as_text, listed if isinstance(listed, list | tuple) else [listed])
    return [(answer, f" {answer}") for answer in dict.fromkeys(answers) if answer]


class ExactMatchGrader(Grader):
    whole_groups = True
    isolated = False

    def read_gold(self, attempt: Attempt) -> frozenset[str] | None:
        return frozenset(text for texts in accepted_completions(attempt.answer) for text in texts) or None

    def grade(self, attempts: Sequence[Attempt]) -> list[Verdict]:
        return [
            Verdict.binary(a.finished and a.completion in a.answer, a.completion.strip()) for a in attempts
        ]
