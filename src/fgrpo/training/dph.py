"""DPH-RL (arXiv 2509.07430): what the starting model solves is kept by a forward KL, and RL gets the rest.

On the starting model's own samples, that divergence is their NLL plus a constant, so no reference is needed.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from fgrpo.data.manifest import digest
from fgrpo.data.problem import Problem
from fgrpo.errors import InputError
from fgrpo.model.attention import PromptGroup
from fgrpo.model.policy import Policy
from fgrpo.objective.terms import LossTerm
from fgrpo.rollout.collector import Group, GroupRequest, RolloutCollector
from fgrpo.rollout.settings import SeedPurpose
from fgrpo.runtime.distributed import Distributed
from fgrpo.storage.files import read_rows, write_rows
from fgrpo.training.curriculum import Curriculum, ShuffledEpochs
from fgrpo.training.settings import TrainSettings
from fgrpo.training.sft import backward_nll

log = logging.getLogger(__name__)


@dataclass
class DPH(LossTerm):
    """The forward KL on one correct sample of each anchored problem, and a `Curriculum` that skips those."""

    order: Curriculum
    problems: Sequence[Problem]
    settings: TrainSettings
    policy: Policy
    distributed: Distributed
    path: Path
    _samples: dict[str, PromptGroup] = field(default_factory=dict)

    def prepare(self, collector: RolloutCollector, step: int) -> None:
        """Sample the starting model, or read its samples if the run has gone past it."""
        distributed = collector.distributed
        if step:
            if not distributed.broadcast(self.path.exists()):
                raise InputError(f"Cannot resume without {self.path}, the starting model's samples.")
            rows = distributed.broadcast(read_rows(self.path) if distributed.is_main else [])
        else:
            rows = self._sample(collector)
            if distributed.is_main:
                write_rows(self.path, rows)
        self._samples = {row["key"]: PromptGroup(row["prompt"], [row["completion"]]) for row in rows}

    def _sample(self, collector: RolloutCollector) -> list[dict[str, Any]]:
        settings, seed = self.settings, (self.settings.seed, SeedPurpose.ANCHORS)
        problems = ShuffledEpochs(self.problems, seed).draw(min(settings.dph_problems, len(self.problems)))
        log.info("Sampling the starting model on %d problems, for dph_coef.", len(problems))
        requests = [
            GroupRequest(problem, range(settings.group_size), (*seed, number), settings.data_source)
            for number, problem in enumerate(problems)
        ]
        rows = [
            {
                "key": _key(group.problem),
                "prompt": group.prompt.tokens,
                "completion": group.rollouts[[bool(v.correct) for v in group.verdicts].index(True)].tokens,
            }
            for group in collector.collect(requests)
            if group.successes >= settings.dph_success_rate * settings.group_size
        ]
        anchored = {row["key"] for row in rows}
        if all(_key(problem) in anchored for problem in self.problems):
            raise InputError("Every problem reaches dph_success_rate, so none is left for RL.")
        if not rows:
            raise InputError(
                "No problem reaches dph_success_rate, so dph_coef would do nothing. Lower the rate."
            )
        log.info("%d problems reach dph_success_rate, and are left out of RL.", len(anchored))
        return rows

    def backward(self, step: int, mini_batch: int, mini_batches: int) -> float:
        """A step trains on up to `prompts_per_step` of the samples, which its mini-batches share."""
        settings, samples = self.settings, list(self._samples.values())
        order = np.random.default_rng((settings.seed, SeedPurpose.ANCHORS, step)).permutation(len(samples))
        share = [samples[index] for index in order[: settings.prompts_per_step][mini_batch::mini_batches]]
        memory = settings.micro_batch_tokens, settings.activation_checkpointing
        return backward_nll(
            self.policy, share, self.distributed, *memory, settings.dph_coef, settings.temperature
        )

    @property
    def problems_drawn(self) -> int:
        return self.order.problems_drawn

    def draw(self, count: int) -> list[Problem]:
        drawn: list[Problem] = []
        while len(drawn) < count:
            drawn += [p for p in self.order.draw(count - len(drawn)) if _key(p) not in self._samples]
        return drawn

    def observe(self, groups: Sequence[Group]) -> None:
        self.order.observe(groups)

    def state_dict(self) -> dict[str, Any]:
        return self.order.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.order.load_state_dict(state)


def _key(problem: Problem) -> str:
    return digest(problem.key or problem.id)
