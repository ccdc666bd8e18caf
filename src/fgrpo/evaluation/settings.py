import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from fgrpo.config import Affects, Holds, Settings
from fgrpo.data.settings import ColumnSettings
from fgrpo.evaluation.sources import SourceSettings
from fgrpo.model.settings import PromptSettings, RuntimeSettings
from fgrpo.rollout.settings import (
    DecodingSettings,
    EndpointSettings,
    EngineSettings,
    SamplingSettings,
    ToolSettings,
)
from fgrpo.verifiers.settings import VerifierSettings


class EvalJob(Settings):
    """Evaluation"""

    model: Annotated[str, Affects.START, Holds.MODEL] = Field(min_length=1)
    """A hub name, or the folder of a model, adapter or run; with --endpoint alone, its name there."""
    data: Annotated[list[str], Affects.PROBLEMS, Holds.SOURCE] = Field(min_length=1)
    """Files, benchmarks, the suites math and ood, or any other source. NAME=SOURCE renames a source."""
    out: Annotated[str, Affects.OUTPUT] = Field(min_length=1)
    """The evaluation's folder. If it holds this evaluation already, that is continued."""
    samples: Annotated[int, Affects.OUTPUT] = Field(16, ge=1)
    """Samples per problem, which is also the largest k."""
    max_successes: Annotated[int | None, Affects.OUTPUT] = Field(None, ge=2)
    """Stop sampling a problem at this many correct samples, such as 8. pass@k stays unbiased."""
    limit: Annotated[int | None, Affects.PROBLEMS] = Field(None, ge=1)
    """Evaluate only the first N problems of each benchmark."""
    seed: Annotated[int, Affects.START] = Field(0, ge=0, lt=2**32)
    """The random seed for sampling."""
    inherit: Annotated[bool, Affects.OUTPUT] = True
    """If the model is a run, use its verifier, prompts, tools and token limit wherever you set none."""
    exact: Annotated[bool, Affects.SAMPLING] = False
    """Compute pass@k from the solutions' probabilities, with no sampling. They must all be listed."""


class EvalFlags(EvalJob):
    """Evaluation"""

    model: list[str]  # type: ignore[assignment]
    """Hub names, or folders of models, adapters or runs; with --endpoint alone, their names there."""


class GridSettings(Settings):
    """Temperatures and checkpoints"""

    temperatures: list[Annotated[float, Field(ge=0)]] = Field(default_factory=list)
    """Evaluate at these temperatures too, and report each model at its best one for each k."""
    checkpoints: bool = False
    """Evaluate every checkpoint of each run or TRL output_dir, and report the best one for each k."""
    temporal_sampling: bool = False
    """Evaluate the checkpoints, and also report pass@k with the k samples shared among them."""
    validation: int | None = Field(None, ge=1)
    """How many problems of each benchmark make those choices, unreported. The default is a quarter."""
    exhaustive: bool | None = None
    """Give every temperature and checkpoint all samples, and not only those that can still be the best."""


class GateSettings(Settings):
    """Gate"""

    max_drop: list[str] = Field(default_factory=list)
    """Exit with status 3 if a model is shown to be more than POINTS below the first, as in pass@256=2."""

    @field_validator("max_drop")
    @classmethod
    def _well_formed(cls, limits: list[str]) -> list[str]:
        if not all(re.fullmatch(r"pass@[1-9]\d*=\d?\d(\.\d+)?", limit) for limit in limits):
            raise ValueError("must be pass@K=POINTS, with POINTS from 0 to below 100, as in pass@256=2")
        return limits

    @property
    def limits(self) -> list[tuple[int, float]]:
        """Each k, with the points that pass@k may drop."""
        parts = (limit.removeprefix("pass@").split("=") for limit in self.max_drop)
        return [(int(k), float(points)) for k, points in parts]


EVAL_SECTIONS = (
    *(
        EvalFlags,
        GridSettings,
        GateSettings,
        SamplingSettings,
        DecodingSettings,
        PromptSettings,
        ToolSettings,
    ),
    *(EngineSettings, EndpointSettings, RuntimeSettings, ColumnSettings, VerifierSettings, SourceSettings),
)


class EvalSettings(
    SourceSettings,
    VerifierSettings,
    ColumnSettings,
    RuntimeSettings,
    EndpointSettings,
    EngineSettings,
    ToolSettings,
    PromptSettings,
    DecodingSettings,
    SamplingSettings,
    EvalJob,
):
    @property
    def text_only(self) -> bool:
        """Whether a server applies its own chat template to a model that we know only by name."""
        return is_text_only(vars(self))


def is_text_only(config: Mapping[str, Any]) -> bool:
    return bool(config.get("endpoint")) and config.get("engine") != "vllm"


class ScoreJob(Settings):
    """Scoring"""

    out: Annotated[str, Affects.OUTPUT] = Field(min_length=1)
    """The folder for the graded samples. If it holds these already, the command continues there."""
    data: Annotated[str | None, Affects.PROBLEMS, Holds.SOURCE] = None
    """The problems, if the generations do not include their gold answers."""
    completion_column: Annotated[list[str], Affects.PROBLEMS] = Field(default_factory=list)
    """The column or columns with the completions."""
    match_by_position: Annotated[bool, Affects.PROBLEMS] = False
    """Rows that have neither a prompt nor an id answer the problems of --data in their order."""


SCORE_SECTIONS = (ScoreJob, ColumnSettings, VerifierSettings)


class ScoreSettings(VerifierSettings, ColumnSettings, ScoreJob):
    pass


class ForgettingJob(Settings):
    """Forgetting"""

    out: Annotated[str, Affects.OUTPUT] = Field(min_length=1)
    """The folder for the chosen trajectories and the results. Later calls may add models to it."""
    model: Annotated[list[str], Affects.OUTPUT, Holds.MODEL] = Field(default_factory=list)
    """The trained models. With none, the trajectories are only chosen and stored."""
    base_model: Annotated[str | None, Affects.START, Holds.MODEL] = None
    """The model that was evaluated, if the evaluation's name for it does not load here."""
    rare_share: Annotated[float, Affects.PROBLEMS] = Field(0.01, gt=0, le=1)
    """The share of correct trajectories, by highest NLL per token, that counts as rare."""
    per_quantile: Annotated[int, Affects.PROBLEMS] = Field(256, ge=1)
    """The maximum number of trajectories kept from each of the more common quantiles."""


FORGETTING_SECTIONS = (ForgettingJob, RuntimeSettings)


class ForgettingSettings(RuntimeSettings, ForgettingJob):
    pass


class BlendSettings(Settings):
    """Blend"""

    weight: float = Field(ge=0, le=1)
    """The trained model's share: 0 gives the base, and 1 the trained model."""
    out: str = Field(min_length=1)
    """A new folder for the model."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """The stored type. auto is the two models' own, or float32 if they differ or one is an adapter."""
    trust_remote_code: bool = False
    """Run the model repository's own Python code."""
