"""Recipes, and a run's `config.yaml`, which is a recipe too."""

import re
from collections.abc import Hashable, Mapping
from dataclasses import asdict
from importlib.metadata import version
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar

import yaml

from fgrpo.errors import InputError, summarise
from fgrpo.training.folder import RunFolder
from fgrpo.training.settings import MonitorSettings, TrainSettings

FORMAT_VERSION = 1
_LIBRARIES = ("fgrpo", "torch", "transformers", "peft", "math-verify")
_RECORDS = ("format_version", "versions", "objective")  # in config.yaml, but not settings
_IN_PYTHON = "Python function: "
_PATHS = ("model", "data", "eval_data", "verifier", "chat_template")

# What a resumed run may change, because the steps already taken would have been the same.
_FREE = {
    *("out", "steps", "device", "micro_batch_tokens", "sampling_batch_size", "activation_checkpointing"),
    *("share_prefix", "verifier_workers", "verifier_timeout"),
    *set(MonitorSettings.model_fields) - {"eval_data", "holdout"},
}


class _Loader(yaml.SafeLoader):
    """Leaves scalars as text for the settings to type. YAML 1.1 takes 1e-6 for text and 100:1 for 6001."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        keys = [key.value for key, _ in node.value]
        for key in keys:
            if keys.count(key) > 1:
                raise yaml.YAMLError(f"{key!r} is set twice")
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver("tag:yaml.org,2002:null", re.compile(r"^(?:~|null|Null|NULL|)$"), [*"~nN", ""])


def resolve_settings(
    recipe: str | PathLike[str] | None, overrides: Mapping[str, Any], resume: bool
) -> TrainSettings:
    """The overrides, over the recipe, over what a resumed run has stored."""
    values = {**(read_recipe(Path(recipe)) if recipe is not None else {}), **overrides}
    function = values.get("verifier")
    if callable(function):
        values["verifier"] = _IN_PYTHON + getattr(function, "__name__", type(function).__name__)
    values = _anchored(values, Path.cwd())
    config = (
        RunFolder(values["out"]).config if resume and isinstance(values.get("out"), str | PathLike) else None
    )
    stored = read_recipe(config) if config and config.exists() else {}
    settings = TrainSettings.from_values(stored | values)
    if stored:
        _check_same_run(TrainSettings.from_values(stored), settings)
    if (settings.verifier or "").startswith(_IN_PYTHON) and not callable(function):
        raise InputError(f"The verifier was a {settings.verifier}. Pass it again, to fgrpo.train.")
    return settings


def read_recipe(path: Path) -> dict[str, Any]:
    """A recipe's settings. A path in it that exists beside the recipe means that file."""
    try:
        values = yaml.load(path.read_bytes(), _Loader)
    except (OSError, yaml.YAMLError) as error:
        raise InputError(f"Cannot read the recipe {path}. {summarise(error)}") from None
    if not isinstance(values, dict):
        raise InputError(f"{path} must hold settings, one `key: value` a line.")
    if str(values.get("format_version", FORMAT_VERSION)) != str(FORMAT_VERSION):
        raise InputError(
            f"{path} has format version {values['format_version']}, and this fgrpo reads "
            f"{FORMAT_VERSION}. Upgrade it."
        )
    return _anchored(
        {str(k).replace("-", "_"): v for k, v in values.items() if k not in _RECORDS}, path.parent
    )


def _anchored(values: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Make absolute those paths that exist from `folder`, so that a run resumes from anywhere."""
    values = dict(values)
    for key in _PATHS:
        if isinstance(value := values.get(key), str | Path) and value:
            file, colon, function = str(value).rpartition(":") if key == "verifier" else (str(value), "", "")
            path = folder / Path(file).expanduser()
            if file and path.exists():
                values[key] = f"{path.resolve()}{colon}{function}"
    return values


def config_text(settings: TrainSettings) -> str:
    records = {"objective": asdict(settings.parts), "versions": {name: version(name) for name in _LIBRARIES}}
    values = {"format_version": FORMAT_VERSION, **settings.model_dump(), **records}
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True)


def _check_same_run(stored: TrainSettings, settings: TrainSettings) -> None:
    before, now = stored.model_dump(), settings.model_dump()
    changes = [
        f"{k} was {before[k]!r} and is now {now[k]!r}" for k in now if k not in _FREE and before[k] != now[k]
    ]
    if changes:
        raise InputError(f"Cannot resume {settings.out} with other settings: {'; '.join(changes)}.")
