"""Run a study's jobs in the worker pool, one per worker at a time, and report how each ended."""

import logging
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import as_completed
from typing import Any, Self

from fgrpo.errors import FgrpoError, InputError, describe_error
from fgrpo.runtime.machine import CORES_VARIABLE, available_cores
from fgrpo.runtime.progress import console
from fgrpo.runtime.python_objects import dumps_with_objects
from fgrpo.runtime.signals import Terminated
from fgrpo.runtime.worker_pool import WorkerError, WorkerPool

log = logging.getLogger(__name__)


class StudyWorkers:
    def __init__(self, gpus: Sequence[str | None], threads: int) -> None:
        """Create a worker for each item of `gpus`, which names the only device that it may see."""
        cores = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS"], str(threads))
        cores[CORES_VARIABLE] = str(max(threads, available_cores() // len(gpus)))  # for its verifiers
        self._pool = WorkerPool([cores | ({"CUDA_VISIBLE_DEVICES": gpu} if gpu else {}) for gpu in gpus])
        self._warned: set[str] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._pool:
            self._pool.terminate()  # a run in progress saves a checkpoint

    def map(
        self, function: Callable[[Any], object], jobs: Mapping[str, Any]
    ) -> Iterator[tuple[str, FgrpoError | None]]:
        """Yield each job's name and error as it ends. A job that fails does not stop the others."""
        names = {
            self._pool.submit(_run, function, dumps_with_objects(job)): name for name, job in jobs.items()
        }
        for future in as_completed(names):
            try:
                warnings, error = future.result()
            except WorkerError as failure:
                warnings, error = [], FgrpoError(f"{failure}. If memory ran out, lower --workers.")
            for warning in warnings:
                if warning not in self._warned:
                    self._warned.add(warning)
                    log.warning("%s: %s", names[future], warning)
            yield names[future], error


def _run(function: Callable[[Any], object], job: bytes) -> tuple[list[str], FgrpoError | None]:
    """Run a job in a worker, and return its warnings and its error."""
    console.quiet = True
    warnings: list[str] = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: warnings.append(record.getMessage())  # type: ignore[method-assign]
    logging.getLogger("fgrpo").handlers = [handler]
    try:
        function(pickle.loads(job))
    except Terminated:
        return warnings, FgrpoError("It was stopped by SIGTERM, and has saved its work.")
    except FgrpoError as error:
        return warnings, error
    except OSError as error:
        return warnings, InputError(str(error))
    except Exception as error:  # such as a CUDA error, which need not stop the other runs
        return warnings, FgrpoError(describe_error(error))
    return warnings, None
