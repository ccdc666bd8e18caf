"""Detect an answer that only repeats the question. `17 * 6` equals 102, and RL would learn to exploit it."""

import math
import re
from collections import Counter

from fgrpo.verifiers.math.notation import tidy, without_units

_NUMBER = re.compile(r"\d+(?:\.\d+)?")
_FRACTION = re.compile(r"[-+]?\s*\d*\s*(?:\\frac\{-?(\d+)\}\{(\d+)\}|(?<!\d)(\d+) ?/ ?(\d+))")
_DIVIDED = r"/|\u00f7|\\div|\}\{|(?:divided )?by|over"
_DECIMAL = re.compile(r"[-+]?[\d,.]+\s*(?:[eE][-+]?\d+|\\(?:times|cdot)\s*10\^\{?-?\d+\}?|\\%)?")


def restates(given: str, gold: str, prompt: str) -> bool:
    """Return whether the gold is a plain number and the answer is arithmetic on the problem's numbers."""
    given, gold = (without_units(tidy(text).rpartition("=")[2].strip()) for text in (given, gold))
    if _worked_out(given) or not _worked_out(gold):
        return False
    if fraction := _FRACTION.fullmatch(given):
        # Any two small numbers are likely to occur in a problem, so it must ask for this very division.
        top, bottom = (part for part in fraction.groups() if part)
        return re.search(rf"(?<![\d.]){top}\s*(?:{_DIVIDED})\s*{bottom}(?!\d)", prompt) is not None
    operands = _numbers(given)
    if not operands or operands == _numbers(gold):
        return False
    # Adding 0 or multiplying by 1 still counts as repeating the question.
    others = Counter({number: count for number, count in operands.items() if number not in ("0", "1")})
    return (others if others.total() > 1 else operands) <= _numbers(prompt)


def _worked_out(text: str) -> bool:
    if fraction := _FRACTION.fullmatch(text):
        top, bottom = (int(part) for part in fraction.groups() if part)
        return math.gcd(top, bottom) == 1
    return _DECIMAL.fullmatch(text) is not None


def _numbers(text: str) -> Counter[str]:
    return Counter(_NUMBER.findall(re.sub(r"(?<=\d),(?=\d{3}\b)", "", text)))
