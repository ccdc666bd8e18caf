"""A run's problems: which are trained on and which are held out."""

import hashlib
import logging
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from fgrpo.config import as_list
from fgrpo.data.manifest import difference, entries, prompt_digests
from fgrpo.data.problem import TRAINED_ON, Generated, Problem, ProblemSet
from fgrpo.data.settings import ReadSettings
from fgrpo.data.sources import source_name
from fgrpo.errors import InputError
from fgrpo.evaluation.inheritance import refuse_unmatched, trained_on
from fgrpo.evaluation.store import problem_key, read_evaluation
from fgrpo.model.prompts import PromptRenderer
from fgrpo.rollout.settings import DEFAULT_NEW_TOKENS
from fgrpo.storage.files import read_rows
from fgrpo.storage.folders import read_config
from fgrpo.tasks.sources import load_problems, name_of, task_source
from fgrpo.training.folder import RunFolder
from fgrpo.training.settings import CurriculumSettings, TrainSettings
from fgrpo.verifiers.verifier import Verifier, refuse_ungradable

log = logging.getLogger(__name__)
_MAX_SKIPPED = 10_000  # generated problems in a row that are held out
_LEAST_HELD_OUT, _MOST_HELD_OUT = 20, 100  # of each source, if the user names no held-out problems


@dataclass(frozen=True)
class Data:
    """Each source under its name."""

    train: dict[str, ProblemSet]
    held_out: dict[str, ProblemSet]

    @property
    def sets(self) -> list[ProblemSet]:
        return [*self.train.values(), *self.held_out.values()]

    @property
    def first(self) -> ProblemSet:
        """The training problems, for work that takes only one source."""
        return self.sets[0]

    @property
    def held_out_problems(self) -> list[Problem]:
        return [problem for problems in self.held_out.values() for problem in problems.problems]

    @property
    def longest_completion(self) -> int | None:
        """In tokens, if every task has such a bound. A single held-out source gets the training's."""
        sets = self.sets if len(self.held_out) > 1 else self.train.values()
        bounds = [problems.longest_completion or 0 for problems in sets]
        return max(bounds) if all(bounds) else None

    def map(self, change: Callable[[ProblemSet], ProblemSet]) -> "Data":
        return Data(*({name: change(s) for name, s in part.items()} for part in (self.train, self.held_out)))

    def manifest(self) -> list[dict[str, str]]:
        held_out = entries("held-out", self.held_out_problems)
        keys = {row["key"] for row in held_out}
        return [
            row | {"skipped": "held out"}
            if problems.generated and row["key"] in keys
            else row  # see `usable`
            for problems in self.train.values()
            for row in entries("training", problems.problems_to_check)
        ] + held_out


def check_same(folder: RunFolder, manifest: Sequence[Mapping[str, str]]) -> None:
    both = read_rows(folder.manifest), manifest
    for part in ("training", "held-out"):
        old, new = ([(r["id"], r["content"]) for r in rows if r["part"] == part] for rows in both)
        if changes := difference(old, new):
            why = read_config(folder.path).get("if_problems_differ", "")
            raise InputError(
                f"Cannot resume {folder.path}: the {part} problems have changed: {changes}.{why}"
            )


def load_data(settings: TrainSettings, begun: bool = False) -> Data:
    """Load the training problems, and the held-out ones from `eval_data`, `holdout` or a test split."""

    def load(name: str, source: str, split: str) -> ProblemSet:
        own = settings.for_source(name)
        found = load_problems(source, own.section(ReadSettings), split, own.verifier)
        found.check(found.source, begun)
        return found.of_source(name, settings.sources.get(name, {})) if settings.mixed else found

    sources, named = as_list(settings.data), as_list(settings.eval_data)
    refuse_unmatched(named, settings.sources, sources, "Or list it under sources.")
    train = {name_of(source): load(name_of(source), source, "train") for source in sources}
    held_out = {name_of(source): load(name_of(source), source, "test") for source in named}
    seen = trained_on(settings.model)
    for name, problems in () if named else list(train.items()):
        if problems.test_source:
            if (count := _generated_holdout(problems, settings)) != 0:
                found = load(name, problems.test_source, "test")
                held_out[name] = replace(found, problems=found.problems[:count])
        elif split := _split(problems, settings.holdout, seen):
            train[name], held_out[name] = split
    if settings.success_rates:
        train = _within_rates(train, settings.section(CurriculumSettings))
    if len(train) > 1 and not settings.data_weights and any(found.generated for found in train.values()):
        raise InputError("A generated task has no size that its share could follow. Set data_weights.")
    seen = seen.union(*(prompt_digests(p) for s in train.values() if not s.generated for p in s.problems))
    return Data(
        train,
        {
            name if settings.mixed else source_name(found.source): _unseen(
                found, settings.eval_limit, seen, begun
            )
            for name, found in held_out.items()
        },
    )


def _generated_holdout(problems: ProblemSet, settings: TrainSettings) -> int | None:
    """Return how much of a generated task's test split is evaluated. None is all of it."""
    generated = task_source(problems.source)
    if settings.holdout or (generated and generated.task.evaluated_by_default):
        return settings.eval_limit or settings.holdout or None
    return 0 if settings.holdout == 0 else settings.eval_limit or _MOST_HELD_OUT


def _unseen(held_out: ProblemSet, limit: int | None, seen: set[str], begun: bool) -> ProblemSet:
    listed = held_out.problems[:limit]
    marked = [p if seen.isdisjoint(prompt_digests(p)) else replace(p, fault=TRAINED_ON) for p in listed]
    if begun and all(problem.fault == TRAINED_ON for problem in marked):
        marked = [replace(problem, trained_on=True) for problem in listed]
    elif all(problem.fault == TRAINED_ON for problem in marked):
        raise InputError(
            f"Every prompt of {held_out.source} is in the training data, so nothing is held out. "
            "Name other problems as eval_data, or set some aside with holdout."
        )
    return replace(held_out, problems=marked, test_source=None)


def _within_rates(train: Mapping[str, ProblemSet], settings: CurriculumSettings) -> dict[str, ProblemSet]:
    """Keep the problems whose success rate in an evaluation is within the bounds, and those that it lacks."""
    folder, rates = Path(str(settings.success_rates)).expanduser(), dict[str, float]()
    for benchmark in read_evaluation(folder).benchmarks.values():
        if benchmark.tallies:
            rates |= dict(zip(benchmark.tallies, benchmark.curves(1)[:, 0].round(9), strict=True))
    low, high, kept, known = settings.min_success_rate, settings.max_success_rate, dict(train), 0
    for name, found in train.items():
        keys = [] if found.generated else list(map(problem_key, found.problems))
        if count := sum(key in rates for key in keys):
            inside = [
                p for p, key in zip(found.problems, keys, strict=True) if low <= rates.get(key, low) <= high
            ]
            if not inside:
                raise InputError(f"No problem of {found.source} has a success rate from {low:g} to {high:g}.")
            log.info(
                "%s: success_rates keeps %d of %d problems, including the %d that were not evaluated.",
                *(name, len(inside), len(keys), len(keys) - count),
            )
            kept[name], known = replace(found, problems=inside), known + count
    if not known:
        raise InputError(f"success_rates: {folder} has no result for any of the training problems.")
    return kept


def with_steps(settings: TrainSettings, data: Data) -> TrainSettings:
    """Turn `epochs` into `steps`."""
    if not settings.epochs:
        return settings
    if endless := [problems.source for problems in data.train.values() if problems.generated]:
        raise InputError(f"{endless[0]} generates new problems all the time, so it has no epochs. Set steps.")
    size = sum(len(problems.problems) for problems in data.train.values())
    steps = math.ceil(round(settings.epochs * size / settings.prompts_per_step, 6))
    return settings.model_copy(update={"steps": steps})


def usable(data: Data, verifier: Verifier) -> Data:
    """Leave out the problems that cannot be graded, and keep held-out ones out of generated data."""
    train = dict(data.train)
    for name, problems in data.train.items():
        if problems.generated and (generated := task_source(problems.source)):
            apart = problems.test_source if generated.task.disjoint_splits else None
            if keys := {p.key for s in data.held_out.values() if s.source != apart for p in s.problems}:
                train[name] = _skipping(problems, keys)
    data = Data(train, data.held_out).map(lambda problems: _drop_ungradable(problems, verifier))
    log.info("Verifier: %s", verifier.describe([p.attempt() for s in data.sets for p in s.problems_to_check]))
    return data


def _skipping(generated: ProblemSet, keys: Collection[str]) -> ProblemSet:
    """Generated problems are too many to compare beforehand, so a held-out one gives way to the next."""
    problems, held_out = generated.problems, set[int]()

    def first_other(index: int) -> Problem:
        for offset in range(min(len(problems), _MAX_SKIPPED)):
            # They may be consecutive, and generating them again for each index would take minutes.
            if (place := (index + offset) % len(problems)) not in held_out:
                if (problem := problems[place]).key not in keys:
                    return problem
                held_out.add(place)
        raise InputError(f"{generated.source} has no problems but the held-out ones. Hold out fewer.")

    return replace(generated, problems=Generated(len(problems), first_other))


def _drop_ungradable(problems: ProblemSet, verifier: Verifier) -> ProblemSet:
    faults = verifier.faults([problem.attempt() for problem in problems.problems_to_check])
    if not problems.generated:
        refuse_ungradable(problems.source, faults)
        return _without(problems, faults)
    if found := list(filter(None, faults)):  # it cannot be left out of problems that are not made yet
        refuse_ungradable(problems.source, found)
    return problems


def drop_long_prompts(problems: ProblemSet, render: PromptRenderer, limit: int) -> ProblemSet:
    if problems.generated:
        return problems
    fault = f"its prompt is over {limit} tokens long"
    faults = [fault if len(render(problem).tokens) > limit else None for problem in problems.problems]
    if all(faults):
        raise InputError(f"{problems.source}: every problem has a prompt over {limit} tokens.")
    return _without(problems, faults)


class Limits(NamedTuple):
    """Of a completion, in tokens."""

    default: int  # for a source that has none of its own
    longest: int


def completion_limits(data: Data, settings: TrainSettings) -> Limits:
    default = settings.max_new_tokens or data.longest_completion or DEFAULT_NEW_TOKENS
    limits = [problems.problems[0].limit(default) for problems in data.sets]
    if settings.overlong_buffer > (least := min(limits[: len(data.train)])):
        raise InputError(f"overlong_buffer cannot exceed max_new_tokens, which is {least}.")
    return Limits(default, max(limits))


def longest_rollout(
    problems: ProblemSet, render: PromptRenderer, max_new_tokens: int, context: int | None
) -> int:
    """Return the most tokens that a prompt and its completion can have, and check that they fit."""
    max_new_tokens = problems.problems[0].limit(max_new_tokens)
    length, name = max((len(render(problem).tokens), problem.id) for problem in problems.problems_to_check)
    if context and length + max_new_tokens > context:
        raise InputError(
            f"{problems.source}: problem {name} has a prompt of {length} tokens, and with max_new_tokens "
            f"{max_new_tokens} that exceeds the model's context of {context}. "
            "Lower max_new_tokens, or leave long prompts out with max_prompt_tokens."
        )
    return length + max_new_tokens


def _split(problems: ProblemSet, count: int | None, seen: set[str]) -> tuple[ProblemSet, ProblemSet] | None:
    """Split by a hash of the prompt, so every seed gets the same split and repeats stay on one side."""
    distinct = {problem.key: problem for problem in problems.problems}
    if count is None:
        count = min(_MOST_HELD_OUT, len(distinct) // 10)
        # What the starting model was trained on could not show what it forgets.
        distinct = {
            key: p for key, p in distinct.items() if not p.fault and seen.isdisjoint(prompt_digests(p))
        }
        if not _LEAST_HELD_OUT <= count <= len(distinct):
            return None
        log.info(
            "%s: %d problems are held out, to show what the run forgets. --holdout 0 trains on them too.",
            *(problems.source, count),
        )
    elif count >= len(distinct):
        raise InputError(
            f"holdout is {count}, but {problems.source} has only {len(distinct)} distinct problems."
        )
    if not count:
        return None
    keys = sorted(distinct, key=lambda key: hashlib.sha256(ascii(key).encode()).digest())[:count]
    held = {key: distinct[key] for key in keys}
    train = [problem for problem in problems.problems if problem.key not in held]
    return replace(problems, problems=train), replace(problems, problems=list(held.values()))


def _without(problems: ProblemSet, faults: Sequence[str | None]) -> ProblemSet:
    pairs = list(zip(problems.problems, faults, strict=True))
    if left_out := [replace(problem, fault=fault) for problem, fault in pairs if fault]:
        shown = ", ".join(problem.id for problem in left_out[:10]) + (", ..." if left_out[10:] else "")
        log.warning(
            "%s: left out %d of %d problems (ids %s). The first reason: %s.",
            *(problems.source, len(left_out), len(pairs), shown, left_out[0].fault),
        )
    kept = [problem for problem, fault in pairs if not fault]
    return replace(problems, problems=kept, left_out=[*problems.left_out, *left_out])
