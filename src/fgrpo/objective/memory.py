"""Rehearsal's state: the problems to ask again, and the solutions of those that are not always solved."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fgrpo.disk import append_rows, scan_rows

# Fixed on development seeds, and the same for every task.
RETRIES = 3
WEIGHT = 0.375  # of a rehearsed problem, as an advantage given to every rollout of one group
RARITY = 1.0  # a problem is drawn in proportion to (rollouts / successes) to this power
MASTERED = 0.8  # once its solutions together have this probability, a problem is let go

FILE = "rehearsal.jsonl"
_RETRY_SHARE = 0.75  # of a batch at most, so that new problems keep coming
_MOST_SOLUTIONS = 8  # of a problem, the newest
_MOST_TOKENS = 10_000_000  # in all; the problems met longest ago go first

Tokens = tuple[int, ...]


class Visit(NamedTuple):
    problem: Any  # whatever lets the trainer ask it again, and JSON can hold
    retry: int = 0
    failures: int = 0  # wrong rollouts in the tries before


class Result(NamedTuple):
    prompt: Sequence[int]
    correct: Sequence[Sequence[int]]  # each correct rollout, with repeats
    rollouts: int  # that got a verdict


@dataclass(frozen=True)
class Entry:
    prompt: Tokens
    solutions: tuple[Tokens, ...]  # distinct
    successes: int  # over all its visits, like rollouts
    rollouts: int

    @property
    def tokens(self) -> int:
        return len(self.prompt) + sum(map(len, self.solutions))


class Memory:
    def __init__(self) -> None:
        self.retries: list[Visit] = []  # they open the next batch
        self._entries: dict[Tokens, Entry] = {}
        self._tokens = 0

    def __len__(self) -> int:
        return len(self._entries)

    def note(self, visits: Iterable[Visit], results: Iterable[Result], batch_size: int) -> None:
        again = []
        for visit, (prompt, correct, scored) in zip(visits, results, strict=True):
            rollouts = visit.failures + scored
            if not correct and scored and visit.retry < RETRIES:
                again.append(Visit(visit.problem, visit.retry + 1, rollouts))
            elif tuple(prompt) in self._entries or 0 < len(correct) < rollouts:
                old = self._pop(tuple(prompt)) or Entry(tuple(prompt), (), 0, 0)
                solutions = tuple(dict.fromkeys([*old.solutions, *map(tuple, correct)]))[-_MOST_SOLUTIONS:]
                self._put(Entry(old.prompt, solutions, old.successes + len(correct), old.rollouts + rollouts))
        self.retries = again[: int(_RETRY_SHARE * batch_size)]

    def draw(self, share: float, batch_size: int, stream: Sequence[int]) -> list[Entry]:
        """Up to `share` of a batch, rounded up, of different problems; the seldom solved more often."""
        entries = list(self._entries.values())
        if not entries:
            return []
        count = min(len(entries), math.ceil(round(share * batch_size, 6)))
        odds = np.array([entry.rollouts / entry.successes for entry in entries]) ** RARITY
        places = np.random.default_rng(stream).choice(len(entries), count, replace=False, p=odds / odds.sum())
        return [entries[place] for place in places]

    def release_mastered(self, logprobs: Mapping[Tokens, float]) -> None:
        """`logprobs` has, by prompt, the log of its solutions' summed probability."""
        for prompt, logprob in logprobs.items():
            if math.exp(logprob) >= MASTERED:
                self._pop(prompt)

    def save(self, folder: Path) -> None:
        (folder / FILE).unlink(missing_ok=True)
        append_rows(folder / FILE, chain([{"retries": self.retries}], map(vars, self._entries.values())))

    def load(self, folder: Path) -> None:
        rows = (row for _, row in scan_rows(folder / FILE))
        self.retries = [Visit(*visit) for visit in next(rows)["retries"]]
        self._entries, self._tokens = {}, 0
        for row in rows:
            solutions = tuple(map(tuple, row["solutions"]))
            self._put(Entry(tuple(row["prompt"]), solutions, row["successes"], row["rollouts"]))

    def _pop(self, prompt: Tokens) -> Entry | None:
        if entry := self._entries.pop(prompt, None):
            self._tokens -= entry.tokens
        return entry

    def _put(self, entry: Entry) -> None:
        self._entries[entry.prompt] = entry
        self._tokens += entry.tokens
        while self._tokens > _MOST_TOKENS:
            self._pop(next(iter(self._entries)))


def loss_scale(batch_size: int, mean_length: float) -> float:
    """What puts a problem's NLL on the scale of a mean over the batch's tokens. Adam's moments serve both."""
    return WEIGHT / (batch_size * mean_length)
