"""The multiple-choice verifier, which extracts one letter from a completion."""

import re
from collections.abc import Sequence

from fgrpo.verifiers.gold import extract_gold
from fgrpo.verifiers.latex import last_box
from fgrpo.verifiers.reply import after_thinking, last_tagged
from fgrpo.verifiers.verdict import Attempt, Grader, Verdict

_FORMATTING = re.compile(r"\\(?:text\w*|math\w+)|[{}$*]|\\[()]")
_MARKER = re.compile(r"\b(?:answer|option|choice)\s{0,3}(?:is\b|:)[:\s]*(?:option\s)?", re.IGNORECASE)
# An "A" that opens a sentence is an article, and "A or B" does not choose an option.
_LETTER = re.compile(r"[(\[]?([A-J])(?:[)\].:]|(?=[ \t]*(?:$|\n|[,-]|because|since)))")
_ANOTHER = re.compile(r"\s*(?:,|/|or|and)\s*\(?[A-J]\b")


class ChoiceGrader(Grader):
    isolated = False
    checks_problems = True

    def read_gold(self, attempt: Attempt) -> str | None:
        return extract_gold(attempt.answer) or None

    def grade(self, attempts: Sequence[Attempt]) -> list[Verdict]:
        chosen = [(_chosen(attempt), _letter(attempt.answer or "")) for attempt in attempts]
        return [Verdict.binary(letter is not None and letter == gold, letter) for letter, gold in chosen]

    def unreadable(self, attempt: Attempt) -> bool:
        return _letter(attempt.answer or "") is None


def _chosen(attempt: Attempt) -> str | None:
    text = after_thinking(attempt.completion, attempt.thinking)
    for marked in (last_box(text), last_tagged(text)):
        if marked is not None:
            return _letter(marked)
    text = _FORMATTING.sub("", text[-2000:])
    stated = [letter for marker in _MARKER.finditer(text) if (letter := _letter(text[marker.end() :]))]
    if stated:
        return stated[-1]
    # A bare letter counts, but not the first line of a list of the options.
    return _letter(text) if attempt.finished and "\n" not in text.strip() else None


def _letter(text: str) -> str | None:
    text = _FORMATTING.sub("", text).strip()
    found = _LETTER.match(text.upper() if len(text) <= 3 else text)
    return found[1] if found and not _ANOTHER.match(text, found.end()) else None
