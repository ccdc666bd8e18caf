"""A program written against a release keeps working. `interface.txt` may gain lines, and never lose one.

After adding something public: python tests/promises/test_interface.py >> tests/promises/interface.txt
"""

import ast
import inspect
from pathlib import Path
from typing import Literal, get_args, get_origin

import fgrpo
from fgrpo.cli.main import COMMANDS
from fgrpo.study.settings import Design
from fgrpo.training.settings import TrainSettings

PROMISED = set((Path(__file__).parent / "interface.txt").read_text().splitlines())


def arguments(name, function):
    yield name
    for place, p in enumerate(inspect.signature(function).parameters.values()):
        where = "" if p.kind in (p.KEYWORD_ONLY, p.VAR_KEYWORD) else f" at {place}"
        default = "" if p.default in (p.empty, None) else f" = {p.default}"
        flag = name.startswith("fgrpo ") and not where
        yield f"{name} {'--' + p.name.replace('_', '-') if flag else p.name}{where}{default}"


def choices(annotation):
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for inner in get_args(annotation) for choice in choices(inner)]


def plug_ins():
    """Read from the source, because verl is in an environment of its own."""
    for path in (Path(fgrpo.__file__).parent / "integrations").glob("[!_]*.py"):
        for node in ast.parse(path.read_text()).body:
            members = [node, *node.body] if isinstance(node, ast.ClassDef) else [node]
            if getattr(node, "name", "_").startswith("_"):
                continue
            yield (owner := f"fgrpo.integrations.{path.stem}.{node.name}")
            for member in members:
                if isinstance(member, ast.AnnAssign):
                    yield f"{owner} {member.target.id}"
                elif isinstance(member, ast.FunctionDef) and (member is node or member.name == "__init__"):
                    yield from (f"{owner} {a.arg}" for a in member.args.args + member.args.kwonlyargs)


def offered():
    for name in fgrpo.__all__:
        thing = getattr(fgrpo, name)
        yield from [f"fgrpo.{name}"] if inspect.isclass(thing) else arguments(f"fgrpo.{name}", thing)
    for name, command in COMMANDS.items():
        yield from arguments(f"fgrpo {name}", command)
    for key, field in TrainSettings.model_fields.items():
        yield from (f"recipe {key}: {choice}" for choice in choices(field.annotation))
    yield from (f"study {key}" for key in Design.model_fields)
    yield from plug_ins()


def test_nothing_that_was_promised_is_gone():
    assert PROMISED - set(offered()) == set()


def test_whatever_is_public_is_written_down():
    assert set(offered()) - PROMISED == set()


if __name__ == "__main__":
    print("\n".join(line for line in dict.fromkeys(offered()) if line not in PROMISED))
