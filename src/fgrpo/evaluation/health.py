"""Checks on an evaluation's first samples, which stop it before many are paid for."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import groupby

from fgrpo.errors import InputError
from fgrpo.rollout.collector import Group, GroupRequest
from fgrpo.verifiers.verdict import Verdict

# One odd problem may fail on all of its samples, however many they are, so several problems must agree.
_MAX_FAILURES_IN_A_ROW, _MAX_PROBLEMS_IN_A_ROW = 128, 3
_FIRST_SAMPLES, _FIRST_PROBLEMS, _MAX_CUT_OFF = 64, 4, 0.2
NONE_ADVICE = "None means no verdict. Check that every path through it returns a reward, such as 0.0."


class VerifierHealth:
    """Counts only the samples that the user's own verifier leaves without a reward."""

    def __init__(self, has_worked: bool = False) -> None:
        self.has_worked = has_worked
        self._in_a_row = 0
        self._problems: set[Hashable] = set()
        self._failure: str | None = None

    def check(self, problem: Hashable, verdicts: Sequence[Verdict]) -> None:
        for verdict in verdicts:
            if verdict.reward is not None:
                self.has_worked, self._in_a_row = True, 0
                self._problems.clear()
            elif verdict.failure or not self.has_worked:  # later, None may mean a task that it skips
                self._in_a_row += 1
                self._problems.add(problem)
                self._failure = verdict.failure or self._failure
        if self._in_a_row >= _MAX_FAILURES_IN_A_ROW and len(self._problems) >= _MAX_PROBLEMS_IN_A_ROW:
            self.finish()
            raise InputError(f"The verifier failed on {self._in_a_row} samples in a row: {self._failure}")

    def finish(self) -> None:
        if self.has_worked or not self._in_a_row:
            return
        if self._failure:
            raise InputError(f"The verifier failed on every sample: {self._failure}")
        raise InputError(f"The verifier returned None for all {self._in_a_row} samples. {NONE_ADVICE}")


class LimitHealth:
    """Tries a token limit that nobody chose on a few problems from all over each benchmark.

    It never objects later, because the samples that were paid for cannot be continued with another limit.
    """

    def __init__(self, limit: int, requests: Sequence[GroupRequest], samples: int) -> None:
        """`samples` are those that every problem is sure to get."""
        count = max(_FIRST_PROBLEMS, math.ceil(_FIRST_SAMPLES / samples))
        self._limit = limit
        self._first: set[tuple[str, str]] = set()
        self._waiting, self._samples, self._cut_off = Counter[str](), Counter[str](), Counter[str]()
        guessed = [request for request in requests if not request.problem.limit(0)]
        for source, grouped in groupby(guessed, lambda request: request.source):
            listed = list(grouped)
            for request in listed[:: max(1, len(listed) // count)][:count]:
                self._first.add((source, request.problem.id))
                self._waiting[source] += min(samples, len(request.indices))

    @property
    def has_worked(self) -> bool:
        return all(waiting <= 0 for waiting in self._waiting.values())

    def ordered(self, requests: Sequence[GroupRequest]) -> list[GroupRequest]:
        return sorted(requests, key=lambda request: (request.source, request.problem.id) not in self._first)

    def check(self, group: Group) -> None:
        if (source := group.source, group.problem.id) not in self._first or self._waiting[source] <= 0:
            return
        self._waiting[source] -= len(group.indices)
        self._samples[source] += len(group.rollouts)
        self._cut_off[source] += sum(not rollout.finished for rollout in group.rollouts)
        if self._waiting[source] <= 0:
            check_cut_off(self._cut_off[source], self._samples[source], self._limit)


def check_cut_off(cut_off: int, samples: int, limit: int, share: float = _MAX_CUT_OFF) -> None:
    """Refuse a default limit that cut off more than `share` of the first samples."""
    if cut_off > max(share * samples, 3):  # fewer may be chance
        raise InputError(
            f"The default limit of {limit} tokens cut off {cut_off} of the first {samples} samples, so the "
            f"scores would be too low. Pass a higher --max-new-tokens, or {limit} to accept that."
        )


def checked(
    batches: Iterable[list[Group]], has_worked: bool, limit: LimitHealth | None
) -> Iterator[list[Group]]:
    """Hold the first groups back until they show that the verifier and the token limit work."""
    health, held = VerifierHealth(has_worked), list[Group]()
    try:
        for batch in batches:
            for group in batch:
                health.check((group.source, group.problem.id), group.verdicts)
                if limit:
                    limit.check(group)
            held += batch
            if health.has_worked and (not limit or limit.has_worked):
                ready, held = held, []
                yield ready
    except (Exception, KeyboardInterrupt) as error:
        if held and health.has_worked and not isinstance(error, InputError):  # an interruption loses nothing
            yield held
        raise
    health.finish()
    yield held
