"""A verdict for every attempt, in order, whatever the grader does."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Self

from fgrpo.errors import InputError, suggestion
from fgrpo.usercode import in_file, load_function
from fgrpo.verifiers.choice import ChoiceGrader
from fgrpo.verifiers.custom import CustomGrader, RewardFunction
from fgrpo.verifiers.gym import GymGrader
from fgrpo.verifiers.ifeval.grader import IFEvalGrader
from fgrpo.verifiers.math.grader import MathGrader
from fgrpo.verifiers.maze import MazeGrader
from fgrpo.verifiers.pool import GraderFailure, InProcess, Workers
from fgrpo.verifiers.settings import VerifierSettings
from fgrpo.verifiers.synlogic import SynLogicGrader
from fgrpo.verifiers.verdict import Attempt, Grader, Verdict

_BUILT_IN: dict[str, Callable[[VerifierSettings], Grader]] = {
    "math": lambda settings: MathGrader(settings.tolerance),
    "choice": lambda _: ChoiceGrader(),
    "ifeval": lambda _: IFEvalGrader(),
    "maze": lambda _: MazeGrader(),
    "reasoning-gym": lambda _: GymGrader(),
    "synlogic": lambda settings: SynLogicGrader(settings.synlogic_path),
}

_MOST_FAILURES = 128  # in a row

Pending = Callable[[], list[Verdict]]


class Verifier:
    """Grades by the user's verifier if there is one, and otherwise by each problem's own.

    A function passed as an object runs in this process: it may close over things that cannot be copied.
    """

    def __init__(self, settings: VerifierSettings, function: RewardFunction | None = None) -> None:
        # The room's own settings, because a subclass would bring its imports into each worker.
        self._settings = VerifierSettings(**settings.model_dump(include=set(VerifierSettings.model_fields)))
        self._chosen = function or settings.verifier
        self.has_worked = False
        self._failed_in_a_row = 0
        self._rewards_seen: set[float] = set()
        self._running: dict[str | None, tuple[Grader, Workers | InProcess]] = {}
        if self._chosen:
            self._grader(None)  # a bad one is refused at once

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for _grader, runner in self._running.values():
            runner.close()

    def grade(self, groups: Sequence[Sequence[Attempt]]) -> list[list[Verdict]]:
        """Each group holds attempts at one problem."""
        return self.collect([self.start(group) for group in groups])

    def start(self, group: Sequence[Attempt]) -> list[Pending]:
        """Hand a group to the workers, without waiting for them."""
        if not group:
            return []
        grader, _ = self._grader(group[0].verifier)
        if grader.whole_groups:
            return [self._start(group)]
        if not grader.deterministic:
            return [self._start([one]) for one in group]
        alike = {(one.completion, one.finished): one for one in group}
        started = {key: cache(self._start([one])) for key, one in alike.items()}
        return [started[one.completion, one.finished] for one in group]

    def collect(self, started: Sequence[Sequence[Pending]]) -> list[list[Verdict]]:
        return [[self._settled(verdict) for wait in group for verdict in wait()] for group in started]

    def grade_or_stop(self, groups: Sequence[Sequence[Attempt]]) -> list[list[Verdict]]:
        """For stored verdicts: a user's verifier that does not work must not fill a file with zeros."""
        graded = self.grade(groups)
        verdicts = [verdict for group in graded for verdict in group]
        for verdict in verdicts:
            failed = verdict.failure is not None and verdict.reward is None
            self.has_worked |= not failed
            self._failed_in_a_row = self._failed_in_a_row + 1 if failed else 0
        if verdicts and not self.has_worked:
            raise InputError(f"The verifier failed on every sample: {verdicts[0].failure}")
        # One odd problem may fail in all its samples, however many they are.
        if verdicts and self._failed_in_a_row >= max([_MOST_FAILURES, *(3 * len(group) for group in groups)]):
            raise InputError(
                f"The verifier failed on {self._failed_in_a_row} samples in a row: {verdicts[-1].failure}"
            )
        return graded

    def lacks_answer(self, own: str | None, answer: str | None) -> bool:
        """Whether a problem, whose own verifier is `own`, cannot be graded for want of a gold answer."""
        return answer is None and self._grader(own)[0].needs_answer

    def unusable(self, blanks: Sequence[Attempt]) -> list[bool]:
        """For an attempt at each problem, whether no completion could be right. Starts the workers too."""
        checks: dict[tuple[str | None, str | None], Callable[[], bool]] = {}

        def start(blank: Attempt) -> Callable[[], bool]:
            if not (self._chosen or blank.verifier):
                return lambda: True
            grader, runner = self._grader(blank.verifier)
            if not grader.checks_problems or (grader.needs_answer and (blank.answer or "0").isdecimal()):
                return lambda: grader.needs_answer and blank.answer is None
            # Where the gold answer is all that matters, each is read once.
            key = blank.verifier, blank.answer
            if key not in checks or not grader.needs_answer:
                checks[key] = runner.submit("unreadable", blank, self._settings.verifier_timeout)
            return checks[key]

        def outcome(check: Callable[[], bool]) -> bool:
            try:
                return check()
            except GraderFailure:
                return True

        return [outcome(check) for check in [start(blank) for blank in blanks]]

    def _grader(self, own: str | None) -> tuple[Grader, Workers | InProcess]:
        key = None if self._chosen else own
        if key not in self._running:
            rule, count = self._chosen or own or "math", self._settings.verifier_workers
            grader = _build(rule, self._settings)
            if count == 0 or callable(rule) or not grader.isolated:
                self._running[key] = grader, InProcess(grader)
            else:
                build = partial(_build, rule, self._settings)
                self._running[key] = (
                    grader,
                    Workers(build, count or min(8, os.cpu_count() or 1), self._settings.verifier_memory),
                )
        return self._running[key]

    def _start(self, attempts: Sequence[Attempt]) -> Pending:
        grader, runner = self._grader(attempts[0].verifier)
        result = runner.submit("grade", attempts, self._settings.verifier_timeout * len(attempts))

        def wait() -> list[Verdict]:
            try:
                return result()
            except GraderFailure as failure:
                if len(attempts) == 1:
                    return [Verdict(grader.failure_reward, False, str(failure))]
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
                f"The verifier returned the rewards {sorted(seen)}, and only 0/1 or -1/+1 say by themselves "
                "which rollouts are correct. Set success_threshold, "
                "or return {'reward': ..., 'correct': ...}."
            )
        return replace(verdict, correct=verdict.reward == 1)


def _build(rule: str | RewardFunction, settings: VerifierSettings) -> Grader:
    if callable(rule):
        return CustomGrader(rule)
    if rule in _BUILT_IN:
        return _BUILT_IN[rule](settings)
    if not in_file(rule):
        raise InputError(
            f"The verifier is {', '.join(_BUILT_IN)} or FILE.py:FUNCTION, not "
            f"{rule!r}.{suggestion(rule, _BUILT_IN)}"
        )
    return CustomGrader(load_function(rule, "verifier"))
