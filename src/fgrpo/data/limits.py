"""Size limits for data files, which docs/reliability.md lists."""

from typing import Any

from fgrpo.errors import InputError

ROWS = 5_000_000
ROW_LENGTH = 64_000_000  # characters
FIELD_LENGTH = 4_000_000  # characters in a prompt or an answer
NESTING = 64
COLUMNS = 10_000  # of a table


def long_row(place: str) -> InputError:
    return InputError(f"{place}: the row is over {ROW_LENGTH:,} characters long, which is the limit.")


def deep_row(place: str) -> InputError:
    return InputError(f"{place}: the row is nested over {NESTING} levels deep, which is the limit.")


def too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(NESTING + 1):
        if not (level := [item for item in level if isinstance(item, dict | list)]):
            return False
        level = [child for item in level for child in (item.values() if isinstance(item, dict) else item)]
    return True
