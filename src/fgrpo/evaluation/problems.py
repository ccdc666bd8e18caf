"""The problems of an evaluation, and the token limit that suits them and the model."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

from fgrpo.data.manifest import prompt_digests
from fgrpo.data.problem import TRAINED_ON, Problem, distinct
from fgrpo.data.settings import ReadSettings
from fgrpo.errors import InputError
from fgrpo.evaluation.inheritance import origin_of, trained_on
from fgrpo.evaluation.settings import EvalSettings
from fgrpo.model.settings import PromptSettings
from fgrpo.rollout.settings import DEFAULT_NEW_TOKENS, EndpointSettings
from fgrpo.tasks.registry import task_model
from fgrpo.tasks.sources import load_benchmarks, name_of
from fgrpo.verifiers.extraction.reply import opens_thinking

Benchmarks = Mapping[str, Sequence[Problem]]

_USUAL_TOKENS, _REASONING_TOKENS = 4096, 32768


class Problems(NamedTuple):
    benchmarks: Benchmarks
    longest_completion: int | None  # in tokens, if every benchmark has such a bound

    @property
    def usable(self) -> list[Problem]:
        return [problem for listed in self.benchmarks.values() for problem in listed if not problem.fault]

    @property
    def size(self) -> int:
        return len(self.usable)


def load_evaluated(settings: EvalSettings, begun: bool = False) -> Problems:
    limit = settings.limit
    benchmarks: dict[str, list[Problem]] = {}
    bounds = []
    for source in settings.data:
        own = settings.for_source(label := name_of(source))
        for name, found in load_benchmarks(source, own.section(ReadSettings), "test", own.verifier).items():
            found = found.of_source(label, settings.sources[label]) if label in settings.sources else found
            if name in benchmarks:
                raise InputError(f"Two sources are called {name!r}. Rename them, as in --data a=FILE b=FILE.")
            found.check(name, begun)
            problems = found.first(limit) if found.generated else found.problems
            benchmarks[name] = distinct(problems)[:limit]
            bounds.append(found.longest_completion or 0)
    return Problems(benchmarks, max(bounds) if all(bounds) else None)


def without_trained(problems: Problems, models: Sequence[str], strict: bool = False) -> Problems:
    """Leave out the prompts that any of the models was trained on.

    A source of nothing else is the training data itself, and is scored as that unless `strict`.
    """
    keys, benchmarks = set[str]().union(*map(trained_on, models)), dict(problems.benchmarks)
    for name, listed in benchmarks.items() if keys else ():
        seen = [not keys.isdisjoint(prompt_digests(problem)) for problem in listed]
        if not all(seen):
            benchmarks[name] = [
                replace(p, fault=p.fault or TRAINED_ON) if s else p for p, s in zip(listed, seen, strict=True)
            ]
        elif strict:
            raise InputError(f"The model was trained on every problem of {name}. Name others with --data.")
        else:
            benchmarks[name] = [replace(problem, trained_on=True) for problem in listed]
    return problems._replace(benchmarks=benchmarks)


def with_limit(settings: EvalSettings, problems: Problems, models: Sequence[str]) -> EvalSettings:
    """Fill in `max_new_tokens`, with one value for all the models."""
    limit = settings.max_new_tokens or problems.longest_completion
    if not limit:
        choose = _for_server if settings.text_only else _for_model
        wanted, room = zip(*(choose(settings, problems, model) for model in models), strict=True)
        limit = min(max(wanted), *(tokens or max(wanted) for tokens in room))
    return settings.model_copy(update={"max_new_tokens": limit})


def limit_is_a_guess(given: Mapping[str, object], problems: Problems, models: Sequence[str]) -> bool:
    """Return whether neither the user, a run's settings nor the task has set the token limit."""
    of_runs = (origin.settings["max_new_tokens"] for origin in filter(None, map(origin_of, models)))
    inherits = given.get("inherit", True) and any(of_runs)
    return not (given.get("max_new_tokens") or problems.longest_completion or inherits)


def thinking_prompts(
    model: str, prompts: PromptSettings, trust_remote_code: bool
) -> Callable[[Problem], bool]:
    """Return a test of whether the model's template opens its reasoning. The tokenizer loads on first use."""

    @cache
    def renderer() -> Any:
        from fgrpo.model.loading import read_model_files
        from fgrpo.model.prompts import PromptRenderer

        return PromptRenderer(read_model_files(model, trust_remote_code).tokenizer, prompts)

    return lambda problem: not task_model(model) and opens_thinking(renderer()(problem).text)


def _for_model(settings: EvalSettings, problems: Problems, model: str) -> tuple[int, int | None]:
    """Return the tokens that the model may want, and those that its context has room for."""
    from fgrpo.model.loading import read_model_files  # a server's evaluation never loads torch
    from fgrpo.model.policy import find_context_length
    from fgrpo.model.prompts import PromptRenderer

    files = read_model_files(model, settings.trust_remote_code)
    render = PromptRenderer(files.tokenizer, settings.section(PromptSettings))
    reasons = settings.thinking
    if reasons is None:
        reasons = render.uses_chat and "think" in str(files.tokenizer.chat_template).lower()
    wanted = _REASONING_TOKENS if reasons else _USUAL_TOKENS
    if settings.exact or (settings.inherit and origin_of(model)):  # a run that set no limit had this one
        wanted = DEFAULT_NEW_TOKENS
    if not (context := find_context_length(files.config.get_text_config())):
        return wanted, None
    # A prompt that nearly fills the context goes without samples, instead of cutting all others short.
    least = min(DEFAULT_NEW_TOKENS, context // 2)
    rooms = (context - len(render(p).tokens) for listed in problems.benchmarks.values() for p in listed)
    room = min((room for room in rooms if room >= least), default=least)
    return wanted, room // 2 if settings.multi_turn else room  # the tools' descriptions need room too


def _for_server(settings: EvalSettings, problems: Problems, model: str) -> tuple[int, int | None]:
    from fgrpo.rollout.openai_client import CompletionClient

    with closing(CompletionClient(settings.section(EndpointSettings), model, {}, chat=True)) as client:
        context = client.context_length()
    return _REASONING_TOKENS if settings.thinking else _USUAL_TOKENS, context and context // 2
