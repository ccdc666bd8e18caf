"""Run a grader's methods in worker processes, which are killed and replaced when one overruns."""

import os
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from loky.backend import get_context
from pebble import ProcessExpired, ProcessPool

from fgrpo.errors import summarise
from fgrpo.verifiers.verdict import Grader


class GraderFailure(Exception):
    """The grader raised, overran or died."""


class Workers:
    def __init__(self, build: Callable[[], Grader], count: int) -> None:
        # `spawn` would run the user's script again in each worker, and `fork` is unsafe under torch.
        self._pool = ProcessPool(
            count, initializer=_start, initargs=(build, os.getpid()), context=get_context("loky")
        )

    def submit(self, method: str, argument: Any, seconds: float) -> Callable[[], Any]:
        """Start a call. The function returned waits for its result, or raises `GraderFailure`."""
        future: Future[Any] = self._pool.schedule(_work, (method, argument), timeout=seconds)

        def result() -> Any:
            try:
                return future.result()
            except TimeoutError:
                raise GraderFailure(f"no result within {seconds:g} s") from None
            except ProcessExpired as error:
                raise GraderFailure(f"its process died with status {error.exitcode}") from None

        return result

    def close(self) -> None:
        self._pool.stop()
        self._pool.join()


class InProcess:
    """The same interface with no workers, and so no deadline."""

    def __init__(self, grader: Grader) -> None:
        self._grader = grader
        grader.warm_up()

    def submit(self, method: str, argument: Any, seconds: float) -> Callable[[], Any]:
        return lambda: _call(self._grader, method, argument)

    def close(self) -> None:
        """There is nothing to stop."""


_grader: Grader | GraderFailure  # set in each worker


def _start(build: Callable[[], Grader], parent: int) -> None:
    global _grader
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the trainer's to handle
    os.dup2(2, 1)  # what a user's function prints must not mix with results
    threading.Thread(target=_leave_with, args=(parent,), daemon=True).start()
    try:
        _grader = build()
        _grader.warm_up()
    except Exception as error:  # pebble would restart the worker for ever
        _grader = GraderFailure(summarise(error))


def _leave_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def _work(method: str, argument: Any) -> Any:
    if isinstance(_grader, GraderFailure):
        raise _grader
    return _call(_grader, method, argument)


def _call(grader: Grader, method: str, argument: Any) -> Any:
    try:
        return getattr(grader, method)(argument)
    except (Exception, SystemExit) as error:
        raise GraderFailure(summarise(error)) from None
