"""Exact success probabilities, for problems whose task lists every correct completion."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from fgrpo.data.problem import Problem
from fgrpo.model.conversation import Prompt
from fgrpo.model.logprobs import sequence_logprobs
from fgrpo.model.packing import PromptGroup
from fgrpo.model.policy import Policy
from fgrpo.tasks.task import Task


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
