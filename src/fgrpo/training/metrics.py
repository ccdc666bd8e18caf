"""The metrics and the rollout rows that are logged for a batch."""

from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

from fgrpo.training.advantages import ScoredGroup


def batch_metrics(batch: Sequence[ScoredGroup]) -> dict[str, Any]:
    """Summarise every sampled group, including those that dynamic sampling drops."""
    groups = [item.group for item in batch]
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    verdicts = [verdict for group in groups for verdict in group.verdicts]
    rewards = [verdict.reward for verdict in verdicts if verdict.reward is not None]
    lengths = [sum(rollout.loss_mask) for rollout in rollouts]
    return {
        "success_rate": sum(group.successes for group in groups) / max(1, len(rewards)),
        "active_groups": fmean(item.active for item in batch),
        "focal_weight": fmean(item.weight for item in batch),
        "reward": fmean(rewards or [0]),
        "entropy": sum(rollout.entropy for rollout in rollouts) / sum(lengths),
        "length_mean": fmean(lengths),
        "length_max": max(lengths),
        "truncated": fmean(not rollout.finished for rollout in rollouts),
        "rollouts": len(rollouts),
        "unscored": len(verdicts) - len(rewards),
        "verifier_failures": sum(verdict.failure is not None for verdict in verdicts),
    }


def rollout_rows(batch: Sequence[ScoredGroup], step: int, count: int) -> Iterator[dict[str, Any]]:
    """Yield a row for each rollout of the first `count` groups."""
    for item in batch[:count]:
        group = item.group
        for index, verdict in enumerate(group.verdicts):
            yield {
                "step": step,
                "problem_id": group.problem.id,
                "prompt": group.prompt.text,
                "answer": group.problem.answer,
                "completion": group.rollouts[index].text,
                "finished": group.rollouts[index].finished,
                "correct": verdict.correct,
                "reward": verdict.reward,
                "advantage": item.advantages[index],
                "failure": verdict.failure,
            }
