"""Generate a flag for each setting from the settings classes, so that the two always agree."""

import inspect
from collections.abc import Callable, Collection, Mapping
from types import GenericAlias
from typing import Annotated, Any, TypeVar, get_args, get_origin

from cyclopts import Group, Parameter
from pydantic.fields import FieldInfo

from fgrpo.config import Settings

Switch = Annotated[bool, Parameter(negative=(), show_default=False)]
Command = TypeVar("Command", bound=Callable[..., None])


def with_flags(
    *sections: type[Settings], only: Collection[str] | None = None, helps: Mapping[str, str] | None = None
) -> Callable[[Command], Command]:
    """Turn a command's `**settings` into flags. It receives only those that the user gave.

    `only` limits the settings that get a flag. A text in `helps` replaces a setting's own text and choices.
    """

    def decorate(command: Command) -> Command:
        signature = inspect.signature(command)
        parameters = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
        for order, section in enumerate(sections):
            group = Group(section.__doc__ or "", sort_key=order)
            parameters += [
                _flag(name, field, group, (helps or {}).get(name))
                for name, field in section.model_fields.items()
                if only is None or name in only
            ]
        command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return decorate


def _flag(name: str, field: FieldInfo, group: Group, text: str | None) -> inspect.Parameter:
    kind: Any = field.annotation
    default = None if field.is_required() or field.default_factory else field.default
    if kind == float | str:  # a number or a schedule, which the settings tell apart
        kind, default = str, str(default)
    if kind in (str | list[str], str | list[str] | None):
        kind = list[str]
    if get_origin(kind) is dict:  # as in --sources.NAME.KEY VALUE
        kind = dict[str, dict[str, str]]
    if get_origin(kind) is list and get_origin(item := get_args(kind)[0]) is Annotated:
        kind = GenericAlias(list, get_args(item)[0])  # the settings check the bounds
    flag = Parameter(
        group=group,
        help=text or field.description,
        show_choices=text is None,
        show_default=default is not None and default is not False,
        consume_multiple=get_origin(kind) is list,
        allow_leading_hyphen=name.endswith("_args"),  # its value is another program's flags
        negative_iterable=(),
        negative_none=(),
    )
    annotation = Annotated[kind | None, flag]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
