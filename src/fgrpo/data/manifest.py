"""A run's manifest has a short hash of each problem, to detect later changes and overlaps."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from typing import Any

from fgrpo.data.problem import Problem

MANIFEST = "manifest.jsonl"


def digest(value: Any) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def prompt_digests(problem: Problem) -> set[str]:
    """Return the digests by which a prompt is found in training data, under any prompt_template."""
    return {digest(problem.key), digest(problem.untemplated or problem.key)}


def content_digest(problem: Problem) -> str:
    """Every column is hashed, because a verifier may read any."""
    return digest((problem.prompt, problem.answer, json.dumps(problem.row, sort_keys=True, default=str)))


def entries(part: str, problems: Iterable[Problem]) -> list[dict[str, str]]:
    """Return a manifest row for each problem."""
    return [
        {
            "part": part,
            "id": f"{p.source}/{p.id}" if p.source else p.id,
            "key": digest(p.key),
            "content": content_digest(p),
            **({"untemplated": digest(p.untemplated)} if p.untemplated else {}),
        }
        for p in problems
    ]


def difference(before: Sequence[tuple[str, Any]], after: Sequence[tuple[str, Any]]) -> str | None:
    """Describe how two lists of (id, content) pairs differ, or return None if they are equal."""
    if list(before) == list(after):
        return None
    old, new = dict(before), dict(after)
    kinds = {
        "changed": [name for name in new if name in old and new[name] != old[name]],
        "added": [name for name in new if name not in old],
        "removed": [name for name in old if name not in new],
    }
    found = [f"{len(names)} {kind} (first: id {names[0]})" for kind, names in kinds.items() if names]
    return ", ".join(found) or "their order or repeats differ"
