"""Rewrite the many spellings of an answer into one, without changing what it says."""

import re
from fractions import Fraction

_SYMBOLS = str.maketrans(
    {
        "\u2212": "-",
        "\u2013": "-",
        "\u00d7": r"\times ",
        "\u00b7": r"\cdot ",
        "\u00f7": r"\div ",
        "\u00b1": r"\pm ",
        "\u00b0": r"^\circ ",
        "\u00b2": "^2",
        "\u00b3": "^3",
        "\u03c0": r"\pi ",
        "\u221a": r"\sqrt",
        "\u221e": r"\infty ",
        "\u222a": r"\cup ",
        "\u2264": r"\le ",
        "\u2265": r"\ge ",
        "\u2248": r"\approx ",
        "\u20ac": "",
        "\u00a3": "",
    }
)
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"(?<=\d)(?:,\\!\s*|\{,\}|\\,| )(?=\d{3}(?!\d))", ""),  # thousands separators that cannot be lists
        (r"\$\s*,\s*\$", ", "),
        (r"\\?\$|(?<!\\)\\[()\[\]]|\\(?:left|right|[bB]igg?[lr]?|displaystyle)(?![A-Za-z])|\\!", ""),
        (r"(?<!\\)\\[,;: ]|~|\\q?quad|\s+", " "),
        (r"\\[dtc]frac", r"\\frac"),
        (r"\\(le|ge)qslant", r"\\\1"),
        (r"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|it|bf)|mbox)\s*\{", r"\\text{"),
        (r"\\text\{\s*([,;]?)\s*\}", r"\1 "),
        (r"\\text\{([deiT])\}", r" \1"),  # upright constants and differentials
        (r",?\s*(?:\\text\{,?\s*(?:and|or)\s*\}|(?<![A-Za-z\\])(?:and|or)(?![A-Za-z]))", ", "),
        (r"\\langle", "("),
        (r"\\rangle", ")"),
        (r"\^\s*(?:\\circ|\{\s*\\circ\s*\})|\\degree", r"^\\circ "),
        (r"\\?%|(?:\\text\{\s*)?\bpercent\b\}?", r"\\%"),
        (r"(?<![A-Za-z\\])(sqrt|pi)(?![A-Za-z])", r"\\\1"),
        (r"\\sqrt\s*\(([^()]*)\)", r"\\sqrt{\1}"),
        (r"\\sqrt\s*(\d+(?:\.\d+)?|[A-Za-z])", r"\\sqrt{\1}"),
        (r"\\frac\s*(\w|\\[A-Za-z]+)", r"\\frac{\1}"),
        (r"\\frac\s*(\{(?:[^{}]|\{[^{}]*\})*\})\s*(\w|\\[A-Za-z]+)", r"\\frac\1{\2}"),
        (r"(?<=\d)(?:\^\{(?:\\text\{)?(?:st|nd|rd|th)\}?\}|(?:st|nd|rd|th)\b)", ""),
        (r"(?<![\d.])(\d+) +(\d+)/(\d+)", r"\1\\frac{\2}{\3}"),
        (r"(?<=\d) *x *(?=10\^)", r"\\times "),
        (r"\^\s*(-\d+)", r"^{\1}"),
        (r"^[\s*]+|[\s*.]+$", ""),
        (r"(?<=[\w)])\*\*(?=[\w(])", "^"),
    ]
]
_SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_SCALE = re.compile(rf"(?<=[\d}}])\s*(\\text\{{)?\s*({'|'.join(_SCALES)})\b")
_POWER = r"(?:\^(?:\d|\{-?\d\}))?"
# Text with a digit or a word such as "not" says something about the value, so it is not a unit.
_UNIT = re.compile(
    rf"(?<=[\w)}}\] ])(?:\s*(?:/|\\cdot|\\mu)?\s*"
    rf"\\text\{{(?![^{{}}]*\b(?:not|if|than|least|most)\b)(?:[A-Za-z./() ]|\^-?\d)*\}}{_POWER})+$"
    rf"|(?<=[\d}}]) +(?!(?:not|sin|cos|tan|log)\b)(?:(?:square|cubic) )?"
    rf"(?:[A-Za-z]{{3,}}|[ckm]m|[km]g|ml|ft|in|hr)(?:/[a-z]+)?{_POWER}$"
)
_CLOCK = re.compile(r"0?(\d{1,2}:[0-5]\d)\s*(?:\\text\{)?\s*(?:([ap])\.?m\.?)?\s*\}?", re.IGNORECASE)
_BASE = re.compile(r"([0-9][0-9A-F.]*)_\{?\(?(\d+)\)?\}?")
_SCIENTIFIC = re.compile(r"(?<![\w.])(\d+\.?\d*)[eE]([-+]?\d+)(?![\w.])")
_MIXED = re.compile(r"(?<![\d.^_])(\d+)\s*(\\frac\{\d+\}\{\d+\})")
_SHORT_UNIT = re.compile(
    r"(?<=[\d}])(?:\s+[msghLNJVWK]|\s*(?:[ckm]m|[km]g|\\Omega))(?:/[a-z]{1,3})?(?:\^\{?\d\}?)?$"
)
_OPTION = re.compile(r"(?:\\text\{\s*)?\(([A-E])\)\s*\}?\s*([\d\\-].*)")
_REPEATING = re.compile(r"(\d*)\.(\d*)\\overline\{(\d+)\}")


def tidy(text: str) -> str:
    text = text.translate(_SYMBOLS)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return text


def without_units(text: str) -> str:
    text = _SCALE.sub(lambda m: rf"\times 10^{{{_SCALES[m[2]]}}}{m[1] or ''}", text)
    text = _UNIT.sub("", text).strip()
    return text.removesuffix(r"^\circ").strip()


def without_short_unit(text: str) -> str:
    """Strip a short unit. Use it only if the gold is a number, since the m of `6 m` may be a variable."""
    return _SHORT_UNIT.sub("", text)


def option_and_value(text: str) -> tuple[str, str] | None:
    """Split an answer such as `(B) 18` into its letter and its value."""
    found = _OPTION.fullmatch(tidy(text))
    return (found[1], found[2]) if found else None


def numeral(text: str) -> tuple[str, str] | None:
    """Split a clock time or a number in a base into digits and qualifier. The parser would misread both."""
    found = _CLOCK.fullmatch(text) or _BASE.fullmatch(text)
    return (found[1], (found[2] or "").lower()) if found else None


def for_parser(text: str) -> str:
    """Respell what the LaTeX parser would round, misread or refuse."""
    text = _SCIENTIFIC.sub(r"(\1 \\times 10^{\2})", text)
    text = _MIXED.sub(r"(\1+\2)", text)
    text = _REPEATING.sub(_repeating_as_sum, text)
    text = re.sub(r"\d*\.\d+|\d+\.", lambda decimal: _as_fraction(Fraction(decimal[0])), text)
    text = re.sub(r"(?<![A-Za-z\\])E(?=_)", r"\\Xi", text)  # the parser reads any E as Euler's number
    return text.replace(r"\odot", "o")


def _as_fraction(value: Fraction) -> str:
    return str(value) if value.denominator == 1 else rf"(\frac{{{value.numerator}}}{{{value.denominator}}})"


def _repeating_as_sum(found: re.Match[str]) -> str:
    whole, fixed, period = found.groups()
    return rf"({whole or 0}.{fixed or 0}+\frac{{{int(period)}}}{{{'9' * len(period)}{'0' * len(fixed)}}})"
