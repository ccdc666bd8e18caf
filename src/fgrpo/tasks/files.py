"""Rows from a file, with nothing converted: an answer must arrive as it was written."""

import csv
import gzip
import io
import json
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self

from fgrpo.errors import InputError, summarise

Rows = Iterator[tuple[str, Any]]  # each row with its place, such as "line 7"
_WRAPPERS = {"data", "rows", "problems", "questions", "examples", "items", "train", "test"}


class WrittenFloat(float):
    """A JSON number that remembers its spelling, so that the answer 3.10 does not become 3.1."""

    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number


def is_data_file(name: str) -> bool:
    return _format(name) in _READERS


def read_rows(path: Path) -> Rows:
    reader = _READERS.get(_format(path.name))
    if reader is None:
        raise InputError(f"{path}: the name must end in one of {', '.join(_READERS)}.")
    try:
        yield from reader(path)
    except InputError:
        raise
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (OSError, EOFError, ValueError, RecursionError, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {summarise(error)}") from None


def _format(name: str) -> str:
    return Path(name.lower().removesuffix(".gz")).suffix


def _text(path: Path) -> str:
    data = path.read_bytes()
    if path.suffix.lower() == ".gz":
        data = gzip.decompress(data)
    return data.decode(json.detect_encoding(data))  # tells UTF-8, -16 and -32 apart, in any text


def _json(path: Path) -> Rows:
    """JSON Lines or one array, whichever the file holds: the two suffixes are often mixed up."""
    text = _text(path)
    decoder = json.JSONDecoder(parse_float=WrittenFloat)
    values = []
    position, line = 0, 1
    while (start := json.decoder.WHITESPACE.match(text, position).end()) < len(text):  # type: ignore[attr-defined]
        line += text.count("\n", position, start)
        try:
            value, position = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            at = error.lineno if text[start] == "[" else line
            raise InputError(f"{path}, line {at}: not valid JSON ({error.msg}).") from None
        values.append((f"line {line}", value))
        line += text.count("\n", start, position)
    whole = values[0][1] if len(values) == 1 else None
    if isinstance(whole, dict) and len(whole) == 1 and set(whole) <= _WRAPPERS:
        (whole,) = whole.values()  # {"data": [...]}
    yield from _numbered(whole) if isinstance(whole, list) else values


def _csv(path: Path) -> Rows:
    text = _text(path)
    delimiter = max(",;\t", key=text.lstrip().partition("\n")[0].count)
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    reader = csv.reader(
        io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    header: list[str] = []
    try:
        for cells in reader:
            if not any(cell.strip() for cell in cells):
                continue
            if not header:
                header = [cell.strip() for cell in cells]
                if twice := sorted({name for name in header if name and header.count(name) > 1}):
                    raise InputError(f"{path}: the header names the column {twice[0]!r} twice.")
            elif len(cells) < len(header) or any(cell.strip() for cell in cells[len(header) :]):
                raise InputError(
                    f"{path}, line {reader.line_num}: {len(cells)} cells under a header of {len(header)}. "
                    "The header must come first, and a cell that contains the separator needs quotes."
                )
            else:
                yield f"line {reader.line_num}", dict(zip(header, cells, strict=False))
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: not valid CSV ({error}).") from None


def _parquet(path: Path) -> Rows:
    from pyarrow import parquet

    return _numbered(parquet.read_table(path).to_pylist())


def _numbered(rows: list[Any]) -> Rows:
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))


_READERS: dict[str, Callable[[Path], Rows]] = {
    ".jsonl": _json,
    ".ndjson": _json,
    ".json": _json,
    ".csv": _csv,
    ".tsv": _csv,
    ".parquet": _parquet,
}
