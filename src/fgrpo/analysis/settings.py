from typing import Annotated, Self

from pydantic import Field, model_validator

from fgrpo.config import Settings

GroupSize = Annotated[int, Field(ge=2, le=2**24)]
Gamma = Annotated[float, Field(ge=0)]


class PlanSettings(Settings):
    """Plan"""

    success: float | None = Field(None, gt=0, lt=1)
    """The probability that a rollout is correct (mu), instead of an evaluation."""
    rare: float | None = Field(None, gt=0, lt=1)
    """The probability of the rare correct solutions (tau). The default is rare_share times success."""
    rare_share: float = Field(0.01, gt=0, lt=1)
    """The share of a problem's correct mass that counts as rare."""
    group_sizes: list[GroupSize] = Field(default_factory=lambda: [2**n for n in range(1, 11)], min_length=1)
    """The group sizes to compare. The default is 2, 4, 8 and so on up to 1,024."""
    gammas: list[Gamma] = Field(default_factory=lambda: [0.0, 0.5, 1.0, 2.0], min_length=1)
    """The gammas to compare. The default is 0, 0.5, 1 and 2."""
    group_size: int = Field(8, ge=2, le=1024)
    """The group size at which the gammas are compared."""
    benchmark: str | None = None
    """Use only this one of the evaluation's benchmarks."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.success and self.rare and self.rare > self.success:
            raise ValueError("rare cannot exceed success: it is a part of the correct mass.")
        if self.rare and "rare_share" in self.model_fields_set:
            raise ValueError("Set rare or rare_share, not both.")
        return self
