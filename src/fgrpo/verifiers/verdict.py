"""What a verifier is given, and what it gives back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Attempt:
    completion: str
    answer: str | None
    finished: bool = True  # it ended by itself, not at the token limit
    thinking: bool = False  # the prompt left a <think> open
    prompt: str | list[dict[str, Any]] = ""
    row: Mapping[str, Any] = field(default_factory=dict)
    tokens: Sequence[int] = ()
    source: str = ""
    step: int = 0


@dataclass(frozen=True)
class Verdict:
    reward: float | None  # None: no verdict, so the rollout is left out of its group's statistics
    correct: bool | None = None  # None: the reward has to tell; `Verifier` fills it in
    failure: str | None = None  # why the verifier gave no answer of its own

    @classmethod
    def binary(cls, correct: bool) -> "Verdict":
        return cls(float(correct), correct)


class Grader:
    """A rule for grading. It is built anew in each worker."""

    whole_groups = False  # wants all of a group's attempts in one call
    isolated = True  # may hang or crash, so runs in a worker
    failure_reward: float | None = 0.0
    needs_answer = True

    def grade(self, attempts: Sequence[Attempt]) -> list[Verdict]:
        raise NotImplementedError

    def unreadable(self, answer: str) -> bool:
        """Whether nothing could ever match this gold answer."""
        return False

    def warm_up(self) -> None:
        """Slow imports and the like, which should not count against a completion's deadline."""
