"""Keep a run resumable: write and restore its checkpoints, and save the last whole step when it stops."""

import json
import logging
import shutil
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file

from fgrpo.errors import Collapsed, Diverged, InputError, describe_error, explain_out_of_memory
from fgrpo.model.loading import restore_weights
from fgrpo.model.policy import Policy
from fgrpo.model.saving import save_policy
from fgrpo.runtime.distributed import Distributed
from fgrpo.runtime.signals import defer_signals
from fgrpo.storage.files import atomic_directory, discard, flush
from fgrpo.storage.upgrade import FORMAT_VERSION, check_format, upgrade_checkpoint
from fgrpo.training.curriculum import Curriculum
from fgrpo.training.folder import RunFolder, last_step
from fgrpo.training.optimizer import Optimizer
from fgrpo.training.settings import is_due

log = logging.getLogger(__name__)

_STATE, _MOMENTS = "state.json", "optimizer.safetensors"


@dataclass(frozen=True)
class TrainerState:
    """With the seed, this determines all later random numbers, so no generator state needs saving."""

    step: int
    curriculum: dict[str, Any]


@dataclass(frozen=True)
class Checkpoints:
    root: Path
    policy: Policy
    optimizer: Optimizer
    distributed: Distributed
    keep: int  # how many of the newest checkpoints stay

    def save(self, state: TrainerState, prune: bool = True) -> None:
        for remnant in self.root.glob(".step-*"):  # left by a save that was killed
            shutil.rmtree(remnant, ignore_errors=True)
        with atomic_directory(self.root / f"step-{state.step:06d}") as draft:
            save_policy(self.policy, draft)
            save_file(self.optimizer.state_tensors(), draft / _MOMENTS)
            files = sorted(path for path in draft.iterdir() if path.is_file())
            checksums = {path.name: _checksum(path) for path in files}
            stored = {"format_version": FORMAT_VERSION, "step": state.step, **state.curriculum}
            (draft / _STATE).write_text(json.dumps({**stored, "checksums": checksums}))
        if prune:
            self.prune()

    def prune(self) -> None:
        for old in self._folders()[self.keep :]:
            discard(old)

    def restore(self, logged_steps: int | None = None) -> TrainerState | None:
        """Load the newest intact checkpoint, preferring one that is not ahead of the logged steps."""
        state = self._restore(logged_steps)
        if len(set(self.distributed.all_gather(state and state.step))) > 1:
            raise InputError(
                "The processes found different checkpoints. To resume, they need a shared run folder."
            )
        return state

    def _restore(self, logged_steps: int | None) -> TrainerState | None:
        folders = self._folders()
        for folder in sorted(folders, key=lambda f: logged_steps is not None and _step(f) > logged_steps):
            try:
                state = _verified(folder)
            except _Damaged as damage:
                log.warning("The checkpoint %s is damaged (%s), so the one before is tried.", folder, damage)
                continue
            if logged_steps is not None and _step(folders[0]) > logged_steps:
                fate = "will be recomputed" if state.step <= logged_steps else "stay missing"
                log.warning("metrics.jsonl ends at step %d. The rows after it %s.", logged_steps, fate)
            self._load(folder)
            return state
        if folders:
            raise InputError(f"No checkpoint in {self.root} is intact. Remove that folder to start again.")
        return None

    def set_aside_after(self, step: int) -> None:
        """Rename the checkpoints that are damaged or collapsed, so that they do not push good ones out."""
        for folder in self._folders():
            if _step(folder) > step:
                discard(aside := folder.with_name(f"unused-{folder.name}"))
                folder.rename(aside)

    def newest(self) -> Path | None:
        return next(iter(self._folders()), None)

    def _folders(self) -> list[Path]:
        """List the checkpoints, newest first."""
        numbered = [path for path in self.root.glob("step-*") if path.name.removeprefix("step-").isdecimal()]
        return sorted(numbered, key=_step, reverse=True)

    def _load(self, folder: Path) -> None:
        restore_weights(self.policy, folder)
        self.optimizer.load_state_tensors(load_file(folder / _MOMENTS))


class _Damaged(Exception):
    pass


def _verified(folder: Path) -> TrainerState:
    try:
        stored = json.loads((folder / _STATE).read_bytes())
        check_format(stored.pop("format_version"), folder)
        step, checksums = int(stored.pop("step")), stored.pop("checksums")
        state = TrainerState(step, upgrade_checkpoint(stored))
        if step != _step(folder):
            raise _Damaged(f"{_STATE} belongs to step {step}")
        for name, checksum in checksums.items():
            if _checksum(folder / Path(name).name) != checksum:
                raise _Damaged(f"{name} has changed since it was written")
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise _Damaged(describe_error(error)) from None
    return state


def _step(folder: Path) -> int:
    return int(folder.name.removeprefix("step-"))


def _checksum(path: Path) -> int:
    value = 0
    with path.open("rb") as file:
        while chunk := file.read(2**22):
            value = zlib.crc32(chunk, value)
    return value


class Checkpointer:
    def __init__(
        self,
        folder: RunFolder,
        checkpoints: Checkpoints,
        curriculum: Curriculum,
        *,
        steps: int,
        save_every: int,
    ) -> None:
        """Restore the weights, the optimizer and the curriculum from the newest checkpoint. Write nothing."""
        self._folder, self._checkpoints, self._curriculum = folder, checkpoints, curriculum
        self._steps, self._save_every = steps, save_every
        self._is_main = checkpoints.distributed.is_main
        with explain_out_of_memory("loading a checkpoint", "Resume on a machine with more memory."):
            restored = checkpoints.restore(max(0, last_step(folder.metrics)))
        if restored:
            curriculum.load_state_dict(restored.curriculum)
        elif folder.model.exists() and folder.metrics.exists():
            raise InputError(
                f"{folder.path} is finished and has no checkpoint to resume from. "
                "Start a new run from its model."
            )
        self._state = restored or TrainerState(0, curriculum.state_dict())  # at the last completed step
        self._updates = checkpoints.optimizer.updates  # optimizer updates at the last completed step
        self._saved_step = self.step
        self._healthy = False  # until a step has sampled
        if self.step > steps:
            raise InputError(f"steps is {steps}, but the run is already at step {self.step}.")

    @property
    def step(self) -> int:
        """The last completed step."""
        return self._state.step

    @contextmanager
    def committing(self, step: int) -> Iterator[None]:
        """Wrap the part of a step that changes the weights. Signals wait until the step is complete."""
        with defer_signals():
            yield
            self._state = TrainerState(step, self._curriculum.state_dict())
            self._updates = self._checkpoints.optimizer.updates

    @contextmanager
    def saving_on_error(self) -> Iterator[None]:
        """On an error or a signal, drop the step in progress and save the one before it."""
        if self.step:
            log.info("Resuming after step %d.", self.step)
        if self._is_main:
            self._checkpoints.set_aside_after(self.step)
        try:
            yield
        except Collapsed as collapse:
            raise Collapsed(f"{collapse}\n{self._keep_last_good(collapse.last_good_step)}") from None
        except Diverged:
            raise
        except BaseException:
            # After a partial update, the weights belong to no step and cannot be saved.
            if self._checkpoints.optimizer.updates == self._updates:
                try:
                    if self._save():
                        log.info("Saved after step %d.", self.step)
                    self._prune()
                except Exception as error:  # the original error is the one to raise
                    log.warning("Step %d could not be saved. %s", self.step, error)
            raise

    def _keep_last_good(self, step: int) -> str:
        if self._is_main:
            self._checkpoints.set_aside_after(step)
        good = self._checkpoints.newest()
        start = (
            f"The last good checkpoint is {good}. Start a new run with it as --model"
            if good
            else ("No checkpoint is older than the collapse. Start a new run")
        )
        return f"{start}, or go on regardless with --resume --no-stop-on-collapse."

    def on_rollouts(self, healthy: bool) -> None:
        """Remove old checkpoints, if the newest weights have just been seen to work."""
        self._healthy = healthy
        self._prune()

    def _prune(self) -> None:
        """While a collapse may be starting, any old checkpoint could be the last good one."""
        if self._is_main and self._healthy:
            self._checkpoints.prune()

    def save_if_due(self, stopping: bool = False) -> bool:
        due = self._save_every and is_due(self.step, self._save_every, self._steps)
        return bool(due or stopping) and self._save()

    def finish(self, save_model: Callable[[int], None]) -> None:
        """Have the main process save the final model."""
        with defer_signals():
            self._saved_step = self.step  # no checkpoint can be made once an adapter has been merged
            self._prune()
            if self._is_main:
                flush(*self._folder.logs)
                save_model(self.step)

    def _save(self) -> bool:
        if not self._is_main or self._saved_step == self.step:
            return False
        with defer_signals():
            flush(*self._folder.logs)
            self._checkpoints.save(self._state, prune=False)
            self._saved_step = self.step
        return True
