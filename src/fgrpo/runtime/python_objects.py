"""Name the settings that a script passes as objects: functions, a loaded model, or data in memory."""

import io
import pickle
from collections.abc import Iterator, Mapping
from os import PathLike
from typing import Any

from fgrpo.config import PythonObject
from fgrpo.errors import InputError, describe_error
from fgrpo.runtime.user_code import PYTHON_OBJECT_PREFIX, stored_name

_NOT_FUNCTIONS = ("data", "eval_data", "model", "tokenizer")  # although they may be callable
_SPLITS = {"train", "validation", "test"}


def name_objects(values: Mapping[str, Any], training: bool = False) -> dict[str, Any]:
    """Replace each object with a `PythonObject`. A `tokenizer` joins its model."""
    for key in ("data", "eval_data") if training else ():
        # Mixing a DatasetDict would train on its test split.
        if isinstance(data := values.get(key), Mapping) and (_SPLITS & set(data) or type(data) is not dict):
            raise InputError(
                f"{key} must be one table of problems, not a dict of splits. Choose one of them."
            )
    named = {key: value if key in _NOT_FUNCTIONS else _functions(value) for key, value in values.items()}
    named |= {key: name_data(named[key], key) for key in ("data", "eval_data") if key in named}
    if isinstance(factories := values.get("environment_factory"), Mapping):  # one setting, as in TRL
        named["environment_factory"] = PythonObject(
            PYTHON_OBJECT_PREFIX + ", ".join(map(str, factories)), factories
        )
    model, tokenizer = named.get("model"), named.pop("tokenizer", None)
    if hasattr(model, "named_parameters"):
        if tokenizer is None:
            raise InputError("A loaded model needs its tokenizer: pass tokenizer=... too.")
        name = PYTHON_OBJECT_PREFIX + type(model).__name__
        named["model"] = PythonObject(name, (model, getattr(tokenizer, "tokenizer", tokenizer)))
    elif tokenizer is not None:
        raise InputError("tokenizer goes with a loaded model. A model's folder or hub name has its own.")
    return named


def _functions(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_functions, value))
    if isinstance(value, Mapping):
        return {key: _functions(item) for key, item in value.items()}
    return PythonObject(stored_name(value), value) if callable(value) else value


def name_data(value: Any, name: str) -> Any:
    """Return a source as it is, or a `PythonObject` for rows in memory, or a list of either."""
    if isinstance(value, list | tuple) and not any(isinstance(item, Mapping) for item in value[:1]):
        if not value:
            raise InputError(f"{name} is an empty list.")
        return [
            name_data(item, name + (f"-{n}" if len(value) > 1 else "")) for n, item in enumerate(value, 1)
        ]
    if isinstance(value, Mapping):  # a DatasetDict, or several benchmarks under their names
        if not value:
            raise InputError(f"{name} is an empty dict.")
        return [
            f"{key}={item}" if isinstance(item, str | PathLike) else name_data(item, key)
            for key, item in value.items()
        ]
    if isinstance(value, str | PathLike) or not (hasattr(value, "__iter__") or hasattr(value, "to_pylist")):
        return value
    return PythonObject(PYTHON_OBJECT_PREFIX + name, list(value) if isinstance(value, Iterator) else value)


def dumps_with_objects(value: Any) -> bytes:
    """Pickle settings for another process, including the objects that they name, even from a notebook."""
    import cloudpickle

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, item: Any) -> Any:
            if isinstance(item, PythonObject):
                return PythonObject, (str(item), item.value)
            return super().reducer_override(item)

    try:
        Pickler(buffer := io.BytesIO()).dump(value)
    except (pickle.PicklingError, TypeError) as error:
        raise InputError(
            f"An object among the settings cannot be sent to another process. {describe_error(error)}"
        ) from None
    return buffer.getvalue()
