"""What a verifier receives, what it returns, and the base class of grading rules."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from fgrpo.verifiers.gold import as_text
from fgrpo.verifiers.settings import VerifierSettings

MISSING_ANSWER = "its answer is missing or unreadable"
NOT_MATH = "its answer is not math"
TIMED_OUT = "timed out"  # the start of such a failure
GRADER_VERSION = 4  # raised whenever a built-in verifier's verdicts change; evaluations record it


@dataclass(frozen=True)
class Attempt:
    """One completion, with everything about its problem that a grader may need."""

    completion: str
    answer: Any  # the gold as the data has it, until `Verifier` replaces it with the grader's `read_gold`
    finished: bool = True  # the completion ended by itself, not at the token limit
    thinking: bool = False  # the prompt left a <think> open
    prompt: str | list[dict[str, Any]] = ""
    row: Mapping[str, Any] = field(default_factory=dict)
    tokens: Sequence[int] = ()
    verifier: str | None = None  # the built-in verifier that suits the problem
    tolerance: float = 0.0
    absolute_tolerance: float = 0.0
    source: str = ""
    step: int = 0
    option: str | None = None  # the letter of the right option, which the data may give as an index or text
    messages: Sequence[Mapping[str, Any]] = ()  # of a rollout with several turns, whose last is `completion`
    environment: Any = None  # the instance that the rollout acted on
    environment_reward: float | None = None
    fault: str | None = None  # why its problem is left out, whatever the verifier

    @property
    def question(self) -> str:
        """The text that the user's side of the prompt asks."""
        if isinstance(self.prompt, str):
            return self.prompt
        return " ".join(message["content"] for message in self.prompt if message["role"] == "user")


@dataclass(frozen=True)
class Verdict:
    reward: float | None  # None means no verdict, which leaves the rollout out of its group's statistics
    correct: bool | None = None  # if a grader leaves this None, `Verifier` decides it from the reward
    failure: str | None = None  # why the grader returned no result
    extracted: str | None = field(default=None, compare=False)  # the answer, normalized for majority voting
    scores: Mapping[str, float] = field(default_factory=dict, compare=False)  # a benchmark's other metrics
    terms: Mapping[str, float | None] = field(default_factory=dict)  # each shaping reward, without its weight
    shaping: float = 0.0  # their weighted sum, which `reward` does not include
    failed_terms: Mapping[str, str] = field(default_factory=dict, compare=False)  # each with the reason

    @property
    def scored(self) -> bool:
        """Whether the rollout counts in its group. One on which the verifier failed counts as wrong."""
        return self.reward is not None or self.failure is not None

    @property
    def timed_out(self) -> bool:
        return (self.failure or "").startswith(TIMED_OUT)

    @classmethod
    def binary(cls, correct: bool, extracted: str | None = None) -> "Verdict":
        return cls(float(correct), correct, extracted=extracted)


class Grader:
    """A grading rule, which `Verifier` runs. Each worker process builds its own instance."""

    whole_groups = False  # `grade` takes all of a group's attempts in one call
    deterministic = True  # equal completions of a problem get equal verdicts
    isolated = True  # it may hang or crash, so it runs in a worker process
    failure_reward: float | None = 0.0
    needs_answer = True
    checks_problems = False  # it implements `unreadable` or `check`
    runs_completions = False  # as programs, under time limits of its own; no data file can choose it

    @classmethod
    def from_settings(cls, settings: VerifierSettings) -> Self:
        return cls()

    def grade(self, attempts: Sequence[Attempt]) -> list[Verdict]:
        raise NotImplementedError

    def read_gold(self, attempt: Attempt) -> Any:
        """Return the gold answer in the form that `grade` expects, or None if there is none."""
        return as_text(attempt.answer) or None

    def check(self, attempt: Attempt) -> str | None:
        """Say why the problem cannot be graded, or return None if it can."""
        return self.fault(attempt) if self.unreadable(attempt) else None

    def unreadable(self, attempt: Attempt) -> bool:
        """Return whether the problem is malformed, so that no completion could be correct."""
        return False

    def fault(self, attempt: Attempt) -> str:
        """Say what is wrong with a problem that is unreadable."""
        return MISSING_ANSWER

    def announce(self) -> None:
        """Tell the user what they must know before grading starts. Workers do not call this."""

    def close(self) -> None:
        """Stop what this instance has started. In a worker, that must end with the worker by itself."""

    def warm_up(self) -> None:
        """Do slow set-up, such as imports, which should not count against a completion's timeout."""
