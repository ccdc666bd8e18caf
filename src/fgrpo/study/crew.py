"""Worker processes that each take one run at a time, and save it when the study is stopped."""

import logging
import os
import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from typing import Any, Self

from loky import BrokenProcessPool, ProcessPoolExecutor

from fgrpo.errors import FgrpoError, summarise
from fgrpo.progress import console
from fgrpo.stopping import Terminated, follow, uninterrupted

log = logging.getLogger(__name__)


class Crew:
    def __init__(self, gpus: Sequence[str | None], threads: int) -> None:
        """A worker for each item of `gpus`, which names the one device that it may see."""
        self._environments = [
            {"OMP_NUM_THREADS": str(threads), "MKL_NUM_THREADS": str(threads)}
            | ({"CUDA_VISIBLE_DEVICES": gpu} if gpu else {})
            for gpu in gpus
        ]
        self._workers: dict[int, tuple[ProcessPoolExecutor, int]] = {}  # with the id of its process
        self._busy: dict[Future[list[str]], tuple[int, str]] = {}
        self._said: set[str] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            with uninterrupted():
                for place, _name in self._busy.values():
                    with suppress(ProcessLookupError):
                        os.kill(self._workers[place][1], signal.SIGTERM)
                wait(self._busy)
        finally:
            for pool, _pid in self._workers.values():
                pool.shutdown(kill_workers=any(not future.done() for future in self._busy))

    def map(
        self, function: Callable[[Any], object], jobs: Mapping[str, Any]
    ) -> Iterator[tuple[str, Exception | None]]:
        """Each job's name as it ends, with its error. One that fails does not stop the others."""
        waiting = list(jobs.items())[::-1]
        while waiting or self._busy:
            taken = {place for place, _ in self._busy.values()}
            for place in range(len(self._environments)):
                if waiting and place not in taken:
                    name, job = waiting.pop()
                    pool = self._worker(place)
                    with uninterrupted():
                        self._busy[pool.submit(_work, function, job)] = place, name
            for future in wait(self._busy, return_when=FIRST_COMPLETED).done:
                place, name = self._busy.pop(future)
                yield name, self._outcome(future, place, name)

    def _outcome(self, future: Future[list[str]], place: int, name: str) -> Exception | None:
        try:
            warnings = future.result()
        except BrokenProcessPool:
            self._workers.pop(place)[0].shutdown()
            return FgrpoError("Its process was killed. If memory ran out, lower --workers.")
        except (FgrpoError, OSError) as error:
            return error
        except Exception as error:  # such as CUDA's, which need not concern the other runs
            return FgrpoError(summarise(error))
        for warning in [warning for warning in warnings if warning not in self._said]:
            self._said.add(warning)
            log.warning("%s: %s", name, warning)
        return None

    def _worker(self, place: int) -> ProcessPoolExecutor:
        if place not in self._workers:
            pool = ProcessPoolExecutor(
                1, initializer=_start, initargs=(os.getpid(),), env=self._environments[place]
            )
            with uninterrupted():
                self._workers[place] = pool, pool.submit(os.getpid).result()
        return self._workers[place][0]


def _start(parent: int) -> None:
    from loky import process_executor

    follow(parent)
    console.quiet = True
    # loky would take a run's memory for a leak, and replace this process with one whose id we do not know.
    process_executor._MAX_MEMORY_LEAK_SIZE = float("inf")


def _work(function: Callable[[Any], object], job: Any) -> list[str]:
    """Returns the job's warnings."""
    warnings: list[str] = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: warnings.append(record.getMessage())  # type: ignore[method-assign]
    logging.getLogger("fgrpo").handlers = [handler]
    try:
        function(job)
    except Terminated:
        raise FgrpoError("It was stopped by SIGTERM, and has saved.") from None
    return warnings
