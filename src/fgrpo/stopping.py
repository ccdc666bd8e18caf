"""How a process ends: SIGINT and SIGTERM raise at once, except where that would tear something."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Terminated(KeyboardInterrupt):
    """SIGTERM, which unwinds and saves as Ctrl-C does."""


@contextmanager
def stoppable() -> Iterator[None]:
    """Turn SIGTERM into `Terminated`, unless the program around us handles it."""

    def terminate(*_: Any) -> None:
        # A scheduler and a launcher may each send one, and the second must not cut the saving short.
        if not isinstance(sys.exception(), Terminated):
            raise Terminated

    with _handling(terminate, *[signal.SIGTERM] * (signal.getsignal(signal.SIGTERM) is signal.SIG_DFL)):
        yield


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold both signals until the block ends. A second Ctrl-C does not wait."""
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


def follow(parent: int) -> None:
    """In a worker: leave Ctrl-C to the parent, and end when it does, however it does."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.1)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.dup2(2, 1)  # what a user's function prints must not mix with results
    threading.Thread(target=watch, daemon=True).start()


@contextmanager
def _handling(handler: Callable[[int, Any], None], *numbers: int) -> Iterator[None]:
    main = threading.current_thread() is threading.main_thread()  # no other thread gets signals
    before = {number: signal.signal(number, handler) for number in numbers if main}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)
