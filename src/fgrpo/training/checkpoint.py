"""Checkpoints: a folder that `from_pretrained` loads, with the optimizer and the run's place. No pickles."""

import json
import logging
import shutil
import zlib
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from fgrpo.disk import FORMAT_VERSION, check_format, discard, replacing
from fgrpo.errors import InputError, summarise
from fgrpo.policy.policy import Policy
from fgrpo.policy.storage import restore_weights, save_policy
from fgrpo.team import Team

log = logging.getLogger(__name__)

_STATE, _MOMENTS = "state.json", "optimizer.safetensors"


@dataclass(frozen=True)
class Position:
    """With the seed, this decides everything random that follows: there is no generator state to save."""

    step: int = 0
    problems_drawn: int = 0


@dataclass(frozen=True)
class Checkpoints:
    root: Path
    policy: Policy
    optimizer: torch.optim.Optimizer
    team: Team

    def save(self, position: Position, keep: int) -> None:
        moments = {
            f"{name}/{kind}": value
            for name, parameter in self.policy.trainable().items()
            for kind, value in self.optimizer.state.get(parameter, {}).items()
        }
        for remnant in self.root.glob(".step-*"):  # of a save that was killed
            shutil.rmtree(remnant, ignore_errors=True)
        with replacing(self.root / f"step-{position.step:06d}") as draft:
            save_policy(self.policy, draft)
            save_file(moments, draft / _MOMENTS)
            files = sorted(path for path in draft.iterdir() if path.is_file())
            state = {**asdict(position), "checksums": {path.name: _checksum(path) for path in files}}
            (draft / _STATE).write_text(json.dumps({"format_version": FORMAT_VERSION, **state}))
        for old in self._folders()[keep:]:
            discard(old)

    def restore(self, logged_steps: int | None = None) -> Position | None:
        """Load the newest sound checkpoint; if there is a choice, one that the log of steps reaches."""
        position = self._restore(logged_steps)
        if len(set(self.team.gather(position))) > 1:
            raise InputError(
                "The processes found different checkpoints. To resume, they need one run folder."
            )
        return position

    def _restore(self, logged_steps: int | None) -> Position | None:
        folders = self._folders()
        for folder in sorted(folders, key=lambda f: logged_steps is not None and _step(f) > logged_steps):
            try:
                position = _verified(folder)
            except _Damaged as damage:
                log.warning("The checkpoint %s is damaged (%s), so the one before is tried.", folder, damage)
                continue
            if logged_steps is not None and _step(folders[0]) > logged_steps:
                mended = "are made again" if position.step <= logged_steps else "stay missing"
                log.warning("metrics.jsonl ends at step %d. The rows after it %s.", logged_steps, mended)
            self._load(folder)
            return position
        if folders:
            raise InputError(f"No checkpoint in {self.root} is sound. Remove that folder to start again.")
        return None

    def set_aside_after(self, step: int) -> None:
        """Those that `restore` passed over would count among the newest, and push sound ones out."""
        for folder in self._folders():
            if _step(folder) > step:
                discard(aside := folder.with_name(f"unused-{folder.name}"))
                folder.rename(aside)

    def _folders(self) -> list[Path]:
        """The newest first."""
        numbered = [path for path in self.root.glob("step-*") if path.name.removeprefix("step-").isdecimal()]
        return sorted(numbered, key=_step, reverse=True)

    def _load(self, folder: Path) -> None:
        restore_weights(self.policy, folder)
        places = {name: index for index, name in enumerate(self.policy.trainable())}
        saved = self.optimizer.state_dict()
        for key, value in load_file(folder / _MOMENTS).items():
            name, _, kind = key.rpartition("/")
            saved["state"].setdefault(places[name], {})[kind] = value
        self.optimizer.load_state_dict(saved)


class _Damaged(Exception):
    pass


def _verified(folder: Path) -> Position:
    try:
        state = json.loads((folder / _STATE).read_bytes())
        check_format(state["format_version"], folder)
        position = Position(int(state["step"]), int(state["problems_drawn"]))
        if position.step != _step(folder):
            raise _Damaged(f"{_STATE} is that of step {position.step}")
        for name, checksum in state["checksums"].items():
            if _checksum(folder / Path(name).name) != checksum:
                raise _Damaged(f"{name} has changed since it was written")
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise _Damaged(summarise(error)) from None
    return position


def _step(folder: Path) -> int:
    return int(folder.name.removeprefix("step-"))


def _checksum(path: Path) -> int:
    value = 0
    with path.open("rb") as file:
        while piece := file.read(2**22):
            value = zlib.crc32(piece, value)
    return value
