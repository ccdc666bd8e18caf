"""The settings of `fgrpo recover`."""

from typing import Annotated

from pydantic import Field

from fgrpo.config import Affects, Holds, Settings
from fgrpo.data.settings import ColumnSettings
from fgrpo.evaluation.sources import SourceSettings
from fgrpo.model.settings import PromptSettings, RuntimeSettings
from fgrpo.rollout.settings import EngineSettings, SamplingSettings, ServerSettings, ToolSettings
from fgrpo.verifiers.settings import VerifierSettings

KIND = "recovery"


class RecoverySettings(Settings):
    """Search"""

    out: str = Field(min_length=1)
    """The folder for the model, the evaluations and the report. An interrupted search in it is continued."""
    base_model: Annotated[str | None, Affects.START, Holds.MODEL] = None
    """The model that training began with. The default is the run's, or an adapter's base."""
    k: int = Field(256, ge=1)
    """The search maximizes pass@k at this k. Sampling takes at least k samples per problem."""
    max_pass1_drop: float = Field(1.0, ge=0, le=100)
    """How many points pass@1 may lie below the trained model's."""
    weights: list[Annotated[float, Field(ge=0, le=1)]] = Field(
        default_factory=lambda: [0.4, 0.6, 0.8, 1.0], min_length=1
    )
    """The blend weights to try, as the trained model's share. The default is 0.4, 0.6, 0.8 and 1."""
    temperatures: list[Annotated[float, Field(gt=0)]] = Field(
        default_factory=lambda: [0.1, 0.4, 0.6, 0.8, 1.0, 1.3, 1.5, 2.0], min_length=1
    )
    """The temperatures to try with each weight. The default is eight from 0.1 to 2."""
    validation: int | None = Field(None, ge=1)
    """How many problems of each benchmark the search uses. The others are reported. The default is half."""
    exhaustive: bool = False
    """Give every blend and temperature all samples, and not only those that can still be the best."""


class RecoveryFlags(Settings):
    """Evaluation"""

    data: list[str] = Field(default_factory=list)
    """Problems that the model was not trained on. The default is the run's held-out problems."""
    samples: int | None = Field(None, ge=1)
    """Samples per problem. The default is k."""
    max_successes: int | None = Field(None, ge=2)
    """Stop sampling a problem at this many correct samples. The default is 4, or no limit with exhaustive."""
    limit: int | None = Field(None, ge=1)
    """Use only the first N problems of each benchmark."""
    seed: int = Field(0, ge=0, lt=2**32)
    """The random seed for sampling."""
    exact: bool | None = None
    """Compute pass@k with no sampling. By default that is done where the task and the model allow it."""


RECOVERY_SECTIONS = (
    *(RecoverySettings, RecoveryFlags, SamplingSettings, PromptSettings, ToolSettings),
    *(EngineSettings, ServerSettings, RuntimeSettings, ColumnSettings, VerifierSettings, SourceSettings),
)
