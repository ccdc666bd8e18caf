"""The one way to grade. The rollout collector, `fgrpo score` and the plug-ins all call `Verifier.submit`."""

import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, Self

from fgrpo.errors import InputError, suggestion
from fgrpo.runtime.machine import available_cores
from fgrpo.runtime.user_code import is_function_spec, load_function, python_object
from fgrpo.verifiers.code.tests import has_tests
from fgrpo.verifiers.correctness import CorrectnessRule
from fgrpo.verifiers.custom import CustomGrader, RewardFunction
from fgrpo.verifiers.event_loop import InEventLoop
from fgrpo.verifiers.settings import VerifierSettings
from fgrpo.verifiers.verdict import MISSING_ANSWER, NOT_MATH, Attempt, Grader, Verdict
from fgrpo.verifiers.workers import GraderFailure, InProcess, InWorkers

log = logging.getLogger(__name__)

PendingVerdicts = Callable[[], list[Verdict]]  # waits for the verdicts and returns them
Runner = InWorkers | InProcess | InEventLoop
_MAX_DEFAULT_WORKERS, _MANY_PROBLEMS = 8, 100
_ONLY_ON_REQUEST = "it has tests for a program, and the model's output is run only with --verifier code"


class Verifier:
    """Gives every attempt a verdict with `correct` set, even if its grader raises, hangs or crashes.

    The verifier that the user chose grades every problem. Without one, each problem names its own.
    Several threads may share an instance.

    Args:
        settings: The verifier's section of the settings.
        graders: The built-in graders by name.
        function: The user's verifier as an object. It runs in this process, since it may not be picklable.
        role: What error messages call it.
    """

    def __init__(
        self,
        settings: VerifierSettings,
        graders: Mapping[str, type[Grader]],
        function: RewardFunction | None = None,
        role: str = "verifier",
    ) -> None:
        self._settings, self._graders = settings, graders
        self._role = role
        self._chosen = function or python_object(settings.verifier or "", role) or settings.verifier
        self._is_correct = CorrectnessRule(
            settings.success_threshold, "Set success_threshold, or return {'reward': ..., 'correct': ...}."
        )
        self._running: dict[str | None, tuple[Grader, Runner]] = {}
        self._lock, self._retrying = threading.Lock(), threading.Lock()
        if self._chosen:
            self._grader(None)  # refuses an invalid verifier before any other work starts

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def concurrency(self) -> int:
        """How many attempts keep an async function busy, or 0 if there is none."""
        waits = any(isinstance(runner, InEventLoop) for _, runner in self._running.values())
        return self._settings.verifier_concurrency * waits

    def close(self) -> None:
        for grader, runner in self._running.values():
            runner.close()
            grader.close()

    def submit(self, group: Sequence[Attempt]) -> PendingVerdicts:
        """Start grading the attempts at one problem, without waiting for the verdicts."""
        if not group:
            return list
        grader, _ = self._grader(group[0].verifier)
        golds = map(grader.read_gold, group)
        group = [
            a if a.answer is gold else replace(a, answer=gold) for a, gold in zip(group, golds, strict=True)
        ]
        calls: list[PendingVerdicts]
        if grader.needs_answer and group[0].answer is None:
            calls = [lambda: [Verdict(None)] * len(group)]
        elif grader.whole_groups:
            calls = [self._call(group)]
        elif grader.deterministic:
            distinct = {(attempt.completion, attempt.finished): attempt for attempt in group}
            started = {key: cache(self._call([attempt])) for key, attempt in distinct.items()}
            calls = [started[attempt.completion, attempt.finished] for attempt in group]
        else:
            calls = [self._call([attempt]) for attempt in group]
        return lambda: [self._with_correct(verdict) for wait in calls for verdict in wait()]

    def grade(self, groups: Sequence[Sequence[Attempt]]) -> list[list[Verdict]]:
        """Submit every group, and wait for the verdicts."""
        return [wait() for wait in [self.submit(group) for group in groups]]

    def needs_answer(self, problem_verifier: str | None) -> bool:
        """Return whether a problem that names this verifier can be graded only with a gold answer."""
        return self._grader(problem_verifier)[0].needs_answer

    def faults(self, blanks: Sequence[Attempt]) -> list[str | None]:
        """Given an empty attempt at each problem, say why it cannot be graded, or None if it can."""
        checks: dict[tuple[str | None, Any], Callable[[], str | None]] = {}

        def start(blank: Attempt) -> Callable[[], str | None]:
            if blank.fault or not (self._chosen or blank.verifier):
                return lambda: blank.fault or (_ONLY_ON_REQUEST if has_tests(blank.row) else MISSING_ANSWER)
            grader, runner = self._grader(blank.verifier)
            gold = grader.read_gold(blank)
            if not grader.checks_problems or (grader.needs_answer and (gold or "0").isdecimal()):
                return lambda: grader.fault(blank) if grader.needs_answer and gold is None else None
            # If only the gold answer matters, each distinct one is checked once.
            if (key := (blank.verifier, gold)) not in checks or not grader.needs_answer:
                timeout = 0 if grader.runs_completions else self._settings.verifier_timeout
                checks[key] = runner.submit("check", replace(blank, answer=gold), timeout)
            return checks[key]

        def outcome(blank: Attempt, check: Callable[[], str | None]) -> str | None:
            try:
                return check()
            except GraderFailure as failure:
                grader = self._grader(blank.verifier)[0]
                return (
                    f"its tests cannot be checked: {failure}"
                    if grader.runs_completions
                    else grader.fault(blank)
                )

        if self._chosen == "code" and len(blanks) >= _MANY_PROBLEMS:
            log.info(
                "Checking that the tests of %d problems reject a program that does nothing.", len(blanks)
            )
        return list(map(outcome, blanks, [start(blank) for blank in blanks]))

    def describe(self, blanks: Sequence[Attempt]) -> str:
        """Name what grades these problems."""
        own = dict.fromkeys(blank.verifier for blank in blanks if blank.verifier)
        return self._settings.verifier or ", ".join(own) or "none"

    def _call(self, attempts: Sequence[Attempt], retry: bool = True) -> PendingVerdicts:
        grader, runner = self._grader(attempts[0].verifier)
        timeout = 0 if grader.runs_completions else self._settings.verifier_timeout * len(attempts)
        retry &= not isinstance(runner, InEventLoop)  # one at a time, a dead server would take hours
        if attempts[0].environment is not None:  # it exists only in this process
            if isinstance(grader, CustomGrader) and grader.takes_environment:
                runner = runner if grader.is_async else InProcess(grader)
            else:
                attempts = [replace(attempt, environment=None) for attempt in attempts]
        result = runner.submit("grade", attempts, timeout)

        def wait() -> list[Verdict]:
            try:
                verdicts = result()
            except GraderFailure as failure:
                if len(attempts) > 1:  # one bad completion must not cost the others their verdicts
                    return [v for alone in [self._call([one]) for one in attempts] for v in alone()]
                verdicts = [Verdict(grader.failure_reward, False, str(failure))]
            if not (retry and len(attempts) == 1 and verdicts[0].timed_out):
                return verdicts
            with self._retrying:  # other completions may have slowed it down
                runner.wait_until_idle()
                return self._call(attempts, retry=False)()

        return wait

    def _with_correct(self, verdict: Verdict) -> Verdict:
        if verdict.correct is not None:
            return verdict
        with self._lock:
            correct = verdict.reward is not None and self._is_correct([verdict.reward])[0]
        return replace(verdict, correct=correct)

    def _grader(self, problem_verifier: str | None) -> tuple[Grader, Runner]:
        key = None if self._chosen else problem_verifier
        with self._lock:
            if key not in self._running:
                self._running[key] = self._start(self._chosen or problem_verifier or "math")
            return self._running[key]

    def _start(self, rule: str | RewardFunction) -> tuple[Grader, Runner]:
        settings = self._settings.section(VerifierSettings)  # a subclass would bring its imports to workers
        build: Callable[[], Grader]
        if callable(rule):
            build = partial(CustomGrader, rule, settings.extract_gold, self._role)
        elif is_function_spec(rule):
            build = partial(_load_custom, rule, settings.extract_gold, self._role)
        elif rule in self._graders:
            if self._graders[rule].runs_completions and not self._chosen:
                raise InputError(
                    f"The data asks for the {rule} verifier. To allow that, pass --verifier {rule}."
                )
            build = partial(self._graders[rule].from_settings, settings)
        else:
            raise InputError(
                f"The verifier must be one of {', '.join(self._graders)} or FILE.py:FUNCTION, not "
                f"{rule!r}.{suggestion(rule, self._graders)}"
            )
        built = build()
        built.announce()
        if isinstance(built, CustomGrader) and built.is_async:
            return built, InEventLoop(built, settings.verifier_concurrency)
        if callable(rule) or settings.verifier_workers == 0 or not built.isolated:
            return built, InProcess(built)
        count = settings.verifier_workers or min(_MAX_DEFAULT_WORKERS, available_cores())
        return built, InWorkers(build, count, settings.verifier_memory)


def refuse_not_math(source: str, faults: Sequence[str | None]) -> None:
    """Stop if the math verifier has been given another kind of task."""
    not_math = [fault.partition(": ")[2] for fault in faults if fault and fault.startswith(NOT_MATH)]
    if 2 * len(not_math) > len(faults):
        raise InputError(
            f"{source}: the math verifier cannot grade answers such as {not_math[0]}. "
            "Pass --verifier FILE.py:FUNCTION or exact_match, or name another column with --answer-column."
        )


def refuse_ungradable(source: str, faults: Sequence[str | None]) -> None:
    refuse_not_math(source, faults)
    if all(faults) and faults[0] != MISSING_ANSWER:
        raise InputError(f"{source}: no problem can be graded. The first reason: {faults[0]}.")
    if all(faults):
        raise InputError(
            f"{source} has no answers that the verifier can check. "
            "Name their column with --answer-column, or pass --verifier FILE.py:FUNCTION."
        )


def _load_custom(spec: str, extract_gold: bool, role: str) -> Grader:
    return CustomGrader(load_function(spec, role), extract_gold, role)
