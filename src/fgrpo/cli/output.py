"""Results go to stdout, all else to stderr. Text from files and models never acts on the terminal."""

import logging

from fgrpo.errors import printable
from fgrpo.progress import console


def complain(message: str) -> None:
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
