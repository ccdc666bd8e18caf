"""Print results to stdout, and errors and logs to stderr, all with control characters escaped."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fgrpo.errors import printable
from fgrpo.runtime.budget import describe
from fgrpo.runtime.progress import console


def print_paths(**paths: object) -> None:
    """Print a blank line, and then each path after its label."""
    width = max(map(len, paths)) + 1
    print("", *(f"{label + ':':<{width}} {one_line(str(path))}" for label, path in paths.items()), sep="\n")


def print_budget(budget: dict[str, Any], as_json: bool = False) -> None:
    print(json.dumps(budget) if as_json else printable(describe(budget)))


def one_line(text: str) -> str:
    return printable(text).replace("\n", r"\n")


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


@contextmanager
def quiet() -> Iterator[None]:
    logging.disable(logging.INFO)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
