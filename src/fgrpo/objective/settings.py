"""Algorithms as data: presets of independent parts, any of which a setting replaces."""

import math
from dataclasses import dataclass, fields, replace
from typing import Any, Literal

from pydantic import Field, field_validator, model_validator

from fgrpo.errors import suggestion
from fgrpo.objective.schedule import Schedule
from fgrpo.settings import Settings
from fgrpo.usercode import IN_PYTHON, in_file, stored_name

Advantage = Literal["standardized", "centered"]
ADVANTAGES = ("standardized", "centered", "maxrl", "pass_at_k", "smoothed")
Surrogate = Literal["clip", "cispo"]
Aggregation = Literal["token_mean", "sequence_mean", "constant"]


@dataclass(frozen=True)
class Algorithm:
    advantage: str = "standardized"
    surrogate: Surrogate = "clip"
    ratio_min: float = 0.8
    ratio_max: float = 1.2
    aggregation: Aggregation = "token_mean"


PRESETS = {
    "grpo": Algorithm(),
    "dapo": Algorithm(ratio_max=1.28),
    "cispo": Algorithm(surrogate="cispo", ratio_min=0.0, ratio_max=6.0),
    # Other answers to the same problem.
    "dr_grpo": Algorithm(advantage="centered", aggregation="constant"),
    "maxrl": Algorithm(advantage="maxrl"),
    "pass_at_k": Algorithm(advantage="pass_at_k"),
    "differential_smoothing": Algorithm(advantage="smoothed"),
}
_FOCAL = ("grpo", "dapo", "cispo")


class ObjectiveSettings(Settings):
    """Objective"""

    algorithm: Literal["grpo", "dapo", "cispo", "dr_grpo", "maxrl", "pass_at_k", "differential_smoothing"] = (
        "grpo"
    )
    """The preset of advantage, surrogate, ratio bounds and aggregation. grpo is F-GRPO unless gamma is 0."""
    gamma: float | str = 0.5
    """Exponent of the focal weight, or STEP:VALUE,STEP:VALUE. 0 is none, and the default for a baseline."""
    advantage: str | None = None
    """Replaces the preset's rule: standardized, centered, maxrl, pass_at_k, smoothed or FILE.py:FUNCTION."""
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
    pass_k: int = Field(4, ge=1)
    """The k of the pass_at_k rule, below group_size."""
    smoothing_correct: float = Field(0.03, ge=0)
    """Differential Smoothing: a correct rollout's advantage gains this times its NLL."""
    smoothing_wrong: float = Field(0.01, ge=0)
    """Differential Smoothing: a wrong rollout's advantage loses this times its NLL."""
    smoothing_per_token: bool = False
    """Differential Smoothing: take the NLL a token, which suits long completions, and not the sum."""

    @model_validator(mode="before")
    @classmethod
    def _baselines_come_plain(cls, values: Any) -> Any:
        own_rule = values.get("advantage") not in (None, "standardized", "centered")
        try:
            control = float(values.get("lr_matching_gamma", 0)) != 0  # a recipe's numbers are still text
        except (TypeError, ValueError, OverflowError):
            control = False  # the field itself refuses it
        plain = own_rule or control or values.get("algorithm", "grpo") not in _FOCAL
        return {"gamma": 0, **values} if plain else values

    @field_validator("advantage", mode="before")
    @classmethod
    def _known_rule(cls, value: Any) -> Any:
        name = stored_name(value)
        if isinstance(name, str) and not (name in ADVANTAGES or in_file(name) or name.startswith(IN_PYTHON)):
            hint = suggestion(name, ADVANTAGES)
            raise ValueError(f"must be {', '.join(ADVANTAGES)} or FILE.py:FUNCTION{hint and '.'}{hint}")
        return name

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


def matched_rate(gamma: float) -> float:
    """The focal weight's mean effect on the size of advantages, were success rates uniform."""
    return 4 / math.sqrt(math.pi) * math.exp(math.lgamma(gamma + 1.5) - math.lgamma(gamma + 3))
