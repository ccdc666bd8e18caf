"""Progress on stderr: a bar on a terminal, and an occasional line in a log file."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from fgrpo.errors import printable

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
_SECONDS_BETWEEN_LINES = 15


@contextmanager
def progress(label: str, done: int, total: int, shown: bool = True) -> Iterator[Callable[..., None]]:
    """Yield a function to call after each step with a short status text."""
    label = printable(label)
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(20),
        MofNCompleteColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        TextColumn("{task.fields[status]}", markup=False),
        console=console,
        redirect_stdout=False,
        speed_estimate_period=3600,  # a step may take minutes
        disable=not (shown and console.is_terminal) or done >= total,
    )
    task = bar.add_task(label, total=total, completed=done, status="")
    last_line = -float("inf")

    def advance(status: str, count: int = 1) -> None:
        nonlocal done, last_line
        status = printable(status)
        done += count
        bar.update(task, completed=done, status=status)
        if (
            shown
            and not console.is_terminal
            and (done == total or time.monotonic() - last_line > _SECONDS_BETWEEN_LINES)
        ):
            last_line = time.monotonic()
            console.print(f"{label} {done}/{total}  {status}")

    with bar:
        yield advance
