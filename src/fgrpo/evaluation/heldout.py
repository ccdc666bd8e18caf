"""pass@k of a policy on held-out problems."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from fgrpo.evaluation.passk import doublings, exact_pass_at_k, pass_at_k
from fgrpo.policy.packing import Branches
from fgrpo.policy.scoring import micro_batches, score
from fgrpo.sampling.groups import Purpose, Roller
from fgrpo.tasks.problem import Problem

EXACT_UP_TO = 1024


def sampled_evaluation(
    roller: Roller, problems: Sequence[Problem], samples: int, seed: int, step: int
) -> dict[str, Any]:
    """Every evaluation of a run uses the same random numbers, so a change is the model's."""
    streams = [(seed, Purpose.EVALUATION, index) for index in range(len(problems))]
    groups = roller.roll(problems, samples, [*streams], step)
    return {
        "problems": len(groups),
        "samples": samples,
        "pass_at_k": {
            str(k): float(np.mean([pass_at_k(samples, group.successes, k) for group in groups]))
            for k in doublings(samples)
        },
        "truncated": float(np.mean([not c.finished for group in groups for c in group.completions])),
        "verifier_failures": sum(v.failure is not None for group in groups for v in group.verdicts),
    }


@torch.no_grad()
def exact_evaluation(roller: Roller, problems: Sequence[Problem], budget: int) -> dict[str, Any]:
    """For problems with one right sequence of tokens, whose probability is then the success rate."""
    sampler = roller.sampler
    batch = solutions(roller, problems)
    parts = micro_batches(sampler.policy, batch, budget)
    logprobs = torch.cat([score(sampler.policy, part.batch, sampler.temperature).logprobs for part in parts])
    lengths = np.array([len(completions[0]) for _, completions in batch])
    totals = np.add.reduceat(logprobs.double().cpu().numpy(), lengths.cumsum() - lengths)
    success = np.exp(totals) * (lengths <= sampler.max_new_tokens)
    return {
        "problems": len(problems),
        "samples": None,
        "pass_at_k": {str(k): float(exact_pass_at_k(success, k).mean()) for k in doublings(EXACT_UP_TO)},
    }


def solutions(roller: Roller, problems: Sequence[Problem]) -> list[Branches]:
    """Each prompt with its gold answer as the whole completion."""
    policy = roller.sampler.policy
    stop = policy.tokenizer.eos_token_id
    return [
        Branches(
            roller.render(problem.prompt).tokens,
            [[*policy.tokenizer.encode(problem.answer, add_special_tokens=False), stop]],
        )
        for problem in problems
    ]
