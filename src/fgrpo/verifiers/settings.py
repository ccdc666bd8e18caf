from pydantic import Field

from fgrpo.settings import Settings


class VerifierSettings(Settings):
    """Verifier"""

    verifier: str | None = None
    """math, maze or FILE.py:FUNCTION; unless set, the one that suits the data."""
    success_threshold: float | None = None
    """The reward from which a rollout is correct. Needed for rewards other than 0/1 and -1/+1."""
    tolerance: float = Field(0.0, ge=0, lt=1)
    """Relative error that the math verifier accepts in a number."""
    verifier_timeout: float = Field(5.0, gt=0)
    """Seconds that the verifier may spend on a completion."""
    verifier_workers: int | None = Field(None, ge=0)
    """Verifier processes; unless set, one a core up to 8. With 0 it runs in the trainer, with no deadline."""
