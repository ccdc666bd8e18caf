"""What a step's rollouts show: its metrics and its logged completions."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, zip_longest
from statistics import fmean
from typing import Any

from fgrpo.errors import printable
from fgrpo.rollout.collector import Group
from fgrpo.rollout.rollout import Rollout
from fgrpo.runtime.progress import console
from fgrpo.training.learner import ScoredGroup

_SHOWN = 1200  # characters of a prompt or a completion, in the terminal
_BY_SOURCE = ("success_rate", "active_groups", "length_mean", "truncated", "identical", "rollouts")


def batch_metrics(batch: Sequence[ScoredGroup]) -> dict[str, Any]:
    """Summarise every sampled group, including those that dynamic sampling drops."""
    sources = dict.fromkeys(item.group.problem.source for item in batch)
    metrics = _metrics(batch)
    for source in sorted(filter(None, sources)):
        own = _metrics([item for item in batch if item.group.problem.source == source])
        metrics |= {f"{name}/{source}": own[name] for name in _BY_SOURCE}
    return metrics


def _metrics(batch: Sequence[ScoredGroup]) -> dict[str, Any]:
    groups = [item.group for item in batch]
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    verdicts = [verdict for group in groups for verdict in group.verdicts]
    rewards = [verdict.reward for verdict in verdicts if verdict.reward is not None]
    lengths = [sum(rollout.loss_mask) for rollout in rollouts]
    names = dict.fromkeys(name for verdict in verdicts for name in verdict.terms)
    terms = {name: [v.terms.get(name) for v in verdicts] for name in names}
    terms = {"verifier": [*rewards], **terms} if terms else {}
    return {
        "success_rate": sum(group.successes for group in groups) / max(1, sum(g.scored for g in groups)),
        "active_groups": fmean(item.active for item in batch),
        "focal_weight": fmean(item.weight for item in batch),
        "reward": fmean([v.reward + v.shaping for v in verdicts if v.reward is not None] or [0]),
        **{
            f"reward/{name}": fmean(applied)
            for name, values in terms.items()
            if (applied := [value for value in values if value is not None])
        },
        "entropy": sum(rollout.entropy for rollout in rollouts) / sum(lengths),
        "length_mean": fmean(lengths),
        "length_max": max(lengths),
        "truncated": fmean(not rollout.finished for rollout in rollouts),
        "identical": _identical(groups) / len(rollouts),
        **_tool_metrics(rollouts),
        "rollouts": len(rollouts),
        "unscored": len(verdicts) - len(rewards),
        "verifier_failures": sum(verdict.failure is not None for verdict in verdicts),
    }


def _identical(groups: Sequence[Group]) -> int:
    """Count the correct rollouts whose text was also correct for a problem with another answer."""
    answers = defaultdict(list)
    for group in groups:
        for rollout, verdict in zip(group.rollouts, group.verdicts, strict=True):
            if verdict.correct:
                answers[rollout.text].append(group.problem.answer or group.problem.key)
    return sum(len(found) for found in answers.values() if len(set(found)) > 1)


def _tool_metrics(rollouts: Sequence[Rollout]) -> dict[str, float]:
    """As in TRL: the calls per rollout, and the share of calls that failed."""
    if not rollouts[0].messages:
        return {}
    failures = [failed for rollout in rollouts for failed in rollout.tool_failures]
    return {
        "tools/call_frequency": len(failures) / len(rollouts),
        "tools/failure_frequency": fmean(failures or [0]),
    }


def rollout_rows(batch: Sequence[ScoredGroup], step: int, count: int) -> Iterator[dict[str, Any]]:
    """Yield a row for each rollout of each source's first `count` groups."""
    taken = Counter[str]()
    for item in batch:
        taken[item.group.problem.source] += 1
        if taken[item.group.problem.source] > count:
            continue
        group = item.group
        for index, verdict in enumerate(group.verdicts):
            yield {
                "step": step,
                **({"source": group.problem.source} if group.problem.source else {}),
                "problem_id": group.problem.id,
                "prompt": group.prompt.text,
                "answer": group.problem.answer,
                "completion": group.rollouts[index].text,
                "finished": group.rollouts[index].finished,
                "correct": verdict.correct,
                "reward": verdict.reward,
                **({"rewards": verdict.terms} if verdict.terms else {}),
                "advantage": item.advantages[index],
                "failure": verdict.failure,
            }


def describe_completion(row: Mapping[str, Any], longest: int | None = None) -> str:
    def shortened(text: str) -> str:
        if not longest or len(text) <= longest:
            return text
        return f"{text[: longest // 2]} [...] {text[-longest // 2 :]}"

    verdict = row["failure"] or ("correct" if row["correct"] else "wrong")
    rewards = {"reward": row["reward"], **row.get("rewards", {}), "advantage": row["advantage"]}
    figures = ", ".join(f"{name} {value:.3g}" for name, value in rewards.items() if value is not None)
    return printable(
        f"Step {row['step']}, problem {row['problem_id']}: {verdict}, {figures}\n"
        f"Prompt: {shortened(row['prompt'])}\nCompletion: {shortened(row['completion'])}"
    )


def print_completions(rows: Sequence[Mapping[str, Any]], count: int) -> None:
    """Print correct and wrong completions in turn."""
    kinds = ([row for row in rows if bool(row["correct"]) is right] for right in (True, False))
    for row in list(filter(None, chain.from_iterable(zip_longest(*kinds))))[:count]:
        console.print(describe_completion(row, _SHOWN) + "\n")
