"""Tell the paths in a command's settings from built-in names, and make the paths absolute."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from fgrpo.config import Holds, PythonObject, Settings
from fgrpo.runtime.python_objects import name_objects
from fgrpo.runtime.user_code import is_function_spec
from fgrpo.tasks.registry import task_model
from fgrpo.tasks.sources import is_built_in, refuse_if_shadowed

# Whether a setting's value may be a path.
_MAY_BE_PATH: dict[Holds, Callable[[str], bool]] = {
    Holds.SOURCE: lambda value: not is_built_in(value),
    Holds.FUNCTION: is_function_spec,
    Holds.MODEL: lambda value: task_model(value) is None,
    Holds.FILE: bool,
}
# NAME=FILE, FILE.py:FUNCTION, FILE.py:FUNCTION=WEIGHT or FOLDER@SPLIT
_DECORATED = re.compile(r"([\w-]+=)?(.+?)((?<=\.py):\w+(?:=[-+.\w]+)?|@\w+)?")


def resolve_paths(values: Mapping[str, Any], folder: Path, *sections: type[Settings]) -> dict[str, Any]:
    """Make absolute each path that exists relative to `folder`, so that work can resume from anywhere."""
    kinds = {key: kind for kind in _MAY_BE_PATH for section in sections for key in section.tagged(kind)}

    def resolve(kind: Holds, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [resolve(kind, item) for item in value]
        if isinstance(value, Mapping):
            return {name: resolve(kind, item) for name, item in value.items()}
        if isinstance(value, PythonObject):
            return value
        if kind is Holds.SOURCE and isinstance(value, str):
            refuse_if_shadowed(value, folder)
        if isinstance(value, Path) or (isinstance(value, str) and _MAY_BE_PATH[kind](value)):
            return _absolute(str(value), folder)
        return value

    def resolve_source(own: Any) -> Any:
        if not isinstance(own, Mapping):
            return own
        own = {str(key).replace("-", "_"): value for key, value in own.items()}
        return own | {key: resolve(Holds.FUNCTION, own[key]) for key in ("verifier", "rewards") if key in own}

    named = name_objects(values, training="eval_data" in kinds)
    if isinstance(sources := named.get("sources"), Mapping):
        named["sources"] = {name: resolve_source(own) for name, own in sources.items()}
    return {key: resolve(kinds[key], value) if key in kinds else value for key, value in named.items()}


def _absolute(value: str, folder: Path) -> str:
    parts = _DECORATED.fullmatch(value)
    for before, name, after in [("", value, ""), *([parts.groups("")] if parts else [])]:
        # Unlike pathlib, these os.path functions never raise and do not follow links.
        if name and os.path.exists(path := folder / os.path.expanduser(name)):  # noqa: PTH110, PTH111
            return f"{before}{os.path.abspath(path)}{after}"  # noqa: PTH100
    return value
