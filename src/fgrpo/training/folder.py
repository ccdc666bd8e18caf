"""Where things are in a run's folder."""

import math
from pathlib import Path

from fgrpo.disk import CONFIG, cut, read_config, scan_rows
from fgrpo.tasks.manifest import MANIFEST

KIND = "run"
STEP_MARK = ".step"  # in `model`, since a run that is being extended still holds its earlier model


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.config = self.path / CONFIG
        self.manifest = self.path / MANIFEST
        self.metrics = self.path / "metrics.jsonl"
        self.evals = self.path / "evals.jsonl"
        self.rollouts = self.path / "rollouts.jsonl"
        self.forgetting = self.path / "forgetting.jsonl"
        self.logs = (self.metrics, self.evals, self.rollouts, self.forgetting)
        self.first_evaluation = self.path / "heldout" / "start"
        self.latest_evaluation = self.path / "heldout" / "latest"
        self.warmed = self.path / "warmup"
        self.warming = self.path / "warmup-checkpoints"
        self.model = self.path / "model"
        self.adapter = self.path / "adapter"
        self.checkpoints = self.path / "checkpoints"

    @property
    def begun(self) -> bool:
        """Whether it holds any work. Until then, a start may be made again with other settings."""
        return any(
            p.exists() for p in (self.metrics, self.checkpoints, self.warming, self.warmed, self.model)
        )

    @property
    def last_evaluation(self) -> Path:
        return self.latest_evaluation if self.latest_evaluation.exists() else self.first_evaluation

    def evaluated_step(self) -> int | None:
        return read_config(self.last_evaluation)["step"] if self.last_evaluation.exists() else None

    def finished(self, steps: int) -> bool:
        """Whether `model` is the one after this many steps, and the log has no end to drop or to mend."""
        mark, logged = self.model / STEP_MARK, max(0, last_step(self.metrics))
        settled = logged == steps or (logged < steps and not self.checkpoints.exists())
        return settled and mark.exists() and mark.read_text() == str(steps)


def last_step(log: Path, up_to: float = math.inf) -> int:
    """-1 if the log has no whole row."""
    return max((row["step"] for _, row in scan_rows(log) if row["step"] <= up_to), default=-1)


def rewind(log: Path, step: int) -> None:
    """Drop the rows that come after `step`, since a resumed run makes them again."""
    if log.exists():
        cut(log, max((span.stop for span, row in scan_rows(log) if row["step"] <= step), default=0))
