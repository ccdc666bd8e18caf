"""The base of every room's settings. Settings modules import no torch, which keeps `--help` quick."""

import os
from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from fgrpo.errors import InputError, suggestion


class Settings(BaseModel):
    """Each field is a recipe key and a flag, and its docstring is the help text."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    @classmethod
    def from_values(cls, values: Mapping[str, Any]) -> Self:
        """Validate, and name every key at fault."""
        plain = {key: os.fspath(v) if isinstance(v, os.PathLike) else v for key, v in values.items()}
        try:
            return cls.model_validate(plain)
        except ValidationError as error:
            raise InputError("\n".join(cls._explain(fault) for fault in error.errors())) from None

    @classmethod
    def _explain(cls, fault: Mapping[str, Any]) -> str:
        message = str(fault["msg"]).removeprefix("Value error, ")
        if not fault["loc"]:
            return message
        key = str(fault["loc"][0])
        if fault["type"] == "extra_forbidden":
            return f"Unknown setting {key!r}.{suggestion(_OTHER_TOOLS.get(key, key), cls.model_fields)}"
        if fault["type"] == "missing":
            return f"{key} is required: pass --{key.replace('_', '-')} or set it in the recipe."
        return f"{key}: {message} (got {fault['input']!r})."


# Names from TRL, whose nearest spelling here would be the wrong setting.
_OTHER_TOOLS = {
    "beta": "kl_coef",
    "focal_gamma": "gamma",
    "gradient_checkpointing": "activation_checkpointing",
    "learning_rate": "lr",
    "max_completion_length": "max_new_tokens",
    "num_generations": "group_size",
    "output_dir": "out",
    "report_to": "log_to",
}
