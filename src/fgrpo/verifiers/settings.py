from typing import Any

from pydantic import Field, field_validator

from fgrpo.settings import Settings

IN_PYTHON = "Python function: "


class VerifierSettings(Settings):
    """Verifier"""

    verifier: str | None = None
    """A built-in verifier (math, choice, ifeval...) or FILE.py:FUNCTION; unless set, each problem's own."""
    success_threshold: float | None = None
    """The reward from which a rollout is correct. Needed for rewards other than 0/1 and -1/+1."""
    tolerance: float | None = Field(None, ge=0, lt=1)
    """Relative error that the math verifier accepts in a number; unless set, the benchmark's, or none."""
    synlogic_path: str | None = None
    """Your checkout of MiniMax-AI/SynLogic. Some of its verifiers run model text as Python."""
    verifier_timeout: float = Field(5.0, gt=0)
    """Seconds that the verifier may spend on a completion."""
    verifier_workers: int | None = Field(None, ge=0)
    """Verifier processes; unless set, one a core up to 8. With 0 it runs in this one, with no deadline."""

    @field_validator("verifier", mode="before")
    @classmethod
    def _name_a_function(cls, value: Any) -> Any:
        """Settings are stored, so they hold only the function's name."""
        return IN_PYTHON + getattr(value, "__name__", type(value).__name__) if callable(value) else value
