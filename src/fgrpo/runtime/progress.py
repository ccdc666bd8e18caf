"""Progress on stderr: a bar on a terminal, and an occasional line in a log file."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from fgrpo.errors import printable

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
_SECONDS_BETWEEN_LINES = 15


class Advance:
    """Call it after each step, with a short status text."""

    def __init__(self, bar: Progress, label: str, done: int, total: int, logs: bool, percent: bool) -> None:
        self._bar, self._label, self._total, self._logs, self._percent = bar, label, total, logs, percent
        self._done: float = done
        self._last_line = -float("inf")
        self._task = bar.add_task(label, total=total, completed=done, status="")
        self._start: tuple[float, float] = time.monotonic(), done

    def __call__(self, status: str, count: float = 1, timed: bool = True) -> None:
        """Without `timed`, the work so far, such as loading a model, is left out of the rate."""
        self._done += count
        if not timed:
            self._start = time.monotonic(), self._done
        now, (began, before), left = time.monotonic(), self._start, round(self._total - self._done, 6)
        parts = [
            f"{self._done / max(1, self._total):.0%}" if self._percent else f"{self._done}/{self._total}"
        ]
        if left > 0 and self._done > before and now - began > 1:
            parts.append(f"{timedelta(seconds=round(left * (now - began) / (self._done - before)))} left")
        text = "  ".join([*parts, printable(status)])
        self._bar.update(self._task, completed=self._done, status=text)
        if self._logs and ((count and not left) or now - self._last_line > _SECONDS_BETWEEN_LINES):
            self._last_line = now
            console.print(f"{self._label} {text}")


@contextmanager
def progress(
    label: str, done: int, total: int, shown: bool = True, percent: bool = False
) -> Iterator[Advance]:
    """With `percent`, the share that is done is shown in place of the count."""
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(20),
        TextColumn("{task.fields[status]}", markup=False),
        console=console,
        redirect_stdout=False,
        disable=not (shown and console.is_terminal) or done >= total,
    )
    with bar:
        yield Advance(bar, printable(label), done, total, shown and not console.is_terminal, percent)
