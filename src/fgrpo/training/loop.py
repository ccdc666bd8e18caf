"""The training loop. `Trainer.step` is the algorithm."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from fgrpo.rollout.collector import Group, GroupRequest, RolloutCollector
from fgrpo.rollout.settings import SeedPurpose
from fgrpo.training.advantages import AdvantageEstimator, ScoredGroup
from fgrpo.training.curriculum import Curriculum
from fgrpo.training.learner import Learner
from fgrpo.training.monitor import Monitor
from fgrpo.training.recovery import Recovery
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
    recovery: Recovery  # checkpoints and interruptions

    def step(self, step: int) -> None:
        """Problems -> rollouts -> verdicts -> advantages -> update -> new weights to the sampler."""
        groups = self._collect(step)
        self.curriculum.observe(groups)
        scored = self.estimator.add_advantages(groups, step)
        self.monitor.on_rollouts(scored, step)
        with self.recovery.committing(step):
            metrics = self.learner.update(self._select(scored, step), step)
            self.monitor.on_update(metrics, step)
        self.collector.sampler.sync(self.learner.policy, step)

    def _collect(self, step: int) -> list[Group]:
        """Sample and grade a batch. Dynamic sampling draws more until it has a batch of mixed groups."""
        settings = self.settings
        groups: list[Group] = []
        for _ in range(settings.max_rounds):
            first = self.curriculum.problems_drawn
            requests = [
                GroupRequest(
                    problem,
                    range(settings.group_size),
                    (settings.seed, SeedPurpose.ROLLOUTS, number),
                    settings.data,
                )
                for number, problem in enumerate(self.curriculum.draw(settings.prompts_per_step), first)
            ]
            groups += self.collector.collect(requests, step)
            if sum(group.mixed for group in groups) >= settings.prompts_per_step:
                break
        return groups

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

    def run(self, save_model: Callable[[], None]) -> None:
        """Train from the restored checkpoint, or from the start, to the last step."""
        start = self.recovery.step
        self.collector.sampler.sync(self.learner.policy, start)
        with self.recovery.saving_on_error():
            with self.monitor.running(start):
                for step in range(start + 1, self.settings.steps + 1):
                    self.monitor.on_step_begin()
                    self.step(step)
                    self.monitor.on_step_end(step)
                    self.recovery.save_if_due()
            self.recovery.finish(save_model)
