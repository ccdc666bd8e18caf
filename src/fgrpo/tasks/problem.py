import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, overload
from unicodedata import normalize

log = logging.getLogger(__name__)

Messages = list[dict[str, Any]]


@dataclass(frozen=True)
class Problem:
    id: str
    prompt: str | Messages
    answer: str | None
    row: Mapping[str, Any] = field(default_factory=dict)  # as read, for the user's verifier
    verifier: str | None = None  # the built-in verifier that suits it
    tolerance: float = 0.0  # relative, as its benchmark states
    absolute_tolerance: float = 0.0
    template: str | None = None  # its benchmark's prompt template

    @property
    def key(self) -> str:
        """Equal for problems that ask the same thing."""
        parts = [self.prompt] if isinstance(self.prompt, str) else [m["content"] for m in self.prompt]
        return normalize("NFC", " ".join(" ".join(parts).split()))


@dataclass(frozen=True)
class ProblemSet:
    source: str
    problems: Sequence[Problem]
    layout: str  # how it was read, in words
    longest_completion: int | None = None  # where the task bounds it, in tokens
    notes: tuple[str, ...] = ()  # what its user should know
    test_source: str | None = None  # set if the problems are made on demand, and too many to go through

    @property
    def generated(self) -> bool:
        return self.test_source is not None

    @property
    def examined(self) -> Sequence[Problem]:
        """All of them, or enough generated ones to stand for the rest."""
        return self.problems[:256] if self.generated else self.problems

    def first(self, limit: int | None = None) -> Sequence[Problem]:
        """Without a limit, all of them, or a test split's worth of generated ones."""
        return self.problems[: 1000 if limit is None and self.generated else limit]

    def warn(self, name: str) -> None:
        for note in self.notes:
            log.warning("%s: %s.", name, note)


class Generated(Sequence[Problem]):
    """Problems that are made when asked for, each from its index alone."""

    def __init__(self, count: int, make: Callable[[int], Problem]) -> None:
        self._indices = range(count)
        self._make = make

    def __len__(self) -> int:
        return len(self._indices)

    @overload
    def __getitem__(self, index: int) -> Problem: ...
    @overload
    def __getitem__(self, index: slice) -> list[Problem]: ...
    def __getitem__(self, index: int | slice) -> Problem | list[Problem]:
        if isinstance(index, slice):
            return [self._make(i) for i in self._indices[index]]
        return self._make(self._indices[index])


def pooled(problems: Sequence[Problem]) -> list[Problem]:
    """The same list, with each repeat replaced by its first, and ids that tell the rest apart."""
    firsts: dict[tuple[str, str | None, str | None], Problem] = {}
    ids: set[str] = set()
    result = []
    for problem in problems:
        identity = problem.key or problem.id, problem.answer, problem.verifier
        if identity not in firsts:
            name = problem.id if problem.id not in ids else f"{problem.id}#{len(firsts)}"
            firsts[identity] = replace(problem, id=name)
            ids.add(name)
        result.append(firsts[identity])
    return result


def distinct(problems: Sequence[Problem]) -> list[Problem]:
    return list({problem.id: problem for problem in pooled(problems)}.values())
