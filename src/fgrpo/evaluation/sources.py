"""Settings that hold for one source of problems, in place of those of the run or the evaluation."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import Field, field_validator

from fgrpo.config import Affects, Holds, Settings
from fgrpo.data.settings import ColumnSettings
from fgrpo.errors import error_location, suggestion
from fgrpo.model.settings import PromptSettings
from fgrpo.rollout.settings import SamplingSettings
from fgrpo.verifiers.settings import GRADING_BY_SOURCE, RewardSettings, VerifierSettings

_KEYS = (
    *GRADING_BY_SOURCE,
    *("rewards", "prompt_template", "system_prompt", "max_new_tokens"),
    *ColumnSettings.model_fields,
)


class _OfOneSource(VerifierSettings, RewardSettings, PromptSettings, SamplingSettings, ColumnSettings):
    pass


class SourceSettings(Settings):
    """Sources"""

    sources: Annotated[dict[str, dict[str, Any]], Affects.PROBLEMS, Holds.SETTINGS] = Field(
        default_factory=dict
    )
    """A source's own verifier, rewards, template, token limit or columns: --sources.NAME.KEY VALUE."""

    @field_validator("sources", mode="before")
    @classmethod
    def _checked(cls, sources: Any) -> Any:
        if not isinstance(sources, Mapping) or not all(
            isinstance(v or {}, Mapping) for v in sources.values()
        ):
            raise ValueError("must give settings under each source's name, as in sql: {verifier: ...}")
        checked = {}
        for name, given in sources.items():
            if unknown := [key for key in given or {} if key not in _KEYS]:
                hint = suggestion(str(unknown[0]), _KEYS, 0.8) or f" It may set {', '.join(_KEYS)}."
                raise ValueError(f"{name} cannot set {unknown[0]!r}.{hint}".removesuffix("."))
            with error_location(name):
                checked[name] = _OfOneSource.from_values(given or {}).model_dump(include=set(given or {}))
        return checked

    def for_source(self, name: str) -> Self:
        return self.model_copy(update=self.sources.get(name, {}))

    def every(self, key: str) -> list[Any]:
        """Return a setting's value, and then those that sources have in its place."""
        return [getattr(self, key), *(own[key] for own in self.sources.values() if key in own)]
