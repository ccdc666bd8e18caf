"""Print errors and logs to stderr, with control characters escaped. Only results go to stdout."""

import logging

from fgrpo.errors import printable
from fgrpo.runtime.progress import console


def print_error(message: str) -> None:
    console.print(printable(f"error: {message}"), style="red")


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        text = printable(record.getMessage())
        console.print(f"warning: {text}" if warning else text, style="yellow" if warning else None)


def show_logs() -> None:
    logger = logging.getLogger("fgrpo")
    logger.handlers = [_Handler()]
    logger.setLevel(logging.INFO)
    logger.propagate = False
