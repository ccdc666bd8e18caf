"""Count sentences and words and detect languages, deterministically and without downloads."""

import re
from functools import cache
from typing import Any

_SENTENCE_END = re.compile(r"(?<!\S)(\S*?)([.!?]+)[\"'\u201d\u2019)\]*]*(?=\s+(\S))")
_ABBREVIATION = re.compile(
    r"\W*(?:mrs?|ms|dr|prof|st|jr|sr|vs|inc|ltd|co|corp|[a-z](?:\.[a-z])*)", re.IGNORECASE
)
# Split as the Penn Treebank does, which makes DON'T and I'M two words each.
_WORD = re.compile(r"\w+?(?=n't\b)|n't\b|'(?:s|m|d|re|ve|ll)\b|\w+(?:[-./\u2019]\w+)*", re.IGNORECASE)


def count_sentences(text: str) -> int:
    def ends_one(word: str, mark: str, following: str) -> bool:
        if mark != ".":
            return not mark.startswith("..")
        return not (_ABBREVIATION.fullmatch(word) or (word.isdecimal() and following.islower()))

    return bool(text.strip()) + sum(ends_one(*found.groups()) for found in _SENTENCE_END.finditer(text))


def count_capital_words(text: str) -> int:
    return sum(word.isupper() for word in _WORD.findall(text))


def in_language(text: str, language: str) -> bool:
    """Text without any letters passes, as in the benchmark's own checker."""
    from langdetect import LangDetectException

    detector = _detectors().create()
    detector.append(text)
    try:
        return detector.detect() == language
    except LangDetectException:
        return True


@cache
def _detectors() -> Any:
    from langdetect.detector_factory import PROFILES_DIRECTORY, DetectorFactory

    factory = DetectorFactory()
    factory.load_profile(PROFILES_DIRECTORY)
    factory.set_seed(0)  # it samples n-grams at random
    return factory
