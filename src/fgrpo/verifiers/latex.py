r"""Find `\boxed{...}` in gold solutions and completions."""

import re

_BOX = re.compile(r"\\(?:boxed|fbox)(?![A-Za-z])\s*")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_JOINT = re.compile(r"[$ ]{0,4}(?:,|,? ?(?:and|or)|\\text\{ ?(?:and|or) ?\})[$ ]{0,4}")
_MAX_JOINED = 16
_UNBRACED = re.compile(r"[^\s$]*")


def last_box(text: str) -> str | None:
    """Return the content of the last box, None if there is no box, or "" if it is never closed.

    Boxes joined only by commas, "and" or "or" are one answer, a list.
    """
    contents: list[str] = []
    following = len(text)
    for box in reversed(list(_BOX.finditer(text))[-_MAX_JOINED:]):
        start = box.end()
        if not text.startswith("{", start):
            return ", ".join(contents) or _UNBRACED.findall(text, start)[0]  # as in `\boxed 9`
        end = closing_brace(text, start)
        if end is None or (contents and not _JOINT.fullmatch(text, end + 1, following)):
            return ", ".join(contents)
        contents = list(dict.fromkeys([text[start + 1 : end], *contents]))
        following = box.start()
    return ", ".join(contents) if contents else None


def closing_brace(text: str, start: int) -> int | None:
    """Return the index of the brace that closes the one at `start`."""
    depth = 0
    for mark in _BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(mark[0], 0)
        if depth == 0:
            return mark.start()
    return None
