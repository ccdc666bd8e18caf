"""Everything that watches a run: its log files, trackers, progress bar and periodic evaluations."""

import json
import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fgrpo.errors import Collapsed
from fgrpo.runtime.callbacks import Callbacks
from fgrpo.runtime.distributed import Distributed
from fgrpo.runtime.progress import progress
from fgrpo.runtime.signals import defer_signals
from fgrpo.storage.files import append_rows, atomic_directory, read_rows
from fgrpo.storage.upgrade import FORMAT_VERSION
from fgrpo.training.folder import BEST_RECORD, RunFolder, last_step, rewind
from fgrpo.training.health import Health
from fgrpo.training.heldout import HeldOutEvaluator
from fgrpo.training.learner import ScoredGroup
from fgrpo.training.metrics import batch_metrics, print_completions, rollout_rows
from fgrpo.training.settings import MonitorSettings, is_due
from fgrpo.training.trackers import Trackers

log = logging.getLogger(__name__)
_STATUS = (
    "success {success_rate:.2f}  active {active_groups:.2f}  entropy {entropy:.2f}  "
    "length {length_mean:.0f}  cut off {truncated:.0%}"
)


class BestCheckpoint:
    """Its state is the record in `best/`, so a resumed run continues from that."""

    def __init__(self, folder: RunFolder, k: int, patience: int | None, save: Callable[[Path], None]) -> None:
        self._folder, self._k, self._patience, self._save = folder, k, patience, save
        self._record = folder.best_record() if folder.begun else None  # a false start may have left one

    def observe(self, step: int, pass_at_k: Mapping[str, float]) -> None:
        score = pass_at_k[str(self._k)]
        if self._record and score <= self._record["score"]:
            return
        self._record = {"format_version": FORMAT_VERSION, "step": step, "k": self._k, "score": score}
        with defer_signals(), atomic_directory(self._folder.best) as draft:
            self._save(draft)
            (draft / BEST_RECORD).write_text(json.dumps(self._record))
        log.info("Step %d has the best held-out pass@%d so far, and is saved in best/.", step, self._k)

    def out_of_patience(self, evals: Sequence[Mapping[str, Any]]) -> bool:
        if not (self._patience and self._record):
            return False
        return sum(row["step"] > self._record["step"] for row in evals) >= self._patience


@dataclass
class Monitor:
    """Every rank calls the hooks, because all of them sample in an evaluation. Only the main one writes."""

    settings: MonitorSettings
    folder: RunFolder
    steps: int
    gamma_at: Callable[[int], float]
    held_out: HeldOutEvaluator | None
    rare_nll_rise: Callable[[], float] | None
    open_trackers: Callable[[int], AbstractContextManager[Trackers]]
    distributed: Distributed
    callbacks: Callbacks
    best: BestCheckpoint | None
    health: Health
    # The rows of metrics.jsonl, and on the main process those of evals.jsonl.
    metrics: list[dict[str, Any]] = field(default_factory=list)
    evals: list[dict[str, Any]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._is_main = self.distributed.is_main
        self._sync_seconds = 0.0

    @contextmanager
    def running(self, start: int) -> Iterator[None]:
        """Open the logs after step `start`, and evaluate that step if its evaluation is missing."""
        evaluated = self.distributed.broadcast(self._is_main and self._rewind(start))
        self.metrics = self.distributed.broadcast(self.metrics)
        self.health.history = list(self.metrics)
        with ExitStack() as stack:
            if self._is_main:
                self._trackers = stack.enter_context(self.open_trackers(start + 1 if start else 0))
                self._advance = stack.enter_context(progress(self.folder.path.name, start, self.steps))
            self._step = start
            self.callbacks.call("on_train_begin", start)
            if not evaluated and self._evaluation_due(start):
                self._track(self._evaluate(start), start)
                if self._is_main and start < self.steps:
                    self._advance("", 0, timed=False)
            yield
            self.callbacks.call("on_train_end", self._step)

    def on_step_begin(self, step: int) -> None:
        self.callbacks.call("on_step_begin", step - 1)
        self._step = step
        self._began = time.perf_counter() - self._sync_seconds

    @contextmanager
    def syncing(self) -> Iterator[None]:
        """Time a weight sync. Its step is already logged, so it counts towards the next one."""
        began = time.perf_counter()
        yield
        self._sync_seconds = time.perf_counter() - began

    def on_rollouts(self, scored: Sequence[ScoredGroup], step: int) -> None:
        self._step_metrics = batch_metrics(scored)
        if self._is_main:
            append_rows(self.folder.rollouts, rollout_rows(scored, step, self.settings.log_groups))
        if self._is_main and self.settings.log_completions:
            rows = list(rollout_rows(scored, step, max(1, self.settings.log_groups)))
            print_completions(rows, self.settings.num_completions_to_print)
            self._trackers.log_completions(rows, step)
        try:
            self.health.observe(scored, self._step_metrics, step)
        except Collapsed:
            if self._is_main:  # the report needs the step that showed it
                append_rows(self.folder.metrics, self.health.history[-1:])
            raise

    def on_update(self, metrics: Mapping[str, float], step: int) -> None:
        seconds = time.perf_counter() - self._began
        self._step_metrics = {
            "seconds": seconds,
            **self._step_metrics,
            **metrics,
            "gamma": self.gamma_at(step),
        }
        self.metrics.append({"step": step, **self._step_metrics})
        if self._is_main:
            append_rows(self.folder.metrics, self.metrics[-1:])

    def on_step_end(self, step: int) -> bool:
        """Evaluate if that is due, and return whether the run stops here, before its last step."""
        if self._is_main:
            self._advance(_STATUS.format(**self._step_metrics))
            self.callbacks.log(self._step_metrics, step)
        self.callbacks.call("on_step_end", step)
        values = {f"train/{name}": value for name, value in self._step_metrics.items()}
        if self._evaluation_due(step) or self._stopping(step):
            values |= self._evaluate(step)
        self._track(values, step)
        if stop := self._stopping(step):
            log.info("A callback stopped the run after step %d. Resuming continues it.", step)
        return stop or self.stops_early(step)

    def stops_early(self, step: int) -> bool:
        """Return whether `early_stopping_patience` has run out before the last step."""
        if not (self.best and self.settings.early_stopping_patience and step < self.steps):
            return False
        if stop := self.distributed.broadcast(self.best.out_of_patience(self.evals)):
            log.info("Stopping after step %d, since %s has stopped improving.", step, self.settings.keep_best)
        return stop

    def _stopping(self, step: int) -> bool:
        asked = self.callbacks and any(self.distributed.all_gather(self.callbacks.should_stop))
        return bool(asked) and step < self.steps

    def _evaluation_due(self, step: int) -> bool:
        at_start = self.settings.eval_at_start or self.steps == 0
        return is_due(step, self.settings.eval_every, self.steps) if step else at_start

    def _track(self, values: dict[str, Any], step: int) -> None:
        if self._is_main and values:
            self._trackers.log(values, step)

    def _evaluate(self, step: int) -> dict[str, float]:
        """Evaluate and log the result, and return it under the trackers' names."""
        values = {}
        if self.held_out and (result := self.held_out.evaluate(step)):
            if self.best:  # first, so that no logged evaluation has gone unobserved after a crash
                self.best.observe(step, result["pass_at_k"])
            self.evals.append({"step": step, **result})
            append_rows(self.folder.evals, self.evals[-1:])
            passes = result["pass_at_k"]
            shown = [
                k for k in passes if k in ("1", "8", "256", str(result["samples"]), str(self.settings.best_k))
            ]
            values = {f"eval/pass_at_{k}": value for k, value in passes.items()}
            for name, own in result.get("sources", {"": result}).items():
                scores = "  ".join(f"pass@{k} {own['pass_at_k'][k]:.1%}" for k in shown)
                log.info("Held out%s, step %d:  %s", f" of {name}" * bool(name), step, scores)
                values |= {f"eval/pass_at_{k}/{name}": v for k, v in own["pass_at_k"].items() if name}
        if self.rare_nll_rise and self._is_main:
            rise = values["eval/rare_nll_rise"] = self.rare_nll_rise()
            append_rows(self.folder.forgetting, [{"step": step, "nll_rise": rise}])
            log.info("Rare trajectories, step %d:  NLL rise %.3f", step, rise)
        if values:
            # As a Trainer names them.
            logs = {name.replace("/", "_", 1): value for name, value in values.items()}
            self.callbacks.log(logs, step)
            self.callbacks.call("on_evaluate", step, metrics=logs)
        return values

    def _rewind(self, step: int) -> bool:
        """Drop the log rows after `step`, and return whether that step has been evaluated."""
        folder = self.folder
        logs = [folder.evals] * bool(self.held_out) + [folder.forgetting] * bool(self.rare_nll_rise)
        # heldout/latest must match only at the final step, because an earlier one is overwritten later.
        lost = step == self.steps and self.held_out and folder.evaluated_step() != step
        evaluated = folder.begun and not lost and all(last_step(path, step) == step for path in logs)
        for path in folder.logs:
            rewind(path, step - (path in logs and not evaluated))
        self.metrics, self.evals = read_rows(folder.metrics), read_rows(folder.evals)
        return evaluated
