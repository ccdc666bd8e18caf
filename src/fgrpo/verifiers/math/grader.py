import logging
from collections.abc import Sequence

from fgrpo.verifiers.math.extract import final_answer
from fgrpo.verifiers.verdict import Attempt, Grader, Verdict


class MathGrader(Grader):
    """Its methods import sympy themselves, so that only the workers pay for it."""

    def __init__(self, tolerance: float = 0.0) -> None:
        self._tolerance = tolerance

    def grade(self, attempts: Sequence[Attempt]) -> list[Verdict]:
        from fgrpo.verifiers.math.compare import equivalent

        verdicts = []
        for attempt in attempts:
            given = final_answer(attempt.completion, attempt.finished, attempt.thinking)
            correct = bool(given and attempt.answer and equivalent(attempt.answer, given, self._tolerance))
            verdicts.append(Verdict.binary(correct))
        return verdicts

    def unreadable(self, answer: str) -> bool:
        from fgrpo.verifiers.math.structure import read

        return read(answer) is None

    def warm_up(self) -> None:
        # math-verify warns that its signal-based timeout is off. The pool's deadline replaces it.
        logging.getLogger("math_verify").setLevel(logging.ERROR)
        self.grade([Attempt(r"\boxed{\frac{x}{\sqrt{2}}}", r"\frac{\sqrt{2} x}{2}")])
