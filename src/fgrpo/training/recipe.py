"""Recipes, and a run's `config.yaml`, which is a recipe too."""

import logging
import re
from collections.abc import Hashable, Mapping
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar

import yaml

from fgrpo.config import PythonObject
from fgrpo.data.text import read_chunks
from fgrpo.errors import InputError, describe_error, suggestion
from fgrpo.model.source import weights_fingerprint
from fgrpo.objective.settings import overriding
from fgrpo.rollout.settings import EngineSettings, ServerSettings
from fgrpo.runtime.fingerprints import code_fingerprint
from fgrpo.runtime.user_code import python_object
from fgrpo.storage.folders import FORMAT_VERSION, check_format, read_config
from fgrpo.tasks.paths import resolve_paths
from fgrpo.training.folder import KIND, RunFolder
from fgrpo.training.migration import kept_settings, migrate
from fgrpo.training.settings import MonitorSettings, OffPolicySettings, TrainSettings

log = logging.getLogger(__name__)

# Stored, but not settings.
_RECORDS = ("format_version", "kind", "versions", "objective", "weights", "code", "matmul_backend_used")
_MAX_LENGTH, _MAX_VALUES, _MAX_DEPTH = 500_000, 50_000, 16
_TOO_DEEP = f"it is nested over {_MAX_DEPTH} levels deep, which is the limit"

# What a resumed run may change, because it affects how the work is done and not the objective or the data.
_MAY_CHANGE = {
    *("out", "steps", "device", "micro_batch_tokens", "sampling_batch_size", "activation_checkpointing"),
    *(
        "share_prefix",
        "matmul_backend",
        "verifier_workers",
        "verifier_timeout",
        "verifier_memory",
        "code_sandbox",
        "tool_timeout",
    ),
    *EngineSettings.model_fields,
    *ServerSettings.model_fields,
    *OffPolicySettings.model_fields,
    *set(MonitorSettings.model_fields)
    - {"eval_data", "holdout", "eval_limit", "rare_trajectories", "keep_best"},
}


class _Loader(yaml.SafeLoader):
    """Leaves scalars as text for pydantic to convert. YAML 1.1 would read 1e-6 as text and 100:1 as 6001."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]

    def construct_document(self, node: yaml.Node) -> Any:
        # Values are counted with aliases expanded, since a few lines of aliases can stand for billions.
        level, count = [node], 0
        for _ in range(_MAX_DEPTH):
            lists = [item.value for item in level if not isinstance(item, yaml.ScalarNode)]
            if (count := count + sum(map(len, lists))) > _MAX_VALUES:
                raise yaml.YAMLError(f"it holds over {_MAX_VALUES:,} values, which is the limit")
            level = [part for items in lists for item in items for part in _parts(item)]
        if level:
            raise yaml.YAMLError(_TOO_DEEP)
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if (name := _normalized(key.value)) in seen:
                raise yaml.YAMLError(
                    f"{key.value!r:.60} is set twice, again on line {key.start_mark.line + 1}"
                )
            seen.add(name)
        return super().construct_mapping(node, deep)


def _parts(item: Any) -> tuple[yaml.Node, ...]:
    return item if isinstance(item, tuple) else (item,)


def _normalized(key: Any) -> str:
    return str(key).strip().lower().replace("-", "_")


_Loader.add_implicit_resolver("tag:yaml.org,2002:null", re.compile(r"^(?:~|null|Null|NULL|)$"), [*"~nN", ""])


def resolve_settings(
    recipe: str | PathLike[str] | None, overrides: Mapping[str, Any], resume: bool, inherit: bool = True
) -> TrainSettings:
    """Combine a resumed run's stored settings (if `inherit`), the recipe and the overrides, in that order."""
    values = read_recipe(Path(recipe)) if recipe is not None else {}
    values = resolve_paths(values | overriding(overrides, values), Path.cwd())
    folder = RunFolder(values["out"]) if resume and isinstance(values.get("out"), str | PathLike) else None
    stored = read_recipe(folder.config) if folder and folder.config.exists() else {}
    if folder and not stored and not {"model", "data"} & set(values):
        raise InputError(f"There is no run in {folder.path} to resume.")
    if folder and stored and folder.begun:
        values |= kept_settings(stored, values)
    settings = TrainSettings.from_values(stored | values if inherit else values)
    if folder and stored and folder.begun:
        settings.check_unchanged(
            TrainSettings.from_values(stored).model_dump(), _MAY_CHANGE, f"resume {settings.out}"
        )
        before, now = read_config(folder.path).get("weights"), weights_fingerprint(settings.model)
        # A loaded model is trained in place. Its first weights matter only where no checkpoint replaces them.
        needed = not isinstance(settings.model, PythonObject) or settings.kl_coef or settings.lora_rank
        if needed and before and now and before != now:
            raise InputError(
                f"Cannot resume {settings.out}: the weights in {settings.model} have changed since."
            )
    for key in (
        "model",
        "data",
        "eval_data",
        "verifier",
        "advantage",
        "rewards",
        "tools",
        "environment_factory",
    ):
        value = getattr(settings, key)
        for name in value if isinstance(value, list) else [value or ""]:
            python_object(name, key)  # refuses the stored name of an object that was not passed again
    return settings


def read_recipe(path: Path, extended_by: tuple[Path, ...] = ()) -> dict[str, Any]:
    """Return a recipe's settings, merged over those of the recipe that it `extends`.

    A relative path that exists beside the recipe is resolved to that file.
    """
    values = _parsed(path := path if extended_by else _find_recipe(path))
    if not isinstance(values, dict):
        raise InputError(f"{path} must hold settings, one `key: value` per line.")
    check_format(values.get("format_version", FORMAT_VERSION), path)
    if values.get("kind") == KIND:
        values = migrate(values)
    inherited = {}
    if (base := values.pop("extends", None)) is not None:
        if path.resolve() in extended_by or len(extended_by) == _MAX_DEPTH:
            raise InputError(f"{path} extends itself, or ends a chain of over {_MAX_DEPTH} recipes.")
        inherited = read_recipe(path.parent / str(base), (*extended_by, path.resolve()))
    own = as_settings({k: v for k, v in values.items() if k not in _RECORDS}, path.parent)
    return inherited | overriding(own, inherited)


def _find_recipe(path: Path) -> Path:
    """Return the file if it exists, and otherwise the shipped recipe of that name."""
    package = Path(__file__).parents[1]
    shipped = next((p for p in (package / "recipes", package.parents[1] / "recipes") if p.is_dir()), package)
    name = path.as_posix().removeprefix("recipes/").removesuffix(".yaml")
    names = sorted(p.relative_to(shipped).with_suffix("").as_posix() for p in shipped.rglob("*.yaml"))
    if (path := path.expanduser()).exists() and not path.is_dir():
        return path
    if name not in names or (path.suffix == ".yaml" and path.parts[0] != "recipes"):  # a local file was meant
        raise InputError(
            f"Cannot read the recipe {path}: there is no such file.{suggestion(name, names, 0.7)}"
        )
    return shipped / f"{name}.yaml"


def _parsed(path: Path) -> Any:
    text = ""
    for chunk in read_chunks(path):
        if len(text := text + chunk) > _MAX_LENGTH:
            raise InputError(f"{path} is over {_MAX_LENGTH:,} characters long, which is a recipe's limit.")
    try:
        return yaml.load(text, _Loader)
    except RecursionError:
        raise InputError(f"Cannot read the recipe {path}: {_TOO_DEEP}.") from None
    except (
        yaml.YAMLError,
        ValueError,
        TypeError,
        KeyError,
        AttributeError,
    ) as error:  # an explicit !!tag may fail in any way
        raise InputError(f"Cannot read the recipe {path}. {describe_error(error)}") from None


def as_settings(written: Mapping[Any, Any], folder: Path) -> dict[str, Any]:
    return resolve_paths({_normalized(key): value for key, value in written.items()}, folder)


def run_records(folder: RunFolder, settings: TrainSettings) -> dict[str, Any]:
    """Return what config.yaml holds beside the settings. Call it before a loaded model is changed."""
    code = code_fingerprint(
        settings.verifier,
        settings.advantage,
        *settings.rewards,
        *settings.tools,
        settings.environment_factory,
    )
    stored = read_config(folder.path) if folder.begun and folder.config.exists() else {}
    if stored.get("code", code) != code:
        log.warning(
            "The code of this run's verifier, rewards or tools has been edited. Later steps use the new code."
        )
    weights = stored.get("weights") or weights_fingerprint(settings.model)
    return {"objective": asdict(settings.parts), "weights": weights, "code": code}
