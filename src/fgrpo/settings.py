"""The base of every room's settings. Settings modules import no torch, which keeps `--help` quick."""

import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Self, get_origin

from pydantic import BaseModel, ConfigDict, ValidationError

from fgrpo.errors import InputError, suggestion


class Settings(BaseModel):
    """Each field is a recipe key and a flag, and its docstring is the help text."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    @classmethod
    def from_values(cls, values: Mapping[str, Any]) -> Self:
        """Validate, and name every key at fault."""
        plain = {key: os.fspath(v) if isinstance(v, os.PathLike) else v for key, v in values.items()}
        for key, field in cls.model_fields.items():
            if get_origin(field.annotation) is list and isinstance(plain.get(key), str):
                plain[key] = [plain[key]]
        try:
            return cls.model_validate(plain)
        except ValidationError as error:
            raise InputError("\n".join(cls._explain(fault) for fault in error.errors())) from None

    def check_unchanged(self, stored: Mapping[str, Any], free: Collection[str], action: str) -> None:
        changes = [
            f"{key} was {stored[key]!r} and is now {value!r}"
            for key, value in self.model_dump().items()
            if key not in free and key in stored and stored[key] != value
        ]
        if changes:
            raise InputError(f"Cannot {action} with other settings: {'; '.join(changes)}.")

    @classmethod
    def _explain(cls, fault: Mapping[str, Any]) -> str:
        message = str(fault["msg"]).removeprefix("Value error, ")
        if not fault["loc"]:
            return message
        key = str(fault["loc"][0])
        if fault["type"] == "extra_forbidden":
            return f"Unknown setting {key!r}.{suggestion(_OTHER_TOOLS.get(key, key), cls.model_fields)}"
        if fault["type"] == "missing":
            return f"{key} is required: pass --{key.replace('_', '-')}."
        if key in ("endpoint", "api_key_env"):  # what was given may be a secret
            return f"{key}: {message}."
        return f"{key}: {message} (got {fault['input']!r:.200})."


def anchored(values: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Make absolute those paths that exist from `folder`, so that work continues from anywhere."""

    def absolute(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [absolute(item) for item in value]
        # A folder that happens to be called `math` must not take the place of that verifier or suite.
        if not isinstance(value, str | Path) or value in ("math", "ood", "maze"):
            return value
        # The path may be the FILE of NAME=FILE, FILE.py:FUNCTION or FOLDER@SPLIT.
        parts = re.fullmatch(r"([\w-]+=)?(.+?)((?<=\.py):\w+|@\w+)?", str(value))
        for before, name, after in [("", str(value), ""), *([parts.groups("")] if parts else [])]:
            if name and os.path.exists(path := folder / os.path.expanduser(name)):  # noqa: PTH110, PTH111  (these never raise)
                return f"{before}{os.path.abspath(path)}{after}"  # noqa: PTH100  (a link keeps its own name)
        return str(value)

    return {key: absolute(value) if key in _PATHS else value for key, value in values.items()}


_PATHS = {
    "model",
    "base_model",
    "data",
    "eval_data",
    "verifier",
    "advantage",
    "chat_template",
    "synlogic_path",
    "rare_trajectories",
}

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
