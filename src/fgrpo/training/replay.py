"""Replay of correct rollouts, as in Re:Max: a rare solution is rehearsed as often as a common one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from fgrpo.errors import InputError
from fgrpo.model.attention import PromptGroup
from fgrpo.model.policy import Policy
from fgrpo.objective.terms import LossTerm
from fgrpo.rollout.collector import Group, RolloutCollector
from fgrpo.rollout.settings import SeedPurpose
from fgrpo.runtime.distributed import Distributed
from fgrpo.storage.files import append_rows, read_rows
from fgrpo.training.settings import TrainSettings
from fgrpo.training.sft import backward_nll

_KEPT = 8  # solutions of a problem, since long completions are all distinct


@dataclass
class Replay(LossTerm):
    """The NLL of one stored solution of each of `prompts_per_step` problems, all drawn uniformly."""

    settings: TrainSettings
    policy: Policy
    distributed: Distributed
    path: Path
    _solutions: dict[tuple[int, ...], list[list[int]]] = field(default_factory=dict)  # by prompt

    def prepare(self, collector: RolloutCollector, step: int) -> None:
        if step and not self.distributed.broadcast(self.path.exists()):
            raise InputError(f"Cannot resume without {self.path}, the solutions that the run replays.")
        for row in self.distributed.broadcast(read_rows(self.path) if self.distributed.is_main else []):
            if row["step"] <= step:
                self._add(row)

    def on_batch(self, groups: Sequence[Group], step: int) -> None:
        rows = [
            {"step": step, "prompt": group.prompt.tokens, "completion": rollout.tokens}
            for group in groups
            for rollout, verdict in zip(group.rollouts, group.verdicts, strict=True)
            if verdict.correct and rollout.finished
        ]
        new = [row for row in rows if self._add(row)]
        if self.distributed.is_main:
            append_rows(self.path, new)

    def _add(self, row: Mapping[str, Any]) -> bool:
        known = self._solutions.setdefault(tuple(row["prompt"]), [])
        if new := len(known) < _KEPT and row["completion"] not in known:
            known.append(row["completion"])
        return new

    def backward(self, step: int, mini_batch: int, mini_batches: int) -> float:
        settings, stored = self.settings, list(self._solutions.items())
        rng = np.random.default_rng((settings.seed, SeedPurpose.REPLAY, step))
        drawn = [stored[index] for index in rng.permutation(len(stored))[: settings.prompts_per_step]]
        batch = [PromptGroup(prompt, [known[rng.integers(len(known))]]) for prompt, known in drawn]
        memory = settings.micro_batch_tokens, settings.activation_checkpointing
        weighting = settings.replay_coef, settings.temperature
        return backward_nll(
            self.policy, batch[mini_batch::mini_batches], self.distributed, *memory, *weighting
        )
