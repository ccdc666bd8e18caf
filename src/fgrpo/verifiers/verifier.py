"""A verdict for every attempt, in order, whatever the grader does."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Self

from fgrpo.errors import InputError, suggestion
from fgrpo.verifiers.custom import CustomGrader, RewardFunction, load_function
from fgrpo.verifiers.math.grader import MathGrader
from fgrpo.verifiers.maze import MazeGrader
from fgrpo.verifiers.pool import GraderFailure, InProcess, Workers
from fgrpo.verifiers.settings import VerifierSettings
from fgrpo.verifiers.verdict import Attempt, Grader, Verdict

_BUILT_IN: dict[str, Callable[[VerifierSettings], Grader]] = {
    "math": lambda settings: MathGrader(settings.tolerance),
    "maze": lambda _: MazeGrader(),
}


class Verifier:
    """A function passed as an object runs in this process: it may close over things that cannot be copied."""

    def __init__(self, rule: str | RewardFunction, settings: VerifierSettings) -> None:
        self._settings = settings
        self._rewards_seen: set[float] = set()
        self.grader = _build(rule, settings)
        count = settings.verifier_workers
        self._runner: Workers | InProcess
        if count == 0 or callable(rule) or not self.grader.isolated:
            self._runner = InProcess(self.grader)
        else:
            # The room's own settings, because a subclass would bring its imports into each worker.
            own = VerifierSettings(**settings.model_dump(include=set(VerifierSettings.model_fields)))
            self._runner = Workers(partial(_build, rule, own), count or min(8, os.cpu_count() or 1))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._runner.close()

    def grade(self, groups: Sequence[Sequence[Attempt]]) -> list[list[Verdict]]:
        """Each group holds attempts at one problem."""
        calls = [[group] if self.grader.whole_groups else [[one] for one in group] for group in groups]
        started = [[self._start(attempts) for attempts in group] for group in calls]
        return [[self._settled(verdict) for wait in group for verdict in wait()] for group in started]

    def unusable_answers(self, answers: Iterable[str | None]) -> set[str | None]:
        """The gold answers with which no completion could be right."""
        if not self.grader.needs_answer:
            return set()
        distinct = set(answers)
        unusable = distinct & {None}
        seconds = self._settings.verifier_timeout
        checks = {
            a: self._runner.submit("unreadable", a, seconds) for a in distinct if a and not a.isdecimal()
        }
        for answer, unreadable in checks.items():
            try:
                if unreadable():
                    unusable.add(answer)
            except GraderFailure:
                unusable.add(answer)
        return unusable

    def _start(self, attempts: Sequence[Attempt]) -> Callable[[], list[Verdict]]:
        result = self._runner.submit("grade", attempts, self._settings.verifier_timeout * len(attempts))

        def wait() -> list[Verdict]:
            try:
                return result()
            except GraderFailure as failure:
                if len(attempts) == 1:
                    return [Verdict(self.grader.failure_reward, False, str(failure))]
            # One bad completion must not cost the others their verdicts.
            return [verdict for alone in [self._start([one]) for one in attempts] for verdict in alone()]

        return wait

    def _settled(self, verdict: Verdict) -> Verdict:
        if verdict.correct is not None:
            return verdict
        if verdict.reward is None:
            return replace(verdict, correct=False)
        if self._settings.success_threshold is not None:
            return replace(verdict, correct=verdict.reward >= self._settings.success_threshold)
        seen = self._rewards_seen
        seen.add(verdict.reward)
        if not (seen <= {0, 1} or seen <= {-1, 1}):
            raise InputError(
                f"The verifier returned the rewards {sorted(seen)}, and only 0/1 or -1/+1 say by "
                "themselves which "
                "rollouts are correct. Set success_threshold, or return {'reward': ..., 'correct': ...}."
            )
        return replace(verdict, correct=verdict.reward == 1)


def _build(rule: str | RewardFunction, settings: VerifierSettings) -> Grader:
    if callable(rule):
        return CustomGrader(rule)
    if rule in _BUILT_IN:
        return _BUILT_IN[rule](settings)
    if ".py:" not in rule:
        raise InputError(
            f"The verifier is {', '.join(_BUILT_IN)} or FILE.py:FUNCTION, not "
            f"{rule!r}.{suggestion(rule, _BUILT_IN)}"
        )
    return CustomGrader(load_function(rule))
