"""The problems of a run: which are held out, which can be used, and in what order they come."""

import hashlib
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from fgrpo.errors import InputError
from fgrpo.policy.prompts import Renderer
from fgrpo.sampling.completion import attempt
from fgrpo.sampling.settings import DEFAULT_NEW_TOKENS, Purpose
from fgrpo.tasks.manifest import difference, entries
from fgrpo.tasks.problem import Problem, ProblemSet
from fgrpo.tasks.sources import load_problems
from fgrpo.training.settings import TrainSettings
from fgrpo.verifiers.verifier import Verifier

log = logging.getLogger(__name__)

_MOST_COMPARED = 10_000


@dataclass(frozen=True)
class Data:
    train: ProblemSet
    held_out: ProblemSet | None

    @property
    def mazes(self) -> bool:
        return self.train.problems[0].verifier == "maze"

    @property
    def sets(self) -> list[ProblemSet]:
        return [self.train, self.held_out] if self.held_out else [self.train]

    def each(self, change: Callable[[ProblemSet], ProblemSet]) -> "Data":
        return Data(change(self.train), change(self.held_out) if self.held_out else None)

    def manifest(self) -> list[dict[str, str]]:
        held_out = entries("held-out", self.held_out.problems) if self.held_out else []
        return entries("training", self.train.examined) + held_out


def check_same(before: Sequence[Mapping[str, str]], after: Sequence[Mapping[str, str]], out: Path) -> None:
    for part in ("training", "held-out"):
        old, new = ([(r["id"], r["content"]) for r in rows if r["part"] == part] for rows in (before, after))
        if changes := difference(old, new):
            raise InputError(f"Cannot resume {out}: the {part} problems have changed: {changes}.")


def load_data(settings: TrainSettings) -> Data:
    train = load_problems(settings.data, settings)
    held_out = load_problems(settings.eval_data, settings) if settings.eval_data else None
    for problems in filter(None, (train, held_out)):
        problems.warn(problems.source)

    if train.test_source:
        # Only a maze's evaluation is cheap enough to make unasked.
        if held_out is None and (settings.holdout or Data(train, None).mazes):
            held_out = load_problems(train.test_source)
    elif settings.holdout:
        train, held_out = _split(train, settings.holdout)
    if held_out:
        limit = settings.eval_limit or (settings.holdout if train.generated else None) or None
        held_out = replace(held_out, problems=held_out.problems[:limit], test_source=None)
        _report_overlap(train, held_out, settings)
    return Data(train, held_out)


def _report_overlap(train: ProblemSet, held_out: ProblemSet, settings: TrainSettings) -> None:
    if train.generated and train.problems[0].verifier == "maze" and not settings.eval_data:
        return  # the splits of a maze share nothing
    met = train.problems
    if train.generated:  # too many to make, so those that the run will draw
        count = min(settings.steps * settings.prompts_per_step, _MOST_COMPARED)
        met = draw(met, (settings.seed, Purpose.DATA_ORDER), 0, count)
    keys = {problem.key for problem in met}
    if shared := [problem.id for problem in held_out.problems if problem.key in keys]:
        log.warning(
            "%d of the %d held-out prompts are in the training data too (first: id %s).",
            *(len(shared), len(held_out.problems), shared[0]),
        )


def answerable(problems: ProblemSet, verifier: Verifier) -> ProblemSet:
    """Without the problems whose gold answer the verifier cannot read."""
    unusable = verifier.unusable([attempt(problem) for problem in problems.examined])
    if all(unusable) or (problems.generated and any(unusable)):
        raise InputError(
            f"{problems.source} ({problems.layout}) has no answers that the verifier can check. "
            "Name their column with --answer-column, or pass --verifier FILE.py:FUNCTION."
        )
    return problems if problems.generated else _without(problems, unusable, "a missing or unreadable answer")


def short_enough(problems: ProblemSet, render: Renderer, limit: int) -> ProblemSet:
    if problems.generated:
        return problems
    too_long = [len(render(problem).tokens) > limit for problem in problems.problems]
    return _without(problems, too_long, f"a prompt over {limit} tokens")


def completion_limit(settings: TrainSettings, data: Data) -> int:
    limit = settings.max_new_tokens or data.train.longest_completion or DEFAULT_NEW_TOKENS
    if settings.overlong_buffer > limit:
        raise InputError(f"overlong_buffer cannot exceed max_new_tokens, which is {limit}.")
    return limit


def longest_rollout(problems: ProblemSet, render: Renderer, max_new_tokens: int, context: int | None) -> int:
    """The most tokens that a prompt and its completion can come to, which must fit the context."""
    length, name = max((len(render(problem).tokens), problem.id) for problem in problems.examined)
    if context and length + max_new_tokens > context:
        raise InputError(
            f"{problems.source}: problem {name} has a prompt of {length} tokens, and with max_new_tokens "
            f"{max_new_tokens} that exceeds the model's context of {context}. "
            "Lower max_new_tokens, or leave long prompts out with max_prompt_tokens."
        )
    return length + max_new_tokens


def draw(problems: Sequence[Problem], stream: tuple[int, ...], start: int, count: int) -> list[Problem]:
    """Items `start` onward of an endless run of shuffled epochs."""
    places = (divmod(index, len(problems)) for index in range(start, start + count))
    return [problems[int(_order(len(problems), (*stream, epoch))[place])] for epoch, place in places]


@lru_cache(maxsize=2)
def _order(size: int, stream: tuple[int, ...]) -> np.ndarray:
    return np.random.default_rng(stream).permutation(size)


def _split(problems: ProblemSet, count: int) -> tuple[ProblemSet, ProblemSet]:
    """By a hash of the prompt: the same for every seed, and a repeated problem stays on one side."""
    distinct = {problem.key: problem for problem in problems.problems}
    if count >= len(distinct):
        raise InputError(
            f"holdout is {count}, but {problems.source} has only {len(distinct)} distinct problems."
        )
    keys = sorted(distinct, key=lambda key: hashlib.sha256(ascii(key).encode()).digest())[:count]
    held = {key: distinct[key] for key in keys}
    train = [problem for problem in problems.problems if problem.key not in held]
    return replace(problems, problems=train), replace(problems, problems=list(held.values()))


def _without(problems: ProblemSet, faulty: list[bool], fault: str) -> ProblemSet:
    ids = [problem.id for problem, bad in zip(problems.problems, faulty, strict=True) if bad]
    if len(ids) == len(faulty):
        raise InputError(
            f"{problems.source}: every problem has {fault}. `fgrpo inspect` shows what was read."
        )
    if ids:
        shown = ", ".join(ids[:10]) + (", ..." if len(ids) > 10 else "")
        log.warning(
            "%s: left out %d of %d problems for %s (ids %s).",
            problems.source,
            len(ids),
            len(faulty),
            fault,
            shown,
        )
    return replace(
        problems, problems=[p for p, bad in zip(problems.problems, faulty, strict=True) if not bad]
    )
