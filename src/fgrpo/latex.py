r"""Finding `\boxed{...}`, which both gold solutions and completions use."""

import re

_BOX = re.compile(r"\\(?:boxed|fbox)(?![A-Za-z])\s*")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_UNBRACED = re.compile(r"[^\s$]*")


def last_box(text: str) -> str | None:
    """The content of the last box: None if there is no box, and empty if it is never closed."""
    boxes = list(_BOX.finditer(text))
    if not boxes:
        return None
    start = boxes[-1].end()
    if not text.startswith("{", start):
        return _UNBRACED.findall(text, start)[0]  # as in `\boxed 9`
    end = closing_brace(text, start)
    return "" if end is None else text[start + 1 : end]


def closing_brace(text: str, start: int) -> int | None:
    """Where the brace at `start` closes."""
    depth = 0
    for mark in _BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(mark[0], 0)
        if depth == 0:
            return mark.start()
    return None
