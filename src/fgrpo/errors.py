"""The errors that reach users as a message, not a traceback."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class FgrpoError(Exception):
    """The work cannot go on, for the reason in the message."""


class InputError(FgrpoError, ValueError):
    """A setting, file or argument is wrong."""


@contextmanager
def located(place: str) -> Iterator[None]:
    """Put the file and row in front of an `InputError` raised inside."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None


def suggestion(name: str, valid: Iterable[str]) -> str:
    """A sentence naming the valid name nearest to a mistyped one, or nothing."""
    nearest = get_close_matches(name, list(valid), n=1, cutoff=0.5)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def summarise(error: BaseException) -> str:
    """Somebody else's exception on one line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
