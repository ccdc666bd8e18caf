"""What a step's rollouts show: its metrics, its logged completions, and whether the run is healthy."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, zip_longest
from statistics import fmean
from typing import Any

from fgrpo.errors import InputError, printable
from fgrpo.evaluation.health import NONE_ADVICE, check_cut_off
from fgrpo.rollout.rollout import Rollout
from fgrpo.runtime.progress import console
from fgrpo.training.learner import ScoredGroup

_SHOWN = 1200  # characters of a prompt or a completion, in the terminal
log = logging.getLogger(__name__)
_FAILED_STEPS = 3  # in a row, before the run stops
_FAILED_SHARE = 0.9  # of a step's rollouts


def batch_metrics(batch: Sequence[ScoredGroup]) -> dict[str, Any]:
    """Summarise every sampled group, including those that dynamic sampling drops."""
    groups = [item.group for item in batch]
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    verdicts = [verdict for group in groups for verdict in group.verdicts]
    rewards = [verdict.reward for verdict in verdicts if verdict.reward is not None]
    lengths = [sum(rollout.loss_mask) for rollout in rollouts]
    terms = {name: [v.terms.get(name) for v in verdicts] for name in verdicts[0].terms}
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
        **_tool_metrics(rollouts),
        "rollouts": len(rollouts),
        "unscored": len(verdicts) - len(rewards),
        "verifier_failures": sum(verdict.failure is not None for verdict in verdicts),
    }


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


class Health:
    def __init__(self, idle_steps: int, steps: int, default_limit: int | None = None) -> None:
        self._default_limit = default_limit
        self._patience = min(_FAILED_STEPS, steps)
        self._idle_steps = min(idle_steps, max(steps, 2))  # so that a short trial run is warned too
        self._idle: list[Mapping[str, Any]] = []
        self._failed_steps = self._steps = 0
        self._has_scored = False
        self._warned: set[str] = set()

    def observe(self, batch: Sequence[ScoredGroup], metrics: Mapping[str, Any], step: int) -> None:
        if step == 1 and self._default_limit:
            cut_off = round(metrics["truncated"] * metrics["rollouts"])
            check_cut_off(cut_off, metrics["rollouts"], self._default_limit, share=0.5)
        failures = [v.failure for item in batch for v in item.group.verdicts if v.failure is not None]
        self._failed_steps = (
            self._failed_steps + 1 if len(failures) >= _FAILED_SHARE * metrics["rollouts"] else 0
        )
        if self._failed_steps == _FAILED_STEPS:
            raise InputError(
                f"The verifier failed on nearly every rollout of {_FAILED_STEPS} steps: {failures[-1]}"
            )
        # Once there have been verdicts, a batch without any may be a task that the verifier skips.
        self._has_scored |= metrics["unscored"] < metrics["rollouts"]
        self._steps += 1
        if self._steps >= self._patience and not (failures or self._has_scored):
            raise InputError(f"The verifier returned None for every rollout so far. {NONE_ADVICE}")
        for failure in failures:
            self._once(
                failure.partition(":")[0],
                f"The verifier failed on a rollout (counted in verifier_failures): {failure}",
            )
        if any(item.silenced for item in batch):
            self._once(
                "silenced",
                "A group in which every rollout is correct has focal weight 0, so its length and format "
                "rewards give no gradient. They still do in every group that has a wrong rollout. "
                "To keep them alive, set min_focal_weight, for example to 0.1.",
            )
        self._idle = [] if metrics["active_groups"] else [*self._idle, metrics]
        rounds, rest = divmod(len(self._idle), self._idle_steps)
        if rest == 0 and rounds.bit_count() == 1:  # by default after 10 steps, then 20, 40 and so on
            log.warning(
                "No group has been active for %d steps, so the rewards give no gradient. %s",
                len(self._idle),
                self._why(),
            )

    def _why(self) -> str:
        def mean(name: str) -> float:
            return fmean(row[name] for row in self._idle)

        if max(mean("unscored"), mean("verifier_failures")) > mean("rollouts") / 2:
            return "Most rollouts get no verdict: check the verifier."
        if mean("success_rate") > 0.95:
            return "Nearly every rollout is correct: use harder problems."
        if mean("success_rate") > 0 or mean("entropy") < 0.01:
            return (
                "All rollouts of a prompt get the same reward: raise temperature or group_size, or lower lr."
            )
        if mean("truncated") > 0.5:
            return f"No rollout is correct, and {mean('truncated'):.0%} are cut off: raise max_new_tokens."
        return (
            "No rollout is correct. Check in rollouts.jsonl that answers come in a form the verifier "
            "finds; if they do, use easier problems, a stronger model or a larger group_size."
        )

    def _once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            log.warning("%s", message)
