"""Extract one final answer from a completion. The gold is not used, so hedging earns no reward."""

import re

from fgrpo.verifiers.latex import last_box
from fgrpo.verifiers.reply import after_thinking, last_tagged

_WINDOW = 2000  # characters searched for an unboxed answer, which bounds the regexes' work
_MARKER = re.compile(
    r"(?:\banswers?\**[ \t]{0,3}(?:is\b|are\b|:|=)|####(?=[ \t]*[-$\\\d])(?![ \t]*\d+[.)] +\w))[:*\s]*",
    re.IGNORECASE,
)
_SENTENCE_END = re.compile(r"\n|[.!](?=\**\s)(?<!\d!)")
_CHOICE = re.compile(r"\(?([A-J])\)")
_BRACED_TEXT = re.compile(r"\\(?:text\w*|math\w+|begin|end)\{[^{}]*\}")
_PROSE = re.compile(
    r"(?<![\\A-Za-z\d{])(?!(?:and|or|pi|sqrt|sin|cos|tan|log|ln|million|billion|thousand)\b)[A-Za-z]{2,}"
)
_FORMULA = re.compile(r"\$\$?[^$]+\$|\\\(.+?\\\)|\\\[.+?\\\]", re.DOTALL)
_NUMBER = re.compile(
    r"(?:(?<![\w)])[-\u2212]\$?)?(?:\d+ \d+(?=/\d)|\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?"
    r"(?:[eE][-+]?\d+|/\d+|:\d\d)?(?: (?:million|billion|thousand)\b)?"
)
_LIST = re.compile(r"\d+[.)] +\S")
_OPERATION = re.compile(r"(?:times|plus|minus|multiplied|divided|over|squared|cubed)\b")
_DENIAL = re.compile(r"(?:\bnot|n't|\bthan|\bat (?:least|most))[\s$*]*$")
_UNIT_POWER = re.compile(r"(?<=\d )((?:[ckm]?m|ft|in|units?)(?:/s)?)\^\{?[23]\}?")


def final_answer(completion: str, finished: bool = True, thinking: bool = False) -> str | None:
    """Return the first found of: the last box, an <answer> tag, what follows "answer is", the last number."""
    text = after_thinking(completion, thinking)
    if (box := last_box(text)) is not None:
        return box or None
    text = text[-_WINDOW:]
    if (tagged := last_tagged(text)) is not None:
        text, finished = f"answer: {tagged}", True
    markers = list(_MARKER.finditer(text))
    rest = text[markers[-1].end() :] if markers else text.strip()
    sentence, *more = _SENTENCE_END.split(rest, maxsplit=1)
    # In a sentence that was cut off, 1 might have become 12.
    listing = markers and "\n" in markers[-1][0] and _LIST.match(rest)
    if markers and not listing and (finished or more) and (stated := _stated(sentence)):
        return stated
    if not finished:
        return None
    if not markers and not more and _prose_start(sentence) == len(sentence):
        return sentence or None  # nothing but a formula
    return (
        _last_number(rest)
        or (sentence if markers or not more else None)
        or (None if rest else _last_number(text))
    )


def _stated(sentence: str) -> str | None:
    """Return the formula or option letter that a sentence starts with."""
    if choice := _CHOICE.match(sentence):
        return choice[1]
    formula = _FORMULA.match(sentence)
    end = _prose_start(sentence)
    if formula and end < formula.end() and not formula[0][-2].isspace():
        return formula[0]  # letters that multiply, as in $ab + c$
    if _OPERATION.match(sentence, end):
        return None  # "17 times 6, which is..." does not start with the result
    lead = re.sub(r" \([^)\]]*$", "", sentence[:end]).rstrip(" ,;:(*/")  # drops an unclosed parenthesis
    return lead if end == len(sentence) or re.search(r"[\d\\$]", lead) else None


def _prose_start(text: str) -> int:
    word = _PROSE.search(_BRACED_TEXT.sub(lambda braced: " " * len(braced[0]), text))
    return word.start() if word else len(text)


def _last_number(text: str) -> str | None:
    """Return the last number, or the formula that contains it, such as 6\\sqrt{3} instead of 3."""
    text = _UNIT_POWER.sub(r"\1", text)
    numbers = list(_NUMBER.finditer(text))
    if not numbers or _DENIAL.search(text, 0, numbers[-1].start()):
        return None
    last = numbers[-1]
    for part in (*_FORMULA.finditer(text), *re.finditer(r"\S+", text)):
        formula = re.search(r"[\\^\u221a\u03c0]|sqrt|pi\b", part[0]) and _prose_start(part[0]) == len(part[0])
        if formula and part.start() < last.end() <= part.end():
            return part[0].rstrip(",;")
    return last[0]
