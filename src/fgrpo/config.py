"""The base class of all settings. Settings modules import no torch, which keeps `--help` fast."""

import os
from collections.abc import Collection, Mapping
from enum import Enum, Flag, auto
from pathlib import PurePath
from typing import Any, Self, TypeVar, cast, get_origin

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic.fields import FieldInfo

from fgrpo.errors import InputError, suggestion
from fgrpo.redaction import redacted
from fgrpo.synonyms import our_name

Section = TypeVar("Section", bound="Settings")


class Affects(Flag):
    """What a setting has an effect on. Resuming, inheriting, comparing, exporting and studies follow this."""

    START = auto()  # the starting weights, and the random numbers
    PROBLEMS = auto()  # which problems there are, and how they are read
    PROMPTS = auto()  # the text and the tools that the model is given
    LENGTH = auto()  # where a completion is cut off
    SAMPLING = auto()
    GRADING = auto()
    LEARNING = auto()
    SPEED = auto()  # how the work is done: devices, memory, servers and time limits
    OUTPUT = auto()  # how much work is done, and what is written where


MAY_CHANGE = Affects.SPEED | Affects.OUTPUT  # when stored work is continued


class Holds(Enum):
    """What a setting's text may stand for."""

    SOURCE = auto()
    MODEL = auto()
    FUNCTION = auto()
    FILE = auto()
    SECRET = auto()
    SETTINGS = auto()  # a mapping from names to values of other settings


class PythonObject(str):
    """A setting that a script gave as an object. Files and other processes get only its name."""

    value: Any

    def __new__(cls, name: str, value: Any) -> Self:
        named = super().__new__(cls, name)
        named.value = value
        return named

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


class Settings(BaseModel):
    """Each field is a recipe key and a flag, and its docstring is the help text."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    @classmethod
    def from_values(cls, values: Mapping[str, Any]) -> Self:
        """Validate the values, and raise an `InputError` that names every invalid key."""
        plain = {key: os.fspath(v) if isinstance(v, os.PathLike) else v for key, v in values.items()}
        for key, field in cls.model_fields.items():
            if get_origin(field.annotation) is list and isinstance(plain.get(key), str | dict):
                plain[key] = [plain[key]]
        try:
            settings = cls.model_validate(plain)
        except ValidationError as error:
            raise InputError("\n".join(cls._explain(fault) for fault in error.errors())) from None
        # Validation turns a `PythonObject` into plain text.
        return settings.model_copy(
            update={k: _with_objects(getattr(settings, k), v) for k, v in plain.items()}
        )

    @classmethod
    def taken_from(cls, values: dict[str, Any]) -> Self:
        """Remove this section's keys from the values, and validate them."""
        return cls.from_values({key: values.pop(key) for key in cls.model_fields if key in values})

    @classmethod
    def tagged(cls, *tags: Affects | Holds, but: Affects | None = None) -> list[str]:
        """Return the keys whose fields have any of the tags, and nothing of `but`."""

        def has(field: FieldInfo, tag: Affects | Holds | None) -> bool:
            if isinstance(tag, Affects):
                return any(isinstance(own, Affects) and own & tag for own in field.metadata)
            return any(own is tag for own in field.metadata)

        return [
            key
            for key, field in cls.model_fields.items()
            if any(has(field, tag) for tag in tags) and not has(field, but)
        ]

    def model_dump(self, **options: Any) -> dict[str, Any]:
        """Files, trackers and callbacks all get the settings from here, so secrets are removed here."""
        values = super().model_dump(**options)
        return values | {key: redacted(values[key]) for key in self.tagged(Holds.SECRET) if values.get(key)}

    def _default(self, **values: Any) -> None:
        """For validators: fill in defaults that depend on other settings."""
        vars(self).update({key: value for key, value in values.items() if key not in self.model_fields_set})

    def section(self, kind: type[Section]) -> Section:
        """Return only the fields of one section, to pass to code that needs no others."""
        values = {key: getattr(self, key) for key in kind.model_fields}
        return cast(Section, kind.model_construct(**values))

    def differences(self, stored: Mapping[str, Any], keys: Collection[str]) -> list[str]:
        """Return the keys whose stored values are not the present ones."""
        now = self.model_dump()
        return [key for key in keys if key in stored and not self.same(key, stored[key], now[key])]

    @classmethod
    def same(cls, key: str, first: Any, second: Any) -> bool:
        """A function's file may move. Its code has a fingerprint of its own."""

        def name(value: Any) -> Any:
            return list(map(name, value)) if isinstance(value, list) else value and PurePath(value).name

        if key in cls.tagged(Holds.SETTINGS) and first.keys() == second.keys():
            pairs = [(first[source], second[source]) for source in first]
            return all(a.keys() == b.keys() and all(cls.same(k, a[k], b[k]) for k in a) for a, b in pairs)
        return first == second or (key in cls.tagged(Holds.FUNCTION) and name(first) == name(second))

    @classmethod
    def _explain(cls, fault: Mapping[str, Any]) -> str:
        message = str(fault["msg"]).removeprefix("Value error, ")
        if not fault["loc"]:
            return message
        key = str(fault["loc"][0])
        if fault["type"] == "extra_forbidden":
            return f"Unknown setting {key!r}.{suggestion(our_name(key) or key, cls.model_fields)}"
        if fault["type"] == "missing":
            return f"{key} is required: pass --{key.replace('_', '-')}."
        if key in cls.tagged(Holds.SECRET):
            return f"{key}: {message}."
        return f"{key}: {message} (got {fault['input']!r:.200})."


def _with_objects(valid: Any, given: Any) -> Any:
    if isinstance(valid, list) and isinstance(given, list) and len(valid) == len(given):
        return list(map(_with_objects, valid, given))
    if isinstance(valid, dict) and isinstance(given, Mapping):
        return {key: _with_objects(value, given.get(key)) for key, value in valid.items()}
    if isinstance(valid, list) and len(valid) == 1:
        return [_with_objects(valid[0], given)]
    given = given[0] if isinstance(given, list) and len(given) == 1 else given
    given = given.get("function") if isinstance(given, dict) else given  # a reward beside its weight
    return PythonObject(valid, given.value) if isinstance(given, PythonObject) else valid


def as_list(value: Any) -> list[Any]:
    """Return the values of a setting that takes none, one or several."""
    return list(value) if isinstance(value, list | tuple) else [value] if value else []
