from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

Messages = list[dict[str, Any]]


@dataclass(frozen=True)
class Problem:
    id: str
    prompt: str | Messages
    answer: str | None
    row: Mapping[str, Any] = field(default_factory=dict)  # as read, for the user's verifier

    @property
    def key(self) -> str:
        """Equal for problems that ask the same thing."""
        parts = [self.prompt] if isinstance(self.prompt, str) else [m["content"] for m in self.prompt]
        return " ".join(" ".join(parts).split())


@dataclass(frozen=True)
class ProblemSet:
    source: str
    problems: Sequence[Problem]
    layout: str  # how it was read, in words
    verifier: str | None  # the built-in verifier that suits it
    notes: tuple[str, ...] = ()  # what its user should know
    generated: bool = False  # made on demand, and too many to go through
