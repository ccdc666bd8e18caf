"""TensorBoard, W&B and Trackio, through accelerate's trackers."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from fgrpo.errors import InputError, summarise
from fgrpo.training.settings import TrainSettings

Track = Callable[[Mapping[str, Any], int], None]


def check_installed(names: Sequence[str]) -> None:
    for name in names:
        if find_spec(name) is None:
            raise InputError(f"log_to names {name}, which is not installed: pip install {name}")


@contextmanager
def tracking(settings: TrainSettings, folder: Path, first_step: int) -> Iterator[Track]:
    """Yields a function that logs one step's values to every tracker."""
    trackers: list[Any] = []

    def track(values: Mapping[str, Any], step: int) -> None:
        for tracker in trackers:
            tracker.log(dict(values), step=step)

    def finish(tracker: Any) -> None:
        with redirect_stdout(sys.stderr):  # stdout is for results
            tracker.finish()

    with ExitStack() as stack:
        for name in dict.fromkeys(settings.log_to):
            try:
                with redirect_stdout(sys.stderr):
                    trackers.append(_start(name, settings, folder.resolve(), first_step))
            except Exception as error:  # each service has errors of its own
                raise InputError(f"Cannot log to {name}. {summarise(error)}") from None
            stack.callback(finish, trackers[-1])
        yield track


def _start(name: str, settings: TrainSettings, folder: Path, first_step: int) -> Any:
    from accelerate import PartialState, tracking

    PartialState()  # accelerate's trackers refuse to log before it exists
    run = {"name": folder.name, "config": settings.model_dump(), "resume": "allow" if first_step else "never"}
    if name == "tensorboard":
        tracker = tracking.TensorBoardTracker("tensorboard", folder, purge_step=first_step or None)
    elif name == "trackio":
        tracker = tracking.TrackioTracker(os.environ.get("TRACKIO_PROJECT", "fgrpo"), **run)
    else:
        # Kept, so that a resumed run continues its curves.
        made = folder / "wandb" / "run-id"
        if not (first_step and made.exists()):
            made.parent.mkdir(exist_ok=True)
            made.write_text(os.urandom(6).hex())
        tracker = tracking.WandBTracker(
            os.environ.get("WANDB_PROJECT", "fgrpo"), **run, id=made.read_text(), dir=folder
        )
    tracker.start()
    return tracker
