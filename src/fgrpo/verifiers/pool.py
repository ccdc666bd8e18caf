"""Run a grader's methods in worker processes, which are killed and replaced when one overruns."""

import faulthandler
import os
import re
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from loky.backend import get_context
from pebble import ProcessExpired, ProcessPool

from fgrpo.errors import summarise
from fgrpo.stopping import follow
from fgrpo.verifiers.verdict import Grader


class GraderFailure(Exception):
    """The grader raised, overran or died."""


class Workers:
    def __init__(self, build: Callable[[], Grader], count: int, gigabytes: float) -> None:
        # `spawn` would run the user's script again in each worker, and `fork` is unsafe under torch.
        self._pool = ProcessPool(
            count, initializer=_start, initargs=(build, os.getpid(), gigabytes), context=get_context("loky")
        )

    def submit(self, method: str, argument: Any, seconds: float) -> Callable[[], Any]:
        """Start a call. The function returned waits for its result, or raises `GraderFailure`."""
        future: Future[Any] = self._pool.schedule(_work, (method, argument, seconds), timeout=seconds)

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


def _start(build: Callable[[], Grader], parent: int, gigabytes: float) -> None:
    global _grader
    follow(parent)
    try:
        _grader = build()
        _grader.warm_up()
        _cap_memory(gigabytes)
    except Exception as error:  # pebble would restart the worker for ever
        _grader = GraderFailure(summarise(error))


def _cap_memory(gigabytes: float) -> None:
    if gigabytes and (status := Path("/proc/self/status")).exists():
        import resource

        used = re.search(r"VmData:\s*(\d+)", status.read_text())
        limit = 1024 * int(used[1] if used else 0) + int(gigabytes * 1e9)
        soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
        if soft == resource.RLIM_INFINITY or limit < soft:
            resource.setrlimit(resource.RLIMIT_DATA, (limit, hard))


def _work(method: str, argument: Any, seconds: float) -> Any:
    if isinstance(_grader, GraderFailure):
        raise _grader
    # Deep in a huge power no Python thread runs, so a worker whose parent was killed needs this watchdog.
    with Path(os.devnull).open("w") as nowhere:
        faulthandler.dump_traceback_later(min(seconds + 2, 1e6), exit=True, file=nowhere)
        try:
            return _call(_grader, method, argument)
        finally:
            faulthandler.cancel_dump_traceback_later()


def _call(grader: Grader, method: str, argument: Any) -> Any:
    try:
        return getattr(grader, method)(argument)
    except (Exception, SystemExit) as error:
        raise GraderFailure(summarise(error)) from None
