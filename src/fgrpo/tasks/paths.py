"""Tell the paths in a command's settings from built-in names, and make the paths absolute."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from fgrpo.config import PythonObject
from fgrpo.runtime.python_objects import name_objects
from fgrpo.runtime.user_code import is_function_spec
from fgrpo.tasks.registry import task_model
from fgrpo.tasks.sources import is_built_in, means_path, warn_if_shadowed

_SOURCES = ("data", "eval_data", "extra_eval_data")
# The settings that may hold a path, each with a test of whether a value may be one.
_MAY_BE_PATH: dict[str, Callable[[str], bool]] = {
    **dict.fromkeys(_SOURCES, lambda value: not is_built_in(value)),
    **dict.fromkeys(["verifier", "advantage", "rewards", "tools", "environment_factory"], is_function_spec),
    **dict.fromkeys(["model", "base_model"], lambda value: task_model(value) is None),
    **dict.fromkeys(["chat_template", "synlogic_path", "rare_trajectories"], bool),
}
# The first release stored these names unresolved, even as model folders, and its configs must still match.
_NEVER_RESOLVED = ("math", "ood", "maze")
# NAME=FILE, FILE.py:FUNCTION, FILE.py:FUNCTION=WEIGHT or FOLDER@SPLIT
_DECORATED = re.compile(r"([\w-]+=)?(.+?)((?<=\.py):\w+(?:=[-+.\w]+)?|@\w+)?")


def resolve_paths(values: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Make absolute each path that exists relative to `folder`, so that work can resume from anywhere."""

    def resolve(key: str, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [resolve(key, item) for item in value]
        if isinstance(value, Mapping):
            return {name: resolve(key, item) for name, item in value.items()}
        if isinstance(value, PythonObject):
            return value
        if key in _SOURCES and isinstance(value, str) and means_path(value, folder):
            return _absolute(value, folder)
        if key in _SOURCES and isinstance(value, str) and folder.resolve() != Path.cwd():
            warn_if_shadowed(value, folder)  # loading the source checks the current folder
        if value in _NEVER_RESOLVED:
            return value
        if isinstance(value, Path) or (isinstance(value, str) and _MAY_BE_PATH[key](value)):
            return _absolute(str(value), folder)
        return value

    return {
        key: resolve(key, value) if key in _MAY_BE_PATH else value
        for key, value in name_objects(values).items()
    }


def _absolute(value: str, folder: Path) -> str:
    parts = _DECORATED.fullmatch(value)
    for before, name, after in [("", value, ""), *([parts.groups("")] if parts else [])]:
        # Unlike pathlib, these os.path functions never raise and do not follow links.
        if name and os.path.exists(path := folder / os.path.expanduser(name)):  # noqa: PTH110, PTH111
            return f"{before}{os.path.abspath(path)}{after}"  # noqa: PTH100
    return value
