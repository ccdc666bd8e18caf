"""Checkpoints: a folder that `from_pretrained` loads, with the optimizer and the run's place. No pickles."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from fgrpo.disk import FORMAT_VERSION, check_format, discard, replacing
from fgrpo.errors import InputError, summarise
from fgrpo.policy.policy import Policy
from fgrpo.policy.storage import restore_weights, save_policy


@dataclass
class Position:
    """With the seed, this decides everything random that follows: there is no generator state to save."""

    data_fingerprint: str
    step: int = 0
    problems_drawn: int = 0


def save_checkpoint(
    root: Path, position: Position, policy: Policy, optimizer: torch.optim.Optimizer, keep: int
) -> None:
    moments = {
        f"{name}/{kind}": value
        for name, parameter in policy.trainable().items()
        for kind, value in optimizer.state.get(parameter, {}).items()
    }
    with replacing(root / f"step-{position.step:06d}") as draft:
        save_policy(policy, draft)
        save_file(moments, draft / "optimizer.safetensors")
        (draft / "state.json").write_text(json.dumps({"format_version": FORMAT_VERSION, **asdict(position)}))
    for old in _checkpoints(root)[:-keep]:
        discard(old)


def restore_checkpoint(root: Path, policy: Policy, optimizer: torch.optim.Optimizer) -> Position | None:
    """Load the newest checkpoint, if there is one."""
    if not (found := _checkpoints(root)):
        return None
    folder = found[-1]
    try:
        state = json.loads((folder / "state.json").read_text())
        check_format(state.pop("format_version"), folder)
        moments = load_file(folder / "optimizer.safetensors")
        restore_weights(policy, folder)
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        raise InputError(
            f"Cannot load the checkpoint {folder}. Move it away to resume from the one before. "
            f"{summarise(error)}"
        ) from None
    places = {name: index for index, name in enumerate(policy.trainable())}
    saved = optimizer.state_dict()
    for key, value in moments.items():
        name, _, kind = key.rpartition("/")
        saved["state"].setdefault(places[name], {})[kind] = value
    optimizer.load_state_dict(saved)
    return Position(**state)


def _checkpoints(root: Path) -> list[Path]:
    numbered = [path for path in root.glob("step-*") if path.name.removeprefix("step-").isdecimal()]
    return sorted(numbered, key=lambda path: int(path.name.removeprefix("step-")))
