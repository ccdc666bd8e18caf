"""A problem as an evaluation's problems.jsonl keeps it: the user's own columns, and how they were read."""

import json
from collections.abc import Collection, Mapping
from typing import Any

from fgrpo.data.problem import Problem
from fgrpo.errors import InputError

READ_AS = "read_as"
# The columns that an evaluation writes itself. The user's columns of these names are kept in `read_as`.
_OWN = {
    "benchmark",
    "problem_id",
    "key",
    "prompt",
    "answer",
    "messages",
    "solutions",
    "success",
    "lower_bound",
    "temperatures",
    READ_AS,
}
_KINDS: dict[str, Any] = {
    "verifier": str,
    "tolerance": float | int,
    "absolute_tolerance": float | int,
    "template": str,
    "raw_answer": object,
    "templated": bool,
    "untemplated": str,
    "tools": list,
    "fault": str,
}


def user_columns(problem: Problem) -> dict[str, Any]:
    """Return the part of a stored row from which `restore_problem` makes the same problem again."""
    blank = Problem("", "", None)
    fields = {name: value for name in _KINDS if (value := getattr(problem, name)) != getattr(blank, name)}
    own = {"prompt": problem.prompt, "answer": problem.answer}
    same = [name for name in own if name in problem.row and problem.row[name] == own[name]]
    shadowed = {name: value for name, value in problem.row.items() if name in _OWN and name not in same}
    fields |= {name: value for name, value in {"same": same, "shadowed": shadowed}.items() if value}
    # These belong to one model or one command, so they are not restored.
    fields |= {name: value for name in ("trained_on", "source") if (value := getattr(problem, name))}
    row = {name: value for name, value in problem.row.items() if name not in _OWN}
    return json.loads(json.dumps({**row, READ_AS: fields}, default=str, skipkeys=True))


def is_stored_problem(row: Mapping[str, Any]) -> bool:
    return isinstance(row.get(READ_AS), Mapping) and {"problem_id", "prompt", "answer"} <= set(row)


def restore_problem(row: Mapping[str, Any], verifiers: Collection[str]) -> Problem:
    """`verifiers` are the names that a file may choose."""
    read_as = row[READ_AS]
    fields = {name: read_as[name] for name in _KINDS if name in read_as}
    for name, kind in (_KINDS | {"same": list, "shadowed": Mapping}).items():
        if name in read_as and not isinstance(read_as[name], kind):
            raise InputError(f"its {READ_AS}.{name} is damaged.")
    if fields.get("verifier") not in verifiers:
        fields.pop("verifier", None)
    columns = {
        name: value for name, value in row.items() if name not in _OWN or name in read_as.get("same", ())
    }
    return Problem(
        str(row["problem_id"]), row["prompt"], row["answer"], columns | read_as.get("shadowed", {}), **fields
    )


def stored_fault(row: Mapping[str, Any]) -> str | None:
    """Return why a stored problem is left out, if it is."""
    return row.get(READ_AS, {}).get("fault")
