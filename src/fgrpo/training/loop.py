"""The training loop. `Trainer.step` is the algorithm."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fgrpo.rollout.collector import Group, GroupRequest, RolloutCollector
from fgrpo.rollout.settings import SeedPurpose
from fgrpo.training.checkpoint import Checkpointer
from fgrpo.training.curriculum import Curriculum
from fgrpo.training.learner import AdvantageEstimator, Learner, ScoredGroup, russian_roulette
from fgrpo.training.monitor import Monitor
from fgrpo.training.settings import RunSettings

log = logging.getLogger(__name__)


@dataclass
class Trainer:
    settings: RunSettings
    curriculum: Curriculum
    collector: RolloutCollector
    estimator: AdvantageEstimator
    learner: Learner
    monitor: Monitor  # metrics, logs and held-out evaluation
    checkpointer: Checkpointer  # checkpoints and interruptions
    source: str  # the data's name, for the verifier
    max_staleness: int = 0
    _rounds: int = 1  # the batches that the last step drew

    def step(self, step: int) -> None:
        """Problems -> rollouts -> verdicts -> advantages -> update -> new weights to the sampler."""
        groups = self._collect(step)
        self.collector.sampler.sleep()
        self.curriculum.observe(groups)
        scored = self.estimator.add_advantages(groups, step)
        self.monitor.on_rollouts(scored, step)
        self.checkpointer.on_rollouts(healthy=not self.monitor.health.falling)
        with self.checkpointer.committing(step):
            metrics = self.learner.update(self._thin(self._select(scored, step), step), step)
            self.monitor.on_update(metrics, step)
        with self.monitor.syncing():
            self.collector.sampler.sync(self.learner.policy, step)

    def _collect(self, step: int) -> list[Group]:
        """Sample and grade a batch. Dynamic sampling draws more until it has a batch of mixed groups."""
        settings = self.settings
        count = settings.prompts_per_step
        if self.max_staleness:
            self._prefetch(count * self._rounds * (1 + min(self.max_staleness, settings.steps - step)))
        groups: list[Group] = []
        for _ in range(settings.max_rounds):
            groups += self.collector.collect(self._draw(count), step)
            if sum(group.mixed for group in groups) >= count:
                break
        self._rounds = len(groups) // count
        return groups

    def _draw(self, count: int) -> list[GroupRequest]:
        settings, first = self.settings, self.curriculum.problems_drawn
        indices = range(settings.group_size)
        return [
            GroupRequest(problem, indices, (settings.seed, SeedPurpose.ROLLOUTS, number), self.source)
            for number, problem in enumerate(self.curriculum.draw(count), first)
        ]

    def _prefetch(self, count: int) -> None:
        """Start sampling for the next steps. The curriculum is put back, so a checkpoint skips no problem."""
        state = self.curriculum.state_dict()
        upcoming = self._draw(count)
        self.curriculum.load_state_dict(state)
        self.collector.prefetch(upcoming)

    def _select(self, scored: list[ScoredGroup], step: int) -> list[ScoredGroup]:
        """Choose the groups to train on: all of them, or under dynamic sampling the mixed ones."""
        if not self.settings.dynamic_sampling:
            return scored
        wanted = self.settings.prompts_per_step
        batch = [item for item in scored if item.group.mixed][:wanted]
        if len(batch) < wanted:
            log.warning(
                "Step %d: dynamic sampling found %d mixed groups of the %d wanted in %d rounds, "
                "so the step is smaller.",
                *(step, len(batch), wanted, self.settings.dynamic_sampling_rounds),
            )
        return batch

    def _thin(self, batch: list[ScoredGroup], step: int) -> list[ScoredGroup]:
        settings, objective = self.settings, self.learner.objective
        # With either of these terms, every group needs a gradient pass anyway.
        if not settings.negligible_weight or objective.kl_coef or objective.entropy_coef:
            return batch
        rng = np.random.default_rng((settings.seed, SeedPurpose.ROULETTE, step))
        return russian_roulette(batch, settings.negligible_weight, rng)

    def run(self, save_model: Callable[[int], None]) -> None:
        """Train from the restored checkpoint, or from the start, to the last step or an early stop."""
        start = self.checkpointer.step
        self.collector.sampler.sync(self.learner.policy, start)
        for term in self.learner.terms:
            term.prepare(self.collector, start)
        with self.checkpointer.saving_on_error():
            with self.monitor.running(start):
                last = start if self.monitor.stops_early(start) else self.settings.steps
                for step in range(start + 1, last + 1):
                    self.monitor.on_step_begin(step)
                    self.step(step)
                    stop = self.monitor.on_step_end(step)
                    if self.checkpointer.save_if_due(stop):
                        self.monitor.callbacks.call("on_save", step)
                    if stop:
                        break
            self.checkpointer.finish(save_model)
