"""Run the user's `async` verifiers and rewards, many calls at once, as TRL does."""

import asyncio
import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from functools import cache
from typing import Any

from fgrpo.errors import describe_error
from fgrpo.verifiers.custom import CustomGrader
from fgrpo.verifiers.settings import WALL_CLOCK_FACTOR
from fgrpo.verifiers.verdict import TIMED_OUT, Attempt, Verdict
from fgrpo.verifiers.workers import GraderFailure


@cache
def _loop(process: int) -> asyncio.AbstractEventLoop:
    """One lasting loop for each process, because an HTTP client stays bound to the first that used it."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


class InEventLoop:
    """It has the interface of `InWorkers`. A call's time starts when its turn comes."""

    def __init__(self, grader: CustomGrader, concurrency: int) -> None:
        self._grader, self._turns = grader, asyncio.Semaphore(concurrency)
        self._pending: set[Future[Any]] = set()
        self._alive = 0.0  # when a call last began or ended

    def submit(self, method: str, attempts: Any, timeout: float) -> Callable[[], Any]:
        limit, submitted = WALL_CLOCK_FACTOR * timeout, time.monotonic()
        future = asyncio.run_coroutine_threadsafe(self._grade(attempts, limit), _loop(os.getpid()))
        self._pending.add(future)
        future.add_done_callback(self._pending.discard)

        def result() -> list[Verdict]:
            # A function that never awaits holds up the loop, and with it every timeout there.
            while not wait([future], limit).done:
                if time.monotonic() - max(self._alive, submitted) > 2 * limit:
                    future.cancel()
                    raise GraderFailure(f"{TIMED_OUT}: an async function blocks the event loop")
            return future.result()

        return result

    async def _grade(self, attempts: Sequence[Attempt], limit: float) -> list[Verdict]:
        async with self._turns:
            self._alive = time.monotonic()
            try:
                async with asyncio.timeout(limit) as deadline:
                    return await self._grader.grade_async(attempts)
            except (Exception, SystemExit) as error:
                late = f"{TIMED_OUT}: no result within {limit:g} s"
                raise GraderFailure(late if deadline.expired() else describe_error(error)) from None
            finally:
                self._alive = time.monotonic()

    def wait_until_idle(self) -> None:
        """Calls that wait do not slow each other down."""

    def close(self) -> None:
        for future in self._pending.copy():
            future.cancel()
