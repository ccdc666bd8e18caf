"""Convert one LaTeX value to sympy with math-verify's parser."""

import re
from fractions import Fraction
from typing import Any

import sympy
from latex2sympy2_extended import NormalizationConfig, normalize_latex
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, _Latex2Sympy

from fgrpo.verifiers.math.notation import for_parser

_DECIMAL = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,3})?")


class _Converter(_Latex2Sympy):
    def convert_postfix_list(self, arr: list[Any], i: int = 0) -> Any:
        # The original adds any rational to an integer before it, whatever its settings, so 2(3) is 5.
        # `for_parser` has already spelled out the true mixed numbers.
        if i < len(arr) - 1 and isinstance(first := self.convert_postfix(arr[i]), sympy.Integer):
            return first * self.convert_postfix_list(arr, i + 1)
        return super().convert_postfix_list(arr, i)


def parse(text: str) -> Any:
    """Decimals become the exact fractions that they spell."""
    if _DECIMAL.fullmatch(text):
        return sympy.Rational(Fraction(text))
    if re.search(r"(?<![\^_])\d +\d", text):
        raise ValueError("two numbers side by side")
    converter = _Converter(config=ConversionConfig(lowercase_symbols=False))
    parsed = converter.parse(normalize_latex(for_parser(text), NormalizationConfig()))
    # To sympy, v does not depend on t, so dv/dt would be 0 and all its multiples equal.
    return parsed.xreplace({rate: sympy.Symbol(str(rate)) for rate in parsed.atoms(sympy.Derivative)})
