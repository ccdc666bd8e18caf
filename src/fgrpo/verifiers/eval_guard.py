"""Some third-party verifiers call `eval` on model output. This guard allows only arithmetic there.

Python reports each `eval` and `exec` to an audit hook before it runs. That also covers calls made through
sympy's parser, and verifiers that we have not read.
"""

import dis
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import CodeType
from typing import Any

# The names that sympy's parser emits, and math functions. It turns any other name into a harmless Symbol.
_NAMES = frozenset(
    """Integer Float Rational Symbol Function Add Mul Pow Abs abs min max round pi E I oo sqrt exp log ln
    factorial sin cos tan cot sec csc asin acos atan sinh cosh tanh""".split()  # noqa: SIM905
)
_FORBIDDEN_OPCODES = re.compile("ATTR|METHOD|IMPORT|STORE|DELETE|MAKE_FUNCTION|FORMAT|BUILD_CLASS")
_watched: list[str] = []  # for all threads, since a verifier may evaluate in one of its own


@contextmanager
def only_arithmetic(folder: Path | None = None) -> Iterator[None]:
    """In this block, sympy's parser and the code under `folder` may evaluate only arithmetic."""
    _install()
    _watched.append(name := str(folder or ""))
    try:
        yield
    finally:
        _watched.remove(name)


@cache
def _install() -> None:
    sys.addaudithook(_audit)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event != "exec" or not _watched:
        return
    caller, code = sys._getframe(1).f_code, arguments[0]
    watched = caller.co_name == "eval_expr" or caller.co_filename.startswith(tuple(filter(None, _watched)))
    if watched and not _is_arithmetic(code):
        raise ValueError("the verifier tried to run text as Python, which was refused")


def _is_arithmetic(code: CodeType) -> bool:
    """String constants are safe: if a sympy function parses one, the hook sees that code too."""
    names = [name for name in code.co_names if name not in _NAMES and len(name) > 1]  # a letter is a variable
    return not names and not any(
        _FORBIDDEN_OPCODES.search(step.opname) for step in dis.get_instructions(code)
    )
