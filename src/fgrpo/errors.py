"""The errors that reach users as a message, not a traceback."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_NO_MEMORY = re.compile(
    "out of memory|can(?:'t|not) allocate memory|not enough memory|bad_alloc", re.IGNORECASE
)


class FgrpoError(Exception):
    """The work cannot continue, for the reason in the message."""


class InputError(FgrpoError, ValueError):
    """A setting, file or argument is wrong."""


class Diverged(FgrpoError):
    """Numbers are no longer finite, so the weights may not be worth saving."""


class Collapsed(Diverged):
    """Training has made the model far worse than it was after `last_good_step`."""

    def __init__(self, message: str, last_good_step: int = 0) -> None:
        super().__init__(message)
        self.last_good_step = last_good_step


@contextmanager
def explain_out_of_memory(doing: str, advice: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError, OSError) as error:
        # On a CPU, torch raises a plain RuntimeError for this.
        if isinstance(error, MemoryError) or _NO_MEMORY.search(str(error)):
            raise FgrpoError(f"Out of memory while {doing}. {advice}") from None
        raise


@contextmanager
def error_location(place: str) -> Iterator[None]:
    """Prefix the message of any `InputError` raised in the block with `place`, such as a file and row."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None


def suggestion(name: str, valid: Iterable[str], cutoff: float = 0.5) -> str:
    """Return a sentence that suggests the valid name nearest to a mistyped one, or an empty string."""
    nearest = get_close_matches(name, list(valid), n=1, cutoff=cutoff)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def describe_error(error: BaseException) -> str:
    """Format a library's or the user's exception as one printable line."""
    return printable(f"{type(error).__name__}: {' '.join(str(error)[:4000].split())[:400]}")


def printable(text: str) -> str:
    """Escape control characters, so that text from files and models cannot control a terminal."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)
