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
    """The work cannot go on, for the reason in the message."""


class InputError(FgrpoError, ValueError):
    """A setting, file or argument is wrong."""


class Diverged(FgrpoError):
    """Numbers are no longer finite, so the weights may not be worth saving."""


@contextmanager
def needing_memory(doing: str, advice: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError, OSError) as error:
        # On a CPU, torch has no class of its own for this.
        if isinstance(error, MemoryError) or _NO_MEMORY.search(str(error)):
            raise FgrpoError(f"Out of memory while {doing}. {advice}") from None
        raise


@contextmanager
def located(place: str) -> Iterator[None]:
    """Put the file and row in front of an `InputError` raised inside."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None


def suggestion(name: str, valid: Iterable[str], cutoff: float = 0.5) -> str:
    """A sentence naming the valid name nearest to a mistyped one, or nothing."""
    nearest = get_close_matches(name, list(valid), n=1, cutoff=cutoff)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def summarise(error: BaseException) -> str:
    """Somebody else's exception on one line."""
    return printable(f"{type(error).__name__}: {' '.join(str(error)[:4000].split())[:400]}")


def printable(text: str) -> str:
    """Text from files and models must not act on a terminal."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)
