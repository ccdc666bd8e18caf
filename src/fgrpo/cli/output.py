"""Results go to stdout, all else to stderr. Text from files and models never acts on the terminal."""

import logging
import re

from fgrpo.progress import console

_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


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
