"""The blends that a search evaluates, as folders on disk."""

from dataclasses import dataclass
from pathlib import Path

from fgrpo.errors import InputError
from fgrpo.evaluation.evaluate import Evaluator
from fgrpo.evaluation.settings import EvalSettings
from fgrpo.recovery.adapter import write_scaled
from fgrpo.recovery.blend import Blender
from fgrpo.storage.files import discard
from fgrpo.storage.labels import number_name


def weight_name(weight: float) -> str:
    return f"weight-{number_name(weight)}"


@dataclass
class Blends:
    """With an `adapter`, each blend is a scaled copy of it. Otherwise only one is on disk at a time."""

    folder: Path
    settings: EvalSettings  # of the trained model
    blender: Blender
    adapter: Path | None
    evaluator: Evaluator

    def __post_init__(self) -> None:
        if self.settings.load_in_4bit and not self.adapter:
            raise InputError(
                "load_in_4bit would round the blends' differences away. It needs a LoRA run or adapter."
            )

    def model(self, weight: float) -> str:
        if weight == 1:
            return str(self.adapter or self.settings.model)
        if not (path := self.folder / f".{weight_name(weight)}").exists():
            if self.adapter:
                write_scaled(self.adapter, weight, path)
            else:
                self.remove()
                self._write_whole(weight, path)
        return str(path)

    def base(self, source: str) -> str:
        """A blend of weight 0 is the base with the trained model's chat template, and on the same server."""
        return source if self.blender.same_template and not self.adapter else self.model(0)

    def write_result(self, weight: float, temperature: float | None) -> str:
        """Write `model`, and any `adapter`, and return the one that is to be evaluated."""
        if not self.adapter:
            self.remove()
        self._write_whole(weight, self.folder / "model", temperature)
        if self.adapter:
            write_scaled(self.adapter, weight, self.folder / "adapter")
        return str(self.folder / ("adapter" if self.adapter else "model"))

    def remove(self) -> None:
        self.evaluator.unload()
        for path in self.folder.glob(".weight-*"):
            discard(path)

    def _write_whole(self, weight: float, path: Path, temperature: float | None = None) -> None:
        self.blender.write(
            weight, path, "float32" if self.settings.dtype == "float32" else "auto", temperature
        )
