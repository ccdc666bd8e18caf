import logging
from collections.abc import Sequence
from typing import Self

from fgrpo.verifiers.eval_guard import only_arithmetic
from fgrpo.verifiers.gold import extract_gold
from fgrpo.verifiers.math.extract import final_answer
from fgrpo.verifiers.math.restating import restates
from fgrpo.verifiers.settings import VerifierSettings
from fgrpo.verifiers.verdict import Attempt, Grader, Verdict


class MathGrader(Grader):
    """The methods import sympy when they run, so that only the worker processes load it."""

    checks_problems = True

    def __init__(self, tolerance: float | None = None) -> None:
        self._tolerance = tolerance

    @classmethod
    def from_settings(cls, settings: VerifierSettings) -> Self:
        return cls(settings.tolerance)

    def read_gold(self, attempt: Attempt) -> str | None:
        return extract_gold(attempt.answer) or None

    def grade(self, attempts: Sequence[Attempt]) -> list[Verdict]:
        with only_arithmetic():  # sympy evaluates any string that reaches one of its functions
            return [self._grade(attempt) for attempt in attempts]

    def _grade(self, attempt: Attempt) -> Verdict:
        from fgrpo.verifiers.math.compare import Tolerance, canonical, equivalent

        given = final_answer(attempt.completion, attempt.finished, attempt.thinking)
        if not (given and attempt.answer):
            return Verdict.binary(False)
        relative = attempt.tolerance if self._tolerance is None else self._tolerance
        correct = equivalent(attempt.answer, given, Tolerance(relative, attempt.absolute_tolerance))
        asked = attempt.prompt
        text = (
            asked if isinstance(asked, str) else " ".join(m["content"] for m in asked if m["role"] == "user")
        )
        if correct and restates(given, attempt.answer, text):
            return Verdict.binary(False)
        return Verdict.binary(correct, canonical(given))

    def unreadable(self, attempt: Attempt) -> bool:
        from fgrpo.verifiers.math.structure import read

        with only_arithmetic():
            return read(attempt.answer or "") is None

    def warm_up(self) -> None:
        # math-verify warns that its signal-based timeout is off. The worker pool's timeout replaces it.
        logging.getLogger("math_verify").setLevel(logging.ERROR)
        self.grade([Attempt(r"\boxed{\frac{x}{\sqrt{2}}}", r"\frac{\sqrt{2} x}{2}")])
