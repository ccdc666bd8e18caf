"""Where things are in a run's folder."""

from itertools import takewhile
from pathlib import Path

from fgrpo.disk import CONFIG, cut, scan_rows

KIND = "run"


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.config = self.path / CONFIG
        self.metrics = self.path / "metrics.jsonl"
        self.evals = self.path / "evals.jsonl"
        self.rollouts = self.path / "rollouts.jsonl"
        self.forgetting = self.path / "forgetting.jsonl"
        self.first_evaluation = self.path / "heldout" / "start"
        self.latest_evaluation = self.path / "heldout" / "latest"
        self.warmed = self.path / "warmup"
        self.model = self.path / "model"
        self.adapter = self.path / "adapter"
        self.checkpoints = self.path / "checkpoints"

    @property
    def begun(self) -> bool:
        """Whether it holds any work. Until then, a start may be made again with other settings."""
        return any(path.exists() for path in (self.metrics, self.warmed, self.model))

    def rewind(self, step: int) -> None:
        """Drop log rows that come after `step`, since a resumed run makes them again."""
        for log in filter(Path.exists, (self.metrics, self.evals, self.rollouts, self.forgetting)):
            kept = takewhile(lambda found: found[1]["step"] <= step, scan_rows(log))
            cut(log, max((span.stop for span, _ in kept), default=0))
