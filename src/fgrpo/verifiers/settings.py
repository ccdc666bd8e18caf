from typing import Any

from pydantic import Field, field_validator

from fgrpo.settings import Settings
from fgrpo.usercode import stored_name


class VerifierSettings(Settings):
    """Verifier"""

    verifier: str | None = None
    """A built-in verifier (math, choice, ifeval...) or FILE.py:FUNCTION; unless set, each problem's own."""
    success_threshold: float | None = None
    """The reward from which a rollout is correct. Needed for rewards other than 0/1 and -1/+1."""
    tolerance: float | None = Field(None, ge=0, lt=1)
    """Relative error that the math verifier accepts in a number; unless set, the benchmark's, or none."""
    synlogic_path: str | None = None
    """Your checkout of MiniMax-AI/SynLogic. Its verifiers `eval` model text, which we hold to arithmetic."""
    verifier_timeout: float = Field(5.0, gt=0)
    """Seconds that the verifier may spend on a completion."""
    verifier_memory: float = Field(2.0, ge=0)
    """Gigabytes by which a verifier's process may grow once it has started, on Linux; 0 for no limit."""
    verifier_workers: int | None = Field(None, ge=0)
    """Verifier processes; unless set, one a core up to 8. With 0 it runs in this one, with no deadline."""

    @field_validator("verifier", mode="before")
    @classmethod
    def _name_a_function(cls, value: Any) -> Any:
        return stored_name(value)
