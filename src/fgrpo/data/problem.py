"""A problem, and a set of problems from one source."""

import hashlib
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, overload
from unicodedata import normalize

from fgrpo.errors import InputError
from fgrpo.verifiers.verdict import Attempt

log = logging.getLogger(__name__)

Messages = list[dict[str, Any]]
TRAINED_ON = "its prompt is in the training data"


@dataclass(frozen=True)
class Problem:
    id: str
    prompt: str | Messages
    answer: str | None  # the gold as its built-in verifier reads it, for display and fingerprints
    row: Mapping[str, Any] = field(default_factory=dict)  # as read, for the user's verifier
    verifier: str | None = None  # the built-in verifier that suits it
    tolerance: float = 0.0  # relative, as its benchmark states
    absolute_tolerance: float = 0.0
    template: str | None = None  # its benchmark's prompt template
    raw_answer: Any = None  # the gold as the data has it, where that is not simply `answer`
    parts: Sequence[str] = ()  # if the prompt joins several columns, their texts, with the main one first
    templated: bool = False  # the user's prompt_template has been applied, because it names columns
    untemplated: str | None = None  # if so, the key of the same columns without the template's own text
    tools: Sequence[Mapping[str, Any]] = ()  # the JSON schemas that its prompt offers
    fault: str | None = None  # why it is left out of training and of every score
    trained_on: bool = False  # it is scored although the model was trained on it
    source: str = ""  # its source's name, if that is mixed with others or has settings of its own
    overrides: Mapping[str, Any] = field(default_factory=dict)  # those settings

    def limit(self, default: int) -> int:
        """Return the most tokens that a completion may have."""
        return self.overrides.get("max_new_tokens") or default

    @property
    def key(self) -> str:
        """The normalized prompt, which is equal for problems that ask the same thing."""
        texts = [self.prompt] if isinstance(self.prompt, str) else [m["content"] for m in self.prompt]
        return normalized(" ".join([*texts, *map(str, self.tools)]))

    def attempt(self, completion: str = "", finished: bool = True, **context: Any) -> Attempt:
        """Pair a completion with this problem, for the verifier. `context` has other fields of `Attempt`."""
        if self.source:
            context["source"] = self.source
        return Attempt(
            completion,
            self.answer if self.raw_answer is None else self.raw_answer,
            finished,
            prompt=self.prompt,
            row=self.row,
            verifier=self.verifier,
            tolerance=self.tolerance,
            absolute_tolerance=self.absolute_tolerance,
            option=self.answer if self.verifier == "choice" else None,
            fault=self.fault,
            **context,
        )


@dataclass(frozen=True)
class ProblemSet:
    source: str
    problems: Sequence[Problem]
    layout: str  # a description of how it was read
    longest_completion: int | None = None  # in tokens, if the task has such a bound
    notes: tuple[str, ...] = ()  # warnings for the user
    test_source: str | None = None  # a generated task's test split; None for problems that were read
    has_ids: bool = True  # false if the problems are only numbered by their rows
    doubts: tuple[str, ...] = ()  # it may have been misread in these ways, which the user must settle
    left_out: Sequence[Problem] = ()  # each with its `fault`

    @property
    def generated(self) -> bool:
        return self.test_source is not None

    @property
    def problems_to_check(self) -> Sequence[Problem]:
        """All problems, or a sample of generated ones, which are too many to check in full."""
        return self.problems[:256] if self.generated else self.problems

    def first(self, limit: int | None = None) -> Sequence[Problem]:
        """Return the first `limit` problems. The default is all of them, or 1,000 if they are generated."""
        return self.problems[: 1000 if limit is None and self.generated else limit]

    def of_source(self, name: str, overrides: Mapping[str, Any]) -> "ProblemSet":
        problems = self.problems

        def marked(index: int) -> Problem:
            return replace(problems[index], source=name, overrides=overrides)

        lazy = Generated(len(problems), marked)
        return replace(self, problems=lazy if self.generated else lazy[:])

    def warn(self, name: str) -> None:
        for note in (*self.doubts, *self.notes):
            log.warning("%s: %s.", name, note)

    def check(self, name: str, begun: bool) -> None:
        """Refuse to start work on problems that may be misread. Work that has `begun` goes on as it was."""
        if self.doubts and not begun:
            raise InputError(f"{name}: {self.doubts[0]}.")
        self.warn(name)


class Generated(Sequence[Problem]):
    """A sequence of problems that are generated on demand, each from its index alone."""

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


class ProblemIds:
    """Gives a repeated problem the id of its first occurrence, and different problems different ids."""

    def __init__(self) -> None:
        self._by_content: dict[bytes, str] = {}
        self._taken: set[str] = set()

    def __call__(self, problem: Problem, variant: str = "") -> str:
        identity = problem.key or problem.id, problem.answer, problem.verifier, variant
        content = hashlib.sha256(ascii(identity).encode()).digest()
        if content not in self._by_content:
            name = problem.id if problem.id not in self._taken else f"{problem.id}#{len(self._by_content)}"
            self._by_content[content] = name
            self._taken.add(name)
        return self._by_content[content]


def distinct(problems: Sequence[Problem]) -> list[Problem]:
    """Keep the first occurrence of each problem, and make the ids unique."""
    ids = ProblemIds()
    firsts: dict[str, Problem] = {}
    for problem in problems:
        firsts.setdefault(ids(problem), problem)
    return [replace(problem, id=name) for name, problem in firsts.items()]


def normalized(text: str) -> str:
    return normalize("NFC", " ".join(text.split()))
