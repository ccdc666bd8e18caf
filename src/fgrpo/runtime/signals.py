"""SIGINT and SIGTERM raise an exception at once, except inside a block that must not be left half done."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Terminated(KeyboardInterrupt):
    """Raised on SIGTERM, so that work is saved as it is on Ctrl-C."""


@contextmanager
def handle_sigterm() -> Iterator[None]:
    """Turn SIGTERM into `Terminated`, unless the calling program has its own handler."""

    def terminate(*_: Any) -> None:
        # A scheduler and a launcher may each send one, and the second must not interrupt the save.
        if not isinstance(sys.exception(), Terminated):
            raise Terminated

    with _handling(terminate, *[signal.SIGTERM] * (signal.getsignal(signal.SIGTERM) is signal.SIG_DFL)):
        yield


@contextmanager
def defer_signals() -> Iterator[None]:
    """Defer both signals until the block ends. A second Ctrl-C takes effect at once."""
    held: list[int] = []

    def hold(number: int, _: Any) -> None:
        if number == signal.SIGINT and number in held:
            held.clear()
            raise KeyboardInterrupt
        held.append(number)

    try:
        with _handling(hold, *(number for number in SIGNALS if callable(signal.getsignal(number)))):
            yield
    finally:
        for number in held:
            signal.raise_signal(number)


@contextmanager
def _handling(handler: Callable[[int, Any], None], *numbers: int) -> Iterator[None]:
    main = threading.current_thread() is threading.main_thread()  # only it can set handlers
    before = {number: signal.signal(number, handler) for number in numbers if main}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)
