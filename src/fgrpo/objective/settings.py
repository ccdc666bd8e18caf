"""The objective's settings. An algorithm is a preset of parts, each of which can be overridden."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from itertools import pairwise
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from fgrpo.config import Affects, Holds, Settings
from fgrpo.errors import suggestion
from fgrpo.runtime.user_code import is_user_function, stored_name

STD_EPS = 1e-6  # verl's value, with which the paper's experiments ran
Advantage = Literal["standardized", "centered"]
ADVANTAGES = ("standardized", "centered", "maxrl", "pass_at_k", "smoothed", "w_reinforce")
CORRECTNESS_ONLY = ("maxrl", "pass_at_k", "w_reinforce")  # `compute_advantages` adds any shaping to these
Surrogate = Literal["clip", "cispo"]
Aggregation = Literal["token_mean", "sequence_mean", "constant"]
ImportanceSamplingLevel = Literal["token", "sequence"]
FOCAL = {"fgrpo": "grpo", "fdapo": "dapo", "fcispo": "cispo", "fgspo": "gspo"}  # and the plain preset of each
FOCAL_GAMMA = 0.5
_METHOD_NAMES = {
    "dr_grpo": "Dr. GRPO",
    "maxrl": "MaxRL",
    "pass_at_k": "Pass@k Training",
    "differential_smoothing": "Differential Smoothing",
    "w_reinforce": "W-REINFORCE",
    "simko": "SimKO",
    "recommended": "recommended",
}
AlgorithmName = Literal[
    "fgrpo", "fdapo", "fcispo", "fgspo", "grpo", "dapo", "cispo", "gspo", "dr_grpo", "maxrl", "pass_at_k",
    "differential_smoothing", "w_reinforce", "simko", "recommended",
]  # fmt: skip


@dataclass(frozen=True)
class Schedule:
    """Linear between its (step, value) points and constant outside them."""

    points: tuple[tuple[int, float], ...]

    @classmethod
    def parse(cls, spec: Any) -> Self:
        """Read a number, a mapping from step to value, or the text `STEP:VALUE,STEP:VALUE`."""
        pairs: list[Any]
        if isinstance(spec, Mapping):
            pairs = list(spec.items())
        elif isinstance(spec, str) and ":" in spec:
            pairs = [point.split(":") for point in spec.split(",")]
        else:
            pairs = [(0, spec)]
        try:
            points = sorted((int(step), float(value)) for step, value in pairs)
        except (TypeError, ValueError):
            points = []
        if not points:
            raise ValueError("must be a number, or a schedule such as 0:1,200:0.5")
        if not all(step >= 0 and 0 <= value < math.inf for step, value in points):
            raise ValueError("must be finite and not negative")
        if len(dict(points)) < len(points):
            raise ValueError("the schedule names a step twice")
        return cls(tuple(points))

    def canonical(self) -> float | str:
        if len(self.points) == 1:
            return self.points[0][1]
        return ",".join(f"{step}:{value}" for step, value in self.points)

    def at(self, step: int) -> float:
        for (start, first), (end, last) in pairwise(self.points):
            if step < end:
                return first + (last - first) * max(0, step - start) / (end - start)
        return self.points[-1][1]


@dataclass(frozen=True)
class Algorithm:
    advantage: str = "standardized"
    surrogate: Surrogate = "clip"
    ratio_min: float = 0.8
    ratio_max: float = 1.2
    aggregation: Aggregation = "token_mean"
    importance_sampling_level: ImportanceSamplingLevel = "token"
    simko: bool = False


PRESETS = {
    "grpo": Algorithm(),
    "dapo": Algorithm(ratio_max=1.28),
    "cispo": Algorithm(surrogate="cispo", ratio_min=0.0, ratio_max=6.0),
    "gspo": Algorithm("standardized", "clip", 0.9997, 1.0004, "sequence_mean", "sequence"),
    # Baselines, which address the same problem in other ways.
    "dr_grpo": Algorithm(advantage="centered", aggregation="constant"),
    "maxrl": Algorithm(advantage="maxrl"),
    "pass_at_k": Algorithm(advantage="pass_at_k"),
    "differential_smoothing": Algorithm(advantage="smoothed"),
    "w_reinforce": Algorithm(advantage="w_reinforce"),
    "simko": Algorithm(simko=True),
    "recommended": Algorithm(advantage="maxrl"),
}
PRESETS |= {focal: PRESETS[plain] for focal, plain in FOCAL.items()}
# A run stores all these values, so it keeps its meaning if a later release recommends others.
RECOMMENDED: dict[str, Any] = {**asdict(PRESETS["recommended"]), "gamma": 4.0}


class ObjectiveSettings(Settings):
    """Objective"""

    algorithm: Annotated[AlgorithmName, Affects.LEARNING] = "fgrpo"
    """The method. fgrpo, fdapo, fcispo and fgspo have the focal weight; the same names without f do not."""
    gamma: Annotated[float | str, Affects.LEARNING] = FOCAL_GAMMA
    """The focal weight's exponent, or a schedule STEP:VALUE,STEP:VALUE. It is 0 for a plain algorithm."""
    min_focal_weight: Annotated[float, Affects.LEARNING] = Field(0.0, ge=0, le=1)
    """A floor for the focal weight, which keeps shaping rewards alive in groups that are all correct."""
    advantage: Annotated[str | None, Affects.LEARNING, Holds.FUNCTION] = None
    """Another rule: standardized, centered, maxrl, pass_at_k, smoothed, w_reinforce or FILE.py:FUNCTION."""
    surrogate: Annotated[Surrogate | None, Affects.LEARNING] = None
    """Replaces the preset's token loss."""
    ratio_min: Annotated[float | None, Affects.LEARNING] = Field(None, ge=0, le=1)
    """Replaces the preset's lower bound on the importance ratio (a ratio such as 0.8, not an epsilon)."""
    ratio_max: Annotated[float | None, Affects.LEARNING] = Field(None, ge=1)
    """Replaces the preset's upper bound on the importance ratio (a ratio such as 1.28)."""
    aggregation: Annotated[Aggregation | None, Affects.LEARNING] = None
    """Replaces the preset's way of averaging token losses."""
    importance_sampling_level: Annotated[ImportanceSamplingLevel | None, Affects.LEARNING] = None
    """Replaces the preset's ratio: one for each token, or GSPO's geometric mean over the completion."""
    kl_coef: Annotated[float, Affects.LEARNING] = Field(0.0, ge=0)
    """Weight of the KL penalty towards the starting model."""
    entropy_coef: Annotated[float, Affects.LEARNING] = Field(0.0, ge=0)
    """Weight of the entropy bonus."""
    overlong_buffer: Annotated[int, Affects.LEARNING] = Field(0, ge=0)
    """Penalise completions that end within this many tokens of the limit. DAPO and CISPO take a fifth."""
    overlong_penalty: Annotated[float, Affects.LEARNING] = Field(1.0, ge=0)
    """The reward lost at the very end of the overlong buffer."""
    mask_truncated: Annotated[bool, Affects.LEARNING] = False
    """Leave completions that hit the token limit out of the loss."""
    pass_k: Annotated[int, Affects.LEARNING] = Field(4, ge=1)
    """The k of the pass_at_k rule. It must be below group_size."""
    smoothing_correct: Annotated[float, Affects.LEARNING] = Field(0.03, ge=0)
    """Differential Smoothing: a correct rollout's advantage gains this times its NLL."""
    smoothing_wrong: Annotated[float, Affects.LEARNING] = Field(0.01, ge=0)
    """Differential Smoothing: a wrong rollout's advantage loses this times its NLL."""
    smoothing_per_token: Annotated[bool, Affects.LEARNING] = False
    """Differential Smoothing: use the NLL per token, which suits long completions, instead of the sum."""
    positive_advantage_weight: Annotated[float, Affects.LEARNING] = Field(0.1, ge=0)
    """W-REINFORCE: the advantage of a correct rollout. A wrong one gets -1."""
    simko: Annotated[bool | None, Affects.LEARNING] = None
    """Adds SimKO's changes to the token loss of any preset."""
    simko_alpha: Annotated[float, Affects.LEARNING] = Field(0.01, ge=0, le=1)
    """SimKO: the share of a rewarded token's gradient that is spread over the likeliest tokens."""
    simko_top_k: Annotated[int, Affects.LEARNING] = Field(3, ge=1)
    """SimKO: how many of the likeliest tokens receive that share."""
    simko_lambda: Annotated[float, Affects.LEARNING] = Field(1.1, ge=1)
    """SimKO: the factor on a penalised token's advantage, where that token was the likeliest."""
    simko_entropy_quantile: Annotated[float, Affects.LEARNING] = Field(0.8, ge=0, le=1)
    """SimKO: only tokens whose entropy is above this quantile of their rollout's are changed."""
    dph_coef: Annotated[float, Affects.LEARNING] = Field(0.0, ge=0)
    """DPH-RL: weight of the forward KL on the starting model's correct samples. 0 turns it off."""
    dph_problems: Annotated[int, Affects.LEARNING] = Field(512, ge=1)
    """DPH-RL: how many problems the starting model is sampled on before the first step."""
    dph_success_rate: Annotated[float, Affects.LEARNING] = Field(0.75, gt=0, le=1)
    """DPH-RL: a problem with at least this success rate is kept by the forward KL, and left out of RL."""
    replay_coef: Annotated[float, Affects.LEARNING] = Field(0.0, ge=0)
    """Weight of the NLL of earlier correct rollouts, in which a problem's distinct ones count alike."""

    @model_validator(mode="after")
    def _defaults_of_the_algorithm(self) -> Self:
        own_rule = self.advantage not in (None, "standardized", "centered")
        if self.algorithm == "recommended":
            vars(self).update({key: own for key, own in RECOMMENDED.items() if getattr(self, key) is None})
            self._default(gamma=RECOMMENDED["gamma"])
        elif self.algorithm not in FOCAL or (own_rule and "algorithm" not in self.model_fields_set):
            self._default(gamma=0.0)
        return self

    @field_validator("advantage", mode="before")
    @classmethod
    def _known_rule(cls, value: Any) -> Any:
        name = stored_name(value)
        if isinstance(name, str) and not (name in ADVANTAGES or is_user_function(name)):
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
        """The preset, with the user's overrides applied."""
        given = {part.name: getattr(self, part.name) for part in fields(Algorithm)}
        return replace(PRESETS[self.algorithm], **{k: v for k, v in given.items() if v is not None})

    @property
    def plain_algorithm(self) -> str:
        return FOCAL.get(self.algorithm, self.algorithm)

    @property
    def method(self) -> str:
        """The name in the papers, which follows gamma and not the preset's spelling."""
        name = _METHOD_NAMES.get(self.algorithm, self.plain_algorithm.upper())
        return f"F-{name}" if self.gamma != 0 and self.plain_algorithm in FOCAL.values() else name

    def describe(self) -> str:
        """Name the method, its gamma, and how it departs from its preset."""
        gamma = self.gamma if isinstance(self.gamma, str) else f"{self.gamma:g}"
        details = "".join(f" {sentence}" for sentence in self._departures())
        if self.algorithm == "recommended":
            changed = any(getattr(self, key) != value for key, value in RECOMMENDED.items())
            return f"{'a variant of ' * changed}the recommended setting, with gamma {gamma}.{details}"
        if self.gamma == 0:
            return f"{'' if details else 'plain '}{self.method}, without the focal weight (gamma 0).{details}"
        name = self.method.removeprefix("F-")
        focal = f"{self.method}, which is " if name != self.method else ""
        return f"{focal}{name} with the focal weight at gamma {gamma}.{details}"

    def _departures(self) -> list[str]:
        own_rule = self.advantage not in (None, PRESETS[self.algorithm].advantage)
        sentences = {
            f"The advantage rule is {self.advantage}.": own_rule,
            "The loss has SimKO's changes.": self.simko,
            "The loss has DPH-RL's forward KL.": self.dph_coef,
            "Correct rollouts are replayed.": self.replay_coef,
        }
        return [sentence for sentence, holds in sentences.items() if holds]


def overridden(inherited: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Merge two layers of settings. Naming another algorithm drops what would contradict its name."""
    name, before = str(changes.get("algorithm")), str(inherited.get("algorithm"))
    dropped: list[str] = []
    if name == "recommended" != before:
        dropped = list(RECOMMENDED)
    elif name in FOCAL:
        dropped = ["gamma"] * (name != before and str(inherited.get("gamma")) in ("0", "0.0"))
    elif name in PRESETS and name != before:
        dropped = ["gamma"] * (before in (*FOCAL, "recommended"))
    if "steps" in changes:  # `epochs` would set it again
        dropped.append("epochs")
    return {**{key: value for key, value in inherited.items() if key not in dropped}, **changes}


def matched_rate(gamma: float) -> float:
    """Return the factor by which the focal weight shrinks advantages, assuming uniform success rates."""
    return 4 / math.sqrt(math.pi) * math.exp(math.lgamma(gamma + 1.5) - math.lgamma(gamma + 3))
