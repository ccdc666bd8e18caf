"""Functions that the user brings, as `FILE.py:FUNCTION` or as an object."""

import sys
from collections.abc import Callable
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

from fgrpo.errors import InputError, suggestion, summarise

IN_PYTHON = "Python function: "


def stored_name(value: Any) -> Any:
    """Settings are stored, so they hold only a function's name."""
    return IN_PYTHON + getattr(value, "__name__", type(value).__name__) if callable(value) else value


def in_file(name: str) -> bool:
    return ".py:" in name


def load_function(spec: str, role: str) -> Callable[..., Any]:
    """Run the file of `FILE.py:FUNCTION`, and return the function."""
    file, _, name = spec.rpartition(":")
    path = Path(file).expanduser().resolve()
    found = spec_from_file_location(f"fgrpo_{role}_{path.stem}", path)
    if not path.is_file() or found is None or found.loader is None:
        raise InputError(f"There is no {role} file {file!r}.")
    module = sys.modules[found.name] = module_from_spec(found)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # it may import its neighbours
    try:
        found.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise InputError(f"The {role} file {file} failed to load. {summarise(error)}") from error
    if not callable(function := getattr(module, name, None)):
        raise InputError(f"{file} has no function {name!r}.{suggestion(name, vars(module))}")
    return function
