"""GRPO, DAPO, CISPO and GSPO with the F-GRPO weight. Only the names in `__all__` are public."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fgrpo.analysis.drift import one_step_drift
    from fgrpo.analysis.passk import pass_at_k
    from fgrpo.analysis.tail_miss import tail_miss
    from fgrpo.errors import FgrpoError, InputError
    from fgrpo.evaluation.api import evaluate
    from fgrpo.evaluation.blend import blend
    from fgrpo.evaluation.score import score
    from fgrpo.objective.advantage import advantages, focal_weight
    from fgrpo.reporting.publish import report
    from fgrpo.reporting.results import load
    from fgrpo.study.recover import recover
    from fgrpo.study.sweep import sweep
    from fgrpo.training.run import train

__all__ = [
    "FgrpoError",
    "InputError",
    "advantages",
    "blend",
    "evaluate",
    "focal_weight",
    "load",
    "one_step_drift",
    "pass_at_k",
    "recover",
    "report",
    "score",
    "sweep",
    "tail_miss",
    "train",
]

# Imported on first use, so that `--help` and verifier workers never load torch.
_MODULES = {
    "FgrpoError": "errors",
    "InputError": "errors",
    "advantages": "objective.advantage",
    "blend": "evaluation.blend",
    "evaluate": "evaluation.api",
    "focal_weight": "objective.advantage",
    "load": "reporting.results",
    "one_step_drift": "analysis.drift",
    "pass_at_k": "analysis.passk",
    "recover": "study.recover",
    "report": "reporting.publish",
    "score": "evaluation.score",
    "sweep": "study.sweep",
    "tail_miss": "analysis.tail_miss",
    "train": "training.run",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'fgrpo' has no attribute {name!r}")
    if name in ("blend", "evaluate", "recover", "sweep", "train"):
        import_module("fgrpo.runtime.torch_environment").set_torch_defaults()
    return getattr(import_module(f"fgrpo.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
