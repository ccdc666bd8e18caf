"""Exact success probabilities, for problems whose task lists every correct completion."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from fgrpo.data.problem import Problem
from fgrpo.errors import InputError
from fgrpo.evaluation.engines import Engines
from fgrpo.evaluation.local import open_policy
from fgrpo.evaluation.settings import EvalSettings
from fgrpo.evaluation.store import problem_row
from fgrpo.model.conversation import Prompt
from fgrpo.model.loading import read_model_files
from fgrpo.model.logprobs import sequence_logprobs
from fgrpo.model.packing import PromptGroup
from fgrpo.model.policy import Policy
from fgrpo.model.prompts import PromptRenderer
from fgrpo.model.settings import PromptSettings
from fgrpo.rollout.settings import DEFAULT_NEW_TOKENS
from fgrpo.tasks.registry import TASKS
from fgrpo.tasks.task import Task

Benchmarks = Mapping[str, Sequence[Problem]]


def exact_obstacle(settings: EvalSettings, benchmarks: Benchmarks, tokenizer: Any) -> str | None:
    """Return the reason why an evaluation cannot be exact, or None if it can."""
    if (
        settings.multi_turn
        or settings.top_k
        or settings.top_p < 1
        or settings.stop
        or not settings.temperature
    ):
        return "it takes no tools, top_k, top_p or stop, and needs a temperature above 0"
    for name, problems in benchmarks.items():
        tasks = [TASKS.get(settings.verifier or kind or "") for kind in {p.verifier for p in problems}]
        if not all(task and task.scores_exactly(tokenizer) for task in tasks):
            return f"the solutions of {name} cannot be listed for this model"
    return None


def exact_rows(settings: EvalSettings, benchmarks: Benchmarks, engines: Engines) -> list[dict[str, Any]]:
    """Return the rows of problems.jsonl, each with the problem's probability of `success`."""
    if settings.text_only:
        raise InputError("Exact scores need the model itself, which a server does not give.")
    files = read_model_files(settings.model, settings.trust_remote_code)
    if obstacle := exact_obstacle(settings, benchmarks, files.tokenizer):
        raise InputError(f"The evaluation cannot be exact: {obstacle}.")
    render = PromptRenderer(files.tokenizer, settings.section(PromptSettings))
    listed = [(name, problem) for name, problems in benchmarks.items() for problem in problems]
    batch = [
        tokenize_solutions(p, TASKS[settings.verifier or p.verifier or ""], render, files.tokenizer)
        for _, p in listed
    ]
    limit = settings.max_new_tokens or DEFAULT_NEW_TOKENS
    length = limit + max(len(group.prompt) for group in batch)
    policy = engines.get(settings.model, length, partial(open_policy, settings, files, length))
    if policy.context_length and length > policy.context_length:
        raise InputError(
            f"A prompt and max_new_tokens exceed the model's context of {policy.context_length}."
        )
    scores = score_solutions(policy, batch, limit, settings.temperature, settings.micro_batch_tokens)
    return [
        problem_row(name, p, render(p).messages) | own for (name, p), own in zip(listed, scores, strict=True)
    ]


def tokenize_solutions(
    problem: Problem, task: Task, render: Callable[[Problem], Prompt], tokenizer: Any
) -> PromptGroup:
    """Return the problem's prompt with each correct completion, which ends in the stop token."""
    texts = task.solutions(problem)
    solutions = [
        [*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id] for text in texts
    ]
    return PromptGroup(render(problem).tokens, solutions)


def score_solutions(
    policy: Policy,
    batch: Sequence[PromptGroup],
    max_new_tokens: int,
    temperature: float,
    micro_batch_tokens: int | None,
) -> list[dict[str, Any]]:
    """For each problem, return its `solutions` with their log-probabilities, and their sum as `success`."""
    # A solution over the token limit can never be sampled, and may not even fit the model's context.
    batch = [PromptGroup(prompt, [s for s in found if len(s) <= max_new_tokens]) for prompt, found in batch]
    logprobs = iter(sequence_logprobs(policy, batch, micro_batch_tokens, temperature).tolist())
    results = []
    for _, solutions in batch:
        scored = [{"tokens": len(solution), "logprob": next(logprobs)} for solution in solutions]
        success = min(1.0, math.fsum(math.exp(solution["logprob"]) for solution in scored))
        results.append({"solutions": scored, "success": success})
    return results
