"""The 25 instruction types. Each takes the response, then its arguments under the data set's names."""

import json
import re
from collections.abc import Callable

from fgrpo.verifiers.ifeval.text import count_capital_words, count_sentences, in_language


def _meets(count: int, relation: str, bound: int) -> bool:
    return {"less than": count < bound, "at least": count >= bound}[relation]


def _occurrences(text: str, word: str) -> int:
    return text.lower().count(word.strip().lower())


def _pieces(text: str, divider: str) -> list[str] | None:
    """Return the stripped parts between dividers, or None if one in the middle is empty."""
    parts = [part.strip() for part in text.split(divider)]
    return [part for part in parts if part] if all(parts[1:-1]) else None


def _two_responses(text: str) -> bool:
    parts = _pieces(text, "******") or []
    return len(parts) == len(set(parts)) == 2


def _paragraph_opens_with(text: str, num_paragraphs: int, nth_paragraph: int, first_word: str) -> bool:
    paragraphs = [paragraph.split() for paragraph in text.split("\n\n")]
    if not nth_paragraph <= sum(map(bool, paragraphs)) == num_paragraphs:
        return False
    words = paragraphs[int(nth_paragraph) - 1]
    return bool(words) and re.split("[.,?!'\"]", words[0].lstrip("'\""))[0].lower() == first_word.lower()


def _postscript(text: str, postscript_marker: str) -> bool:
    spaced = re.sub(r"\\\.(?=.)", r"\\.\\s?", re.escape(postscript_marker.strip()))  # "P. S." counts too
    return re.search(spaced, text, re.IGNORECASE) is not None


def _bullets(text: str, num_bullets: int) -> bool:
    return sum(re.match(r"\s*(?:-|\*(?!\*))", line) is not None for line in text.split("\n")) == num_bullets


def _highlights(text: str, num_highlights: int) -> bool:
    spans = [span for stars in (r"\*", r"\*\*") for span in re.findall(rf"{stars}([^\n*]*){stars}", text)]
    return sum(bool(span.strip()) for span in spans) >= num_highlights


def _sections(text: str, section_spliter: str, num_sections: int) -> bool:
    return len(re.findall(re.escape(section_spliter.strip()) + r"\s?\d+", text)) >= num_sections


def _title(text: str) -> bool:
    inside = (line.partition("<<")[2].rpartition(">>")[0] for line in text.split("\n"))
    return any(title.lstrip("<").rstrip(">").strip() for title in inside)


def _json(text: str) -> bool:
    try:
        json.loads(re.sub(r"\A```(?:json)?|```\Z", "", text.strip(), flags=re.IGNORECASE))
    except (ValueError, RecursionError):
        return False
    return True


def _without(text: str, forbidden_words: list[str]) -> bool:
    return not any(re.search(rf"\b{re.escape(word)}\b", text, re.IGNORECASE) for word in forbidden_words)


INSTRUCTIONS: dict[str, Callable[..., bool]] = {
    "change_case:capital_word_frequency": lambda text, capital_relation, capital_frequency: _meets(
        count_capital_words(text), capital_relation, capital_frequency
    ),
    "change_case:english_capital": lambda text: text.isupper() and in_language(text, "en"),
    "change_case:english_lowercase": lambda text: text.islower() and in_language(text, "en"),
    "combination:repeat_prompt": lambda text, prompt_to_repeat: (
        text.strip().lower().startswith(prompt_to_repeat.strip().lower())
    ),
    "combination:two_responses": _two_responses,
    "detectable_content:number_placeholders": lambda text, num_placeholders: (
        len(re.findall(r"\[[^\]\n]*\]", text)) >= num_placeholders
    ),
    "detectable_content:postscript": _postscript,
    "detectable_format:constrained_response": lambda text: any(
        f"My answer is {word}." in text for word in ("yes", "no", "maybe")
    ),
    "detectable_format:json_format": _json,
    "detectable_format:multiple_sections": _sections,
    "detectable_format:number_bullet_lists": _bullets,
    "detectable_format:number_highlighted_sections": _highlights,
    "detectable_format:title": _title,
    "keywords:existence": lambda text, keywords: all(_occurrences(text, word) for word in keywords),
    "keywords:forbidden_words": _without,
    "keywords:frequency": lambda text, keyword, relation, frequency: _meets(
        _occurrences(text, keyword), relation, frequency
    ),
    # The original draws a random letter in place of "#" and "!". Here the stated character is counted.
    "keywords:letter_frequency": lambda text, letter, let_relation, let_frequency: _meets(
        _occurrences(text, letter), let_relation, let_frequency
    ),
    "language:response_language": in_language,
    "length_constraints:nth_paragraph_first_word": _paragraph_opens_with,
    "length_constraints:number_paragraphs": lambda text, num_paragraphs: (
        len(_pieces(text, "***") or []) == num_paragraphs
    ),
    "length_constraints:number_sentences": lambda text, relation, num_sentences: _meets(
        count_sentences(text), relation, num_sentences
    ),
    "length_constraints:number_words": lambda text, relation, num_words: _meets(
        len(re.findall(r"\w+", text)), relation, num_words
    ),
    "punctuation:no_comma": lambda text: "," not in text,
    "startend:end_checker": lambda text, end_phrase: (
        text.strip().strip('"').lower().endswith(end_phrase.strip().lower())
    ),
    "startend:quotation": lambda text: re.fullmatch(r'".*"', text.strip(), re.DOTALL) is not None,
}
