"""The one process pool, which runs verifiers, a study's runs and simulations.

Each worker is a new interpreter in its own process group. multiprocessing's start methods do not suit us:
`spawn` runs the user's script again in every worker, and `fork` is unsafe once torch has started threads.
"""

import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, Self

from fgrpo.errors import describe_error
from fgrpo.runtime.signals import defer_signals

_POSIX = os.name == "posix"
_BOOTSTRAP = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import _serve; _serve()"
# Its input ends when the pool's process dies, even by SIGKILL. A thread in the worker could not do this job,
# because no thread runs while the worker is inside a long C call.
_WATCHDOG = ["/bin/sh", "-c", "trap '' HUP INT TERM; read line; kill -s KILL 0"]


class WorkerError(Exception):
    """A worker failed to start, passed its timeout or died."""


class WorkerPool:
    """Runs functions in worker processes, which may start processes of their own.

    A worker that times out or dies is killed with its whole process group, and the next call replaces it.

    Args:
        environments: One mapping per worker, with the environment variables to set for it.
        initializer: Runs once in each new worker. Its time does not count against a timeout.
    """

    def __init__(
        self, environments: Sequence[Mapping[str, str]], initializer: Callable[[], object] | None = None
    ) -> None:
        self._workers = [_Worker(environment, initializer) for environment in environments]
        self._idle: SimpleQueue[_Worker] = SimpleQueue()
        for worker in self._workers:
            self._idle.put(worker)
        self._threads = ThreadPoolExecutor(len(self._workers))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def submit(self, function: Callable[..., Any], *args: Any, timeout: float | None = None) -> Future[Any]:
        """Queue a call. Its future raises what the function raised, or `WorkerError`."""
        return self._threads.submit(self._call, (function, args), timeout)

    def terminate(self) -> None:
        """Send SIGTERM to the workers and wait for their calls to end, so that they can save their work."""
        with defer_signals():
            self._stop(_Worker.terminate)

    def close(self) -> None:
        """Kill the workers and everything that they started."""
        self._stop(_Worker.kill)
        for worker in self._workers:
            worker.reap()

    def _stop(self, send_signal: Callable[["_Worker"], None]) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            with worker.lock:
                worker.closed = True
                send_signal(worker)
        self._threads.shutdown()

    def _call(self, call: tuple[Any, ...], timeout: float | None) -> Any:
        worker = self._idle.get()
        try:
            return worker.call(call, timeout)
        finally:
            self._idle.put(worker)


class _Worker:
    """The pool's handle on one worker. One thread at a time calls it, and any thread may kill it."""

    def __init__(self, environment: Mapping[str, str], initializer: Callable[[], object] | None) -> None:
        self._environment, self._initializer = environment, initializer
        self._process: Any = None
        self._watchdog: Any = None
        self.lock = threading.RLock()
        self.closed = False

    def call(self, call: tuple[Any, ...], timeout: float | None) -> Any:
        if self._process is None or self._process.poll() is not None:
            self._start()
        return self._exchange(call, timeout)

    def terminate(self) -> None:
        if self._process:
            self._process.terminate()

    def kill(self) -> None:
        with self.lock:
            if self._watchdog:
                with suppress(ProcessLookupError, PermissionError):  # macOS refuses a group of zombies
                    os.killpg(self._watchdog.pid, signal.SIGKILL)
            if self._process:
                self._process.kill()

    def reap(self) -> int | None:
        """Kill what is left of the process group, and return the worker's exit status."""
        with self.lock:
            self.kill()
            process, watchdog, self._process, self._watchdog = self._process, self._watchdog, None, None
        for ended in filter(None, (process, watchdog)):
            with suppress(BrokenPipeError), ended:  # closes its pipes and waits for it
                pass
        return process and process.wait()

    def _start(self) -> None:
        self.reap()
        with self.lock:
            if self.closed:
                raise WorkerError("the pool is closed")
            if _POSIX:
                self._watchdog = subprocess.Popen(_WATCHDOG, stdin=subprocess.PIPE, process_group=0)
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOTSTRAP, *sys.path],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env={**os.environ, **self._environment},
                process_group=self._watchdog and self._watchdog.pid,
            )
        try:
            self._exchange((self._initializer or os.getpid, ()), None)
        except WorkerError:
            raise
        except Exception as error:
            self.reap()
            raise WorkerError(describe_error(error)) from None

    def _exchange(self, call: tuple[Any, ...], timeout: float | None) -> Any:
        message, expired = pickle.dumps(call), threading.Event()

        def expire() -> None:
            expired.set()
            self.kill()

        timer = threading.Timer(min(timeout or 0, threading.TIMEOUT_MAX), expire)
        if timeout:
            timer.start()
        try:
            pickle.dump(message, self._process.stdin)
            self._process.stdin.flush()
            reply = pickle.load(self._process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            reply = None
            with suppress(subprocess.TimeoutExpired):  # its pipes close just before it has an exit status
                self._process.wait(1)
        if timeout:
            timer.cancel()
            timer.join()
        if expired.is_set():
            self.reap()
            raise WorkerError(f"no result within {timeout:g} s")
        if reply is None:
            raise WorkerError(f"its process died with status {self.reap()}")
        result, error = pickle.loads(reply)
        if error:
            raise error
        return result


def _serve() -> None:
    """The worker's loop. Messages are pickled twice, so that a bad one cannot break the stream."""
    calls, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    null = os.open(os.devnull, os.O_RDWR)
    os.dup2(null, 0)
    os.dup2(2, 1)  # what a user's function prints must not mix with the command's results
    if _POSIX:  # a forked child that kept this pipe open would hide the worker's death
        os.register_at_fork(after_in_child=lambda: os.dup2(null, replies.fileno(), inheritable=False))
    while calls.peek(1):
        message = pickle.load(calls)
        try:
            function, args = pickle.loads(message)
            reply = pickle.dumps((function(*args), None))
        except Exception as error:
            reply = pickle.dumps((None, error))
        sys.stdout.flush()
        pickle.dump(reply, replies)
        replies.flush()
