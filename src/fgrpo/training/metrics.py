"""What is written down about a batch."""

from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

from fgrpo.training.credit import Credited


def batch_metrics(batch: Sequence[Credited]) -> dict[str, Any]:
    """Over every group that was sampled, also those that dynamic sampling then dropped."""
    groups = [item.group for item in batch]
    completions = [completion for group in groups for completion in group.completions]
    verdicts = [verdict for group in groups for verdict in group.verdicts]
    rewards = [verdict.reward for verdict in verdicts if verdict.reward is not None]
    lengths = [len(completion.tokens) for completion in completions]
    return {
        "success_rate": sum(group.successes for group in groups) / max(1, len(rewards)),
        "active_groups": fmean(item.active for item in batch),
        "focal_weight": fmean(item.weight for item in batch),
        "reward": fmean(rewards or [0]),
        "entropy": sum(completion.entropy for completion in completions) / sum(lengths),
        "length_mean": fmean(lengths),
        "length_max": max(lengths),
        "truncated": fmean(not completion.finished for completion in completions),
        "rollouts": len(completions),
        "unscored": len(verdicts) - len(rewards),
        "verifier_failures": sum(verdict.failure is not None for verdict in verdicts),
    }


def rollout_rows(batch: Sequence[Credited], step: int, count: int) -> Iterator[dict[str, Any]]:
    """A row for each rollout of the first `count` groups."""
    for item in batch[:count]:
        group = item.group
        for index, verdict in enumerate(group.verdicts):
            yield {
                "step": step,
                "problem_id": group.problem.id,
                "prompt": group.prompt.text,
                "answer": group.problem.answer,
                "completion": group.completions[index].text,
                "finished": group.completions[index].finished,
                "correct": verdict.correct,
                "reward": verdict.reward,
                "advantage": item.advantages[index],
                "failure": verdict.failure,
            }
