"""The one training loop: problems, groups, verdicts, advantages, update."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fgrpo.disk import append_rows, flush
from fgrpo.errors import Diverged, InputError, needing_memory
from fgrpo.evaluation.solutions import retention
from fgrpo.evaluation.trajectories import RareSet
from fgrpo.objective.rules import Rule
from fgrpo.progress import progress
from fgrpo.sampling.groups import Group, Roller
from fgrpo.sampling.settings import Purpose
from fgrpo.stopping import uninterrupted
from fgrpo.training.checkpoint import Checkpoints, Position
from fgrpo.training.credit import credit
from fgrpo.training.data import Data, draw
from fgrpo.training.folder import RunFolder, last_step, rewind
from fgrpo.training.health import Health
from fgrpo.training.heldout import evaluate_held_out
from fgrpo.training.metrics import batch_metrics, rollout_rows
from fgrpo.training.settings import TrainSettings
from fgrpo.training.trackers import tracking
from fgrpo.training.update import Learner

log = logging.getLogger(__name__)

_STATUS = "success {success_rate:.2f}  active {active_groups:.2f}  entropy {entropy:.2f}"


@dataclass
class Trainer:
    settings: TrainSettings
    folder: RunFolder
    data: Data
    roller: Roller
    rule: Rule
    rare: RareSet | None

    def __post_init__(self) -> None:
        """Pick up from the newest checkpoint, if there is one. Nothing is written yet."""
        sampler, team = self.roller.sampler, self.roller.team
        self._leads = team.leads
        # Built first, because it takes the starting weights as the KL reference.
        self._learner = Learner(sampler.policy, self.settings, sampler.max_new_tokens, team)
        self._health = Health(self.settings.idle_steps)
        self._checkpoints = Checkpoints(
            self.folder.checkpoints, sampler.policy, self._learner.optimizer, team
        )
        with needing_memory("loading a checkpoint", "Resume on a machine with more."):
            restored = self._checkpoints.restore(max(0, last_step(self.folder.metrics)))
        if restored is None and self.folder.model.exists() and self.folder.metrics.exists():
            raise InputError(
                f"{self.folder.path} is finished and has no checkpoint to go on from. Start a new run "
                "from its model."
            )
        self._position = self._saved = restored or Position()
        self._updates = 0  # that the weights had had when they last belonged to `_position`
        if self._position.step > self.settings.steps:
            raise InputError(
                f"steps is {self.settings.steps}, but the run is already at step {self._position.step}."
            )

    def run(self, finish: Callable[[], None]) -> None:
        """Train to the last step, where the leader calls `finish`."""
        if self._position.step:
            log.info("Resuming after step %d.", self._position.step)
        evaluated = self.roller.team.from_leader(self._leads and self._rewind())
        try:
            self._run(evaluated)
            with uninterrupted():
                self._saved = self._position  # merging an adapter leaves nothing to make a checkpoint of
                if self._leads:
                    finish()
        except Diverged:
            raise
        except BaseException:
            # The step under way is dropped, and the one before is saved, unless the weights have moved on.
            if self._learner.optimizer.updates == self._updates:
                try:
                    if self._save():
                        log.info("Saved after step %d.", self._position.step)
                except Exception as error:  # the first error is the one to raise
                    log.warning("Step %d could not be saved. %s", self._position.step, error)
            raise

    def _run(self, evaluated: bool) -> None:
        settings = self.settings
        with self._recording() as record:
            if not evaluated and self._evaluation_due():
                record({}, self._evaluate())
            while self._position.step < settings.steps:
                metrics = self._step()
                record(metrics, self._evaluate() if self._evaluation_due() else {})
                if settings.save_every and self._due(settings.save_every):
                    self._save()

    def _save(self) -> bool:
        if not self._leads or self._saved == self._position:
            return False
        with uninterrupted():
            flush(*self.folder.logs)
            self._checkpoints.save(self._position, self.settings.keep_checkpoints)
            self._saved = self._position
        return True

    def _rewind(self) -> bool:
        """Take the folder back to where the run stands. Returns whether that step has its evaluation."""
        folder, step = self.folder, self._position.step
        self._checkpoints.set_aside_after(step)
        logs = [folder.evals] * bool(self.data.held_out) + [folder.forgetting] * bool(self.rare)
        # Only the last evaluation must be there in full; any other is replaced before the run ends.
        lost = step == self.settings.steps and self.data.held_out and folder.evaluated_step() != step
        evaluated = folder.begun and not lost and all(last_step(path, step) == step for path in logs)
        for path in folder.logs:
            rewind(path, step - (path in logs and not evaluated))
        return evaluated

    @contextmanager
    def _recording(self) -> Iterator[Callable[[Mapping[str, Any], Mapping[str, float]], None]]:
        """Yields a function that gives a step's metrics and evaluation to the bar and the trackers."""
        if not self._leads:
            yield lambda *_: None
            return
        folder, start = self.folder, self._position.step

        def record(metrics: Mapping[str, Any], evaluation: Mapping[str, float]) -> None:
            if metrics:
                advance(_STATUS.format(**metrics))
            named = {f"train/{name}": value for name, value in metrics.items()}
            track({**named, **evaluation}, self._position.step)

        with (
            tracking(self.settings, folder.path, start and start + 1) as track,
            progress(folder.path.name, start, self.settings.steps) as advance,
        ):
            yield record

    def _append(self, path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
        if self._leads:
            append_rows(path, rows)

    def _step(self) -> dict[str, Any]:
        settings, step = self.settings, self._position.step + 1
        began = time.perf_counter()
        groups = self._sample(step)
        sampled = credit(groups, settings, step, self.roller.sampler.max_new_tokens, self.rule)
        batch = sampled
        if settings.dynamic_sampling:
            batch = [item for item in sampled if item.group.mixed][: settings.prompts_per_step]
            if len(batch) < settings.prompts_per_step:
                log.warning(
                    "Step %d: dynamic sampling found %d mixed groups of the %d wanted in %d rounds, "
                    "so the step is smaller.",
                    *(step, len(batch), settings.prompts_per_step, settings.dynamic_sampling_rounds),
                )
        metrics = batch_metrics(sampled)
        self._append(self.folder.rollouts, rollout_rows(sampled, step, settings.log_groups))
        self._health.observe(sampled, metrics)
        with uninterrupted():
            metrics |= self._learner.update(batch, step)
            metrics = {"seconds": time.perf_counter() - began, **metrics, "gamma": settings.gamma_at(step)}
            self._append(self.folder.metrics, [{"step": step, **metrics}])
            self._position = Position(step, self._position.problems_drawn + len(groups))
            self._updates = self._learner.optimizer.updates
        return metrics

    def _sample(self, step: int) -> list[Group]:
        """One batch; under dynamic sampling, more until they hold a batch's worth of mixed groups."""
        settings, size = self.settings, self.settings.prompts_per_step
        groups: list[Group] = []
        for _ in range(settings.most_rounds):
            first = self._position.problems_drawn + len(groups)
            problems = draw(self.data.train.problems, (settings.seed, Purpose.DATA_ORDER), first, size)
            streams = [(settings.seed, Purpose.ROLLOUTS, first + index) for index in range(size)]
            groups += self.roller.roll(problems, settings.group_size, streams, step)
            if sum(group.mixed for group in groups) >= size:
                break
        return groups

    def _evaluate(self) -> dict[str, float]:
        """Write an evaluation down, and return it under the trackers' names."""
        settings, folder, step = self.settings, self.folder, self._position.step
        values = {}
        held_out, target = self.data.held_out, folder.latest_evaluation if step else folder.first_evaluation
        if held_out and (result := evaluate_held_out(self.roller, held_out, settings, step, target)):
            if step and folder.first_evaluation.exists():
                result |= retention(folder.first_evaluation, target)
            append_rows(folder.evals, [{"step": step, **result}])
            passes = result["pass_at_k"]
            shown = [k for k in passes if k in ("1", "8", "256", str(result["samples"]))]
            log.info("Held out, step %d:  %s", step, "  ".join(f"pass@{k} {passes[k]:.1%}" for k in shown))
            values = {f"eval/pass_at_{k}": value for k, value in passes.items()}
        if self.rare and self._leads:
            rise = float(self.rare.rises(self.roller.sampler.policy, settings.micro_batch_tokens).mean())
            append_rows(folder.forgetting, [{"step": step, "nll_rise": rise}])
            log.info("Rare trajectories, step %d:  NLL rise %.3f", step, rise)
            values["eval/rare_nll_rise"] = rise
        return values

    def _evaluation_due(self) -> bool:
        if self._position.step == 0:
            return self.settings.eval_at_start or self.settings.steps == 0
        return self._due(self.settings.eval_every)

    def _due(self, every: int) -> bool:
        step = self._position.step
        return step == self.settings.steps or (every > 0 and step % every == 0)
