"""Recipes, and a run's `config.yaml`, which is a recipe too."""

import logging
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar

import yaml

from fgrpo.config import Affects, Holds, PythonObject, Settings, as_list
from fgrpo.data.text import read_chunks
from fgrpo.errors import InputError, describe_error, suggestion
from fgrpo.evaluation.inheritance import inherited
from fgrpo.evaluation.resume import isolation_record
from fgrpo.model.source import weights_fingerprint
from fgrpo.objective.settings import FOCAL, overridden
from fgrpo.runtime.fingerprints import code_fingerprint
from fgrpo.runtime.user_code import python_object
from fgrpo.storage.folders import Record, check_continues, read_config
from fgrpo.storage.upgrade import upgrade
from fgrpo.tasks.paths import resolve_paths
from fgrpo.training.folder import KIND, RunFolder
from fgrpo.training.settings import TrainSettings

log = logging.getLogger(__name__)

# Stored, but not settings.
_RECORDS = (
    *("format_version", "kind", "versions", "objective", "weights", "code", "matmul_backend_used"),
    "if_problems_differ",
)
_MAX_LENGTH, _MAX_VALUES, _MAX_DEPTH = 500_000, 50_000, 16
_TOO_DEEP = f"it is nested over {_MAX_DEPTH} levels deep, which is the limit"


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
            for item in level:  # before a merge key adds the values that a mapping may override
                if isinstance(item, yaml.MappingNode):
                    _refuse_repeated_keys(item)
            level = [part for items in lists for item in items for part in _parts(item)]
        if level:
            raise yaml.YAMLError(_TOO_DEEP)
        return super().construct_document(node)


def _refuse_repeated_keys(node: yaml.MappingNode) -> None:
    seen = set()
    for key, _ in node.value:
        if (name := _normalized(key.value)) in seen:
            raise yaml.YAMLError(f"{key.value!r:.60} is set twice, again on line {key.start_mark.line + 1}")
        seen.add(name)


def _parts(item: Any) -> tuple[yaml.Node, ...]:
    return item if isinstance(item, tuple) else (item,)


def _normalized(key: Any) -> str:
    return str(key).strip().lower().replace("-", "_")


_Loader.add_implicit_resolver("tag:yaml.org,2002:null", re.compile(r"^(?:~|null|Null|NULL|)$"), [*"~nN", ""])
_Loader.add_implicit_resolver("tag:yaml.org,2002:merge", re.compile(r"^<<$"), ["<"])
_Loader.add_constructor("tag:yaml.org,2002:merge", lambda _, node: node.value)  # as a value, it is text


def resolve_settings(
    recipe: str | PathLike[str] | None,
    overrides: Mapping[str, Any],
    resume: bool,
    defaults: Mapping[str, Any] | None = None,
) -> TrainSettings:
    """Combine `defaults`, a resumed run's stored settings, the recipe and the overrides, in that order."""
    _refuse_two_lengths(overrides)
    values = read_recipe(Path(recipe)) if recipe is not None else {}
    values = resolve_paths(overridden(values, overrides), Path.cwd(), TrainSettings)
    folder = RunFolder(values["out"]) if resume and isinstance(values.get("out"), str | PathLike) else None
    stored = stored_settings(folder) if folder and folder.config.exists() else {}
    if folder and not stored and not {"model", "data"} & set(values):
        raise InputError(f"There is no run in {folder.path} to resume.")
    if folder and stored and folder.begun:
        settings = TrainSettings.from_values(
            stored
            | ({"epochs": None} if "steps" in values else {})
            | values
            | stored_spellings(stored, values)
        )
        check_resumable(settings, folder)
    else:
        values = {**(defaults or {}), **overridden(_without_defaults(stored), values)}
        settings = TrainSettings.from_values(values | from_starting_run(values))
    for key in TrainSettings.tagged(Holds.MODEL, Holds.SOURCE, Holds.FUNCTION):
        for name in chain.from_iterable(map(as_list, settings.every(key))):
            python_object(name, key)  # refuses the stored name of an object that was not passed again
    return settings


def _refuse_two_lengths(values: Mapping[str, Any]) -> None:
    if "steps" in values and values.get("epochs") is not None:
        raise InputError("Set steps or epochs, not both.")


def from_starting_run(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that a new run inherits, if its model comes from another run."""
    settings = TrainSettings.from_values(values)
    return inherited(settings, values, [settings.model], as_list(settings.data)) if settings.inherit else {}


def stored_settings(folder: RunFolder) -> dict[str, Any]:
    return {key: value for key, value in read_config(folder.path).items() if key not in _RECORDS}


def stored_spellings(stored: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the stored values that `values` only spell in another way."""
    kept = {}
    if [str(stored["eval_data"]).rpartition("@")[0]] == as_list(values.get("eval_data")):
        kept["eval_data"] = stored["eval_data"]  # with the split that it began with
    if stored["gamma"] != 0 and FOCAL.get(str(values.get("algorithm"))) == stored["algorithm"]:
        kept["algorithm"] = stored["algorithm"]
    return kept


def check_resumable(settings: TrainSettings, folder: RunFolder) -> None:
    before = TrainSettings.from_values(stored_settings(folder))
    first, now = read_config(folder.path)["weights"], weights_fingerprint(settings.model)
    # A loaded model is trained in place. Its first weights matter only where no checkpoint replaces them.
    needed = not isinstance(settings.model, PythonObject) or settings.kl_coef or settings.lora_rank
    changed = Record(now, f"the weights in {settings.model} have changed since.")
    records = {"weights": changed} if needed and first and now else {}
    check_continues(settings.out, before.model_dump() | {"weights": first}, settings, records, verb="resume")


def read_recipe(
    path: Path, sections: Sequence[type[Settings]] = (TrainSettings,), extended_by: tuple[Path, ...] = ()
) -> dict[str, Any]:
    """Return a recipe's settings, merged over those of the recipe that it `extends`.

    A relative path that exists beside the recipe is resolved to that file.
    """
    values = _parsed(path := path if extended_by else _find_recipe(path))
    if not isinstance(values, dict):
        raise InputError(f"{path} must hold settings, one `key: value` per line.")
    values = upgrade(values, path)
    extended = {}
    if (base := values.pop("extends", None)) is not None:
        if path.resolve() in extended_by or len(extended_by) == _MAX_DEPTH:
            raise InputError(f"{path} extends itself, or ends a chain of over {_MAX_DEPTH} recipes.")
        extended = read_recipe(path.parent / str(base), sections, (*extended_by, path.resolve()))
    own = as_settings({k: v for k, v in values.items() if k not in _RECORDS}, path.parent, sections)
    if "kind" not in values:
        _refuse_two_lengths(own)
    return overridden(extended, _without_defaults(own) if values.get("kind") == KIND else own)


def _without_defaults(stored: dict[str, Any]) -> dict[str, Any]:
    """Leave out what a stored config only wrote out, so that defaults can follow a changed algorithm."""
    dependent = {*TrainSettings.tagged(Affects.LEARNING), "sft_lr"} - {"algorithm", "lora_rank"}
    try:
        own = TrainSettings.from_values(stored)
        written = {key: value for key, value in stored.items() if key not in dependent}
        return written | values_to_keep(written, own, dependent)
    except InputError:  # it is incomplete, or its defaults do not go together
        return stored


def values_to_keep(values: Mapping[str, Any], stored: TrainSettings, keys: Collection[str]) -> dict[str, Any]:
    """Return the stored values of those `keys` that would come out otherwise from `values`."""
    kept: dict[str, Any] = {}
    wanted = stored.model_dump()
    # Keeping one value may change the default of another.
    while differing := TrainSettings.from_values({**values, **kept}).differences(wanted, {*keys} - {*kept}):
        kept |= {key: getattr(stored, key) for key in sorted(differing)}
    return kept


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


def as_settings(
    written: Mapping[Any, Any], folder: Path, sections: Sequence[type[Settings]] = (TrainSettings,)
) -> dict[str, Any]:
    return resolve_paths({_normalized(key): value for key, value in written.items()}, folder, *sections)


def user_code_fingerprint(settings: TrainSettings) -> str | None:
    tools = *settings.tools, settings.environment_factory
    return code_fingerprint(*settings.every("verifier"), settings.advantage, *settings.all_rewards, *tools)


def run_records(folder: RunFolder, settings: TrainSettings) -> dict[str, Any]:
    """Return what config.yaml holds beside the settings. Call it before a loaded model is changed."""
    code = user_code_fingerprint(settings)
    stored = read_config(folder.path) if folder.begun and folder.config.exists() else {}
    if stored.get("code") not in (None, code):
        if settings.multi_turn and folder.last_evaluation.exists():
            raise InputError(
                f"Cannot resume {folder.path}: its code has been edited, and scores with tools or an "
                "environment cannot be computed again. Undo the edit, or start a new run from a checkpoint."
            )
        log.info("The code of this run's verifier, rule, rewards or tools has changed. Later steps use it.")
    weights = stored.get("weights") or weights_fingerprint(settings.model)
    return {
        "objective": asdict(settings.parts),
        "weights": weights,
        "code": code,
        **isolation_record(settings, folder.path),
    }
