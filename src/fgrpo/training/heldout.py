"""A run's own evaluations, stored in the format of `fgrpo eval` so that reports treat them alike."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fgrpo.disk import replacing, write_config, write_rows
from fgrpo.evaluation import store
from fgrpo.evaluation.passk import doublings
from fgrpo.policy.conversation import conversation
from fgrpo.policy.maze_models import spells_mazes
from fgrpo.policy.packing import Branches
from fgrpo.policy.scoring import sequence_logprobs
from fgrpo.policy.settings import PromptSettings
from fgrpo.sampling.groups import Group, Roller
from fgrpo.sampling.settings import Purpose
from fgrpo.tasks.problem import Problem, ProblemSet, distinct
from fgrpo.tasks.sources import source_name
from fgrpo.training.settings import TrainSettings


def evaluate_held_out(
    roller: Roller, held_out: ProblemSet, settings: TrainSettings, step: int, folder: Path
) -> dict[str, Any] | None:
    """Replace `folder`, and return the row for evals.jsonl. All but a team's leader only sample."""
    problems, tokenizer = distinct(held_out.problems), roller.sampler.policy.tokenizer
    groups = None
    if not (spells_mazes(tokenizer) and (settings.verifier or problems[0].verifier) == "maze"):
        # Every evaluation of a run uses the same random numbers, so a change is the model's.
        streams = [(settings.seed, Purpose.EVALUATION, index) for index in range(len(problems))]
        groups = roller.roll(problems, settings.eval_samples, streams, step)
    if not roller.team.leads:
        return None
    with replacing(folder) as draft:
        return _store(roller, source_name(held_out.source), problems, groups, settings, step, draft)


def _store(
    roller: Roller,
    name: str,
    problems: Sequence[Problem],
    groups: Sequence[Group] | None,
    settings: TrainSettings,
    step: int,
    folder: Path,
) -> dict[str, Any]:
    sampler = roller.sampler
    rows = [store.problem_row(name, problem, conversation(problem, settings)) for problem in problems]
    if groups is None:
        # The right sequences of tokens are known, so their probabilities add up to the success rate.
        batch = solutions(roller, problems)
        logprobs = iter(
            sequence_logprobs(
                sampler.policy, batch, settings.micro_batch_tokens, sampler.temperature
            ).tolist()
        )
        for row, (_, paths) in zip(rows, batch, strict=True):
            scored = [{"tokens": len(path), "logprob": next(logprobs)} for path in paths]
            row["solutions"] = [path for path in scored if path["tokens"] <= sampler.max_new_tokens]
            row["success"] = min(1.0, math.fsum(math.exp(path["logprob"]) for path in row["solutions"]))
    else:
        samples = (
            store.sample_row(name, group.problem, index, *sample)
            for group in groups
            for index, sample in enumerate(zip(group.completions, group.verdicts, strict=True))
        )
        write_rows(folder / store.SAMPLES, samples)
    write_rows(folder / store.PROBLEMS, rows)
    conditions = settings.model_dump(
        include={*PromptSettings.model_fields, "temperature", "verifier", "tolerance"}
    )
    write_config(folder, store.KIND, {"step": step, **conditions, "max_new_tokens": sampler.max_new_tokens})

    benchmark = store.read_evaluation(folder).benchmarks[name]
    passes = benchmark.curves(benchmark.largest_k).mean(0)
    return {
        "problems": len(problems),
        "samples": None if groups is None else settings.eval_samples,
        "pass_at_k": {str(k): float(passes[k - 1]) for k in doublings(benchmark.largest_k)},
        **{count: benchmark.totals[count] for count in ("truncated", "verifier_failures")},
    }


def solutions(roller: Roller, problems: Sequence[Problem]) -> list[Branches]:
    """Each maze with every right completion."""
    tokenizer = roller.sampler.policy.tokenizer
    return [
        Branches(
            roller.render(problem).tokens,
            [
                [*tokenizer.encode(path, add_special_tokens=False), tokenizer.eos_token_id]
                for path in str(problem.answer).split()
            ],
        )
        for problem in problems
    ]
