"""Where things are in a run's folder."""

import json
import math
from pathlib import Path
from typing import Any

from fgrpo.data.manifest import MANIFEST, digest
from fgrpo.model.source import STEP_MARK
from fgrpo.storage.files import scan_rows, truncate
from fgrpo.storage.folders import CONFIG, read_config
from fgrpo.storage.labels import number_name

KIND = "run"
BEST_RECORD = "best.json"


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.config = self.path / CONFIG
        self.manifest = self.path / MANIFEST
        self.metrics = self.path / "metrics.jsonl"
        self.evals = self.path / "evals.jsonl"
        self.superseded_evals = self.path / "evals-superseded.jsonl"  # scores under an earlier verifier
        self.rollouts = self.path / "rollouts.jsonl"
        self.forgetting = self.path / "forgetting.jsonl"
        self.replay = self.path / "replay.jsonl"
        self.logs = (self.metrics, self.evals, self.rollouts, self.forgetting, self.replay)
        self.successes = self.path / "successes.jsonl"
        self.anchors = self.path / "anchors.jsonl"
        self.first_evaluation = self.path / "heldout" / "start"
        self.latest_evaluation = self.path / "heldout" / "latest"
        self.sft_model = self.path / "warmup"
        self.sft_checkpoints = self.path / "warmup-checkpoints"
        self.model = self.path / "model"
        self.best = self.path / "best"
        self.adapter = self.path / "adapter"
        self.checkpoints = self.path / "checkpoints"

    @property
    def begun(self) -> bool:
        """Whether the folder holds any work. Until it does, the run may start again with other settings."""
        return any(
            p.exists()
            for p in (self.metrics, self.checkpoints, self.sft_checkpoints, self.sft_model, self.model)
        )

    @property
    def last_evaluation(self) -> Path:
        return self.latest_evaluation if self.latest_evaluation.exists() else self.first_evaluation

    def evaluation_at(self, temperature: float) -> Path:
        """It lies inside the last evaluation, so that it goes when that is replaced."""
        return self.last_evaluation / f"temperature-{number_name(temperature)}"

    def evaluation_of(self, source: str) -> Path:
        """The final model's evaluation on other problems than the held-out ones."""
        return self.last_evaluation / f"extra-{digest(source)[:8]}"

    def best_record(self) -> dict[str, Any] | None:
        """Return the `step`, `k` and `score` of the checkpoint that `keep_best` has kept."""
        return json.loads(path.read_bytes()) if (path := self.best / BEST_RECORD).exists() else None

    def evaluated_step(self) -> int | None:
        return read_config(self.last_evaluation)["step"] if self.last_evaluation.exists() else None

    def finished(self, steps: int) -> bool:
        """Return whether `model` is that of this step, and the metrics log needs no repair."""
        mark, logged = self.model / STEP_MARK, max(0, last_step(self.metrics))
        settled = logged == steps or (logged < steps and not self.checkpoints.exists())
        return settled and mark.exists() and mark.read_text() == str(steps)


def last_step(log: Path, up_to: float = math.inf) -> int:
    """Return the last logged step, or -1 if the log has no complete row."""
    return max((row["step"] for _, row in scan_rows(log) if row["step"] <= up_to), default=-1)


def rewind(log: Path, step: int) -> None:
    """Drop the rows that come after `step`, since a resumed run computes them again."""
    if log.exists():
        truncate(log, max((span.stop for span, row in scan_rows(log) if row["step"] <= step), default=0))
