"""Watch a run's steps for a verifier that fails, rewards that give no gradient, a collapse or an exploit."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from fgrpo.analysis.diagnosis import find_collapse, find_exploits
from fgrpo.errors import Collapsed, InputError
from fgrpo.evaluation.health import NONE_ADVICE, check_cut_off
from fgrpo.rollout.collector import Group
from fgrpo.training.learner import ScoredGroup

log = logging.getLogger(__name__)
_FAILED_STEPS = 3  # in a row, before the run stops
_FAILED_SHARE = 0.9  # of a step's rollouts


class Health:
    def __init__(self, config: Mapping[str, Any], default_limit: int | None = None) -> None:
        """`config` has the run's settings. `default_limit` is `max_new_tokens`, if nobody chose it."""
        self._config, self._default_limit = config, default_limit
        self._patience = min(_FAILED_STEPS, config["steps"])
        self._idle_steps = min(config["idle_steps"], max(config["steps"], 2))  # a short trial is warned too
        self._idle: list[Mapping[str, Any]] = []
        self._failed_steps, self._steps = Counter[str](), Counter[str]()  # by source
        self._has_worked: set[tuple[str, str]] = set()
        self._has_scored: set[str] = set()
        self._warned: set[str] = set()
        self.history: list[Mapping[str, Any]] = []  # each step's metrics

    @property
    def falling(self) -> bool:
        """Whether the last step's rollouts may be the start of a collapse."""
        *before, last = [row["success_rate"] for row in self.history[-33:]]
        return bool(before) and last < fmean(before) / 2

    def observe(self, batch: Sequence[ScoredGroup], metrics: Mapping[str, Any], step: int) -> None:
        groups = [item.group for item in batch]
        if step == 1 and self._default_limit:
            rollouts = [r for group in groups if not group.problem.limit(0) for r in group.rollouts]
            check_cut_off(
                sum(not r.finished for r in rollouts), len(rollouts), self._default_limit, share=0.5
            )
        for source in dict.fromkeys(group.problem.source for group in groups):
            self._check_grading(source, [group for group in groups if group.problem.source == source])
        if any(item.silenced for item in batch):
            self._once(
                "silenced",
                "A group in which every rollout is correct has focal weight 0, so its length and format "
                "rewards give no gradient. They still do in every group that has a wrong rollout. "
                "To keep them alive, set min_focal_weight, for example to 0.1.",
            )
        self.history.append({"step": step, **metrics})
        collapse = find_collapse(self.history, self._config)
        if collapse and self._config["stop_on_collapse"]:
            raise Collapsed(collapse.message, collapse.last_good_step)
        if collapse:
            self._once("diagnosis", collapse.message)
        for source, message in find_exploits(self.history, self._config).items():
            self._once(f"diagnosis of {source}", message)
        self._idle = [] if metrics["active_groups"] else [*self._idle, metrics]
        rounds, rest = divmod(len(self._idle), self._idle_steps)
        if rest == 0 and rounds.bit_count() == 1:  # by default after 10 steps, then 20, 40 and so on
            log.warning(
                "No group has been active for %d steps, so the rewards give no gradient. %s",
                len(self._idle),
                self._why(),
            )

    def _check_grading(self, source: str, groups: Sequence[Group]) -> None:
        verdicts, of = [v for group in groups for v in group.verdicts], f" of {source}" * bool(source)
        self._steps[source] += 1
        for term in dict.fromkeys(name for verdict in verdicts for name in verdict.terms):
            failures = [v.failed_terms[term] for v in verdicts if term in v.failed_terms]
            if len(failures) < len(verdicts):
                self._has_worked.add((source, term))
            # One odd problem may fail on all of its rollouts.
            elif (source, term) not in self._has_worked and len(groups) * self._steps[source] > 1:
                raise InputError(f"The reward {term} failed on every rollout{of} so far: {failures[-1]}")
        failures = [verdict.failure for verdict in verdicts if verdict.failure is not None]
        failed = len(failures) >= _FAILED_SHARE * len(verdicts)
        self._failed_steps[source] = (self._failed_steps[source] + 1) * failed
        if self._failed_steps[source] == _FAILED_STEPS:
            raise InputError(
                f"The verifier failed on nearly every rollout of {_FAILED_STEPS} steps{of}: {failures[-1]}"
            )
        # Once there have been verdicts, a batch without any may be a task that the verifier skips.
        if any(verdict.reward is not None for verdict in verdicts):
            self._has_scored.add(source)
        if self._steps[source] >= self._patience and not (failures or source in self._has_scored):
            raise InputError(f"The verifier returned None for every rollout{of} so far. {NONE_ADVICE}")
        for failure in failures:
            self._once(
                failure.partition(":")[0],
                f"The verifier failed on a rollout (counted in verifier_failures): {failure}",
            )

    def _why(self) -> str:
        def mean(name: str) -> float:
            return fmean(row[name] for row in self._idle)

        if max(mean("unscored"), mean("verifier_failures")) > mean("rollouts") / 2:
            return "Most rollouts get no verdict: check the verifier."
        if any(topic.startswith("diagnosis") for topic in self._warned):
            return "The warning above names the likely cause."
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
