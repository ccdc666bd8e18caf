"""Algorithms as data: presets of independent parts, any of which a setting replaces."""

from dataclasses import dataclass, fields, replace
from typing import Any, Literal

from pydantic import Field, field_validator

from fgrpo.objective.schedule import Schedule
from fgrpo.settings import Settings

Advantage = Literal["standardized", "centered"]
Surrogate = Literal["clip", "cispo"]
Aggregation = Literal["token_mean", "sequence_mean", "constant"]


@dataclass(frozen=True)
class Algorithm:
    advantage: Advantage = "standardized"
    surrogate: Surrogate = "clip"
    ratio_min: float = 0.8
    ratio_max: float = 1.2
    aggregation: Aggregation = "token_mean"


PRESETS = {
    "grpo": Algorithm(),
    "dapo": Algorithm(ratio_max=1.28),
    "cispo": Algorithm(surrogate="cispo", ratio_min=0.0, ratio_max=6.0),
}


class ObjectiveSettings(Settings):
    """Objective"""

    algorithm: Literal["grpo", "dapo", "cispo"] = "grpo"
    """The preset of advantage, surrogate, ratio bounds and aggregation."""
    gamma: float | str = 0.5
    """Exponent of the focal weight; 0 is the plain algorithm. A schedule is STEP:VALUE,STEP:VALUE."""
    advantage: Advantage | None = None
    """Replaces the preset's advantage: divided by the group's standard deviation, or only centered."""
    surrogate: Surrogate | None = None
    """Replaces the preset's token loss."""
    ratio_min: float | None = Field(None, ge=0, le=1)
    """Replaces the preset's lower bound on the importance ratio (a ratio such as 0.8, not an epsilon)."""
    ratio_max: float | None = Field(None, ge=1)
    """Replaces the preset's upper bound on the importance ratio (a ratio such as 1.28)."""
    aggregation: Aggregation | None = None
    """Replaces the preset's way of averaging token losses."""
    kl_coef: float = Field(0.0, ge=0)
    """Weight of the KL penalty towards the starting model."""
    entropy_coef: float = Field(0.0, ge=0)
    """Weight of the entropy bonus."""
    overlong_buffer: int = Field(0, ge=0)
    """DAPO's overlong shaping: penalise completions that reach into this many last tokens of the limit."""
    overlong_penalty: float = Field(1.0, ge=0)
    """The reward lost at the very end of the overlong buffer."""
    mask_truncated: bool = False
    """Leave completions that hit the token limit out of the loss."""

    @field_validator("gamma", mode="before")
    @classmethod
    def _canonical_gamma(cls, value: Any) -> float | str:
        return Schedule.parse(value).canonical()

    def gamma_at(self, step: int) -> float:
        return Schedule.parse(self.gamma).at(step)

    @property
    def parts(self) -> Algorithm:
        """The preset with the user's replacements."""
        given = {part.name: getattr(self, part.name) for part in fields(Algorithm)}
        return replace(PRESETS[self.algorithm], **{k: v for k, v in given.items() if v is not None})
