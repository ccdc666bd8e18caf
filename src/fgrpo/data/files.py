"""Read the rows of a data file. Values are not converted, so an answer arrives as it was written."""

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from fgrpo.data import limits
from fgrpo.data.csv_rows import csv_rows
from fgrpo.data.json_rows import json_rows
from fgrpo.data.text import check_expansion, explain_read_errors, read_chunks
from fgrpo.errors import InputError

Rows = Iterator[tuple[str, Any]]  # each row with its place, such as "line 7"
_TABLES = (".csv", ".tsv")
_FORMATS = (".jsonl", ".ndjson", ".json", *_TABLES, ".parquet")
_CODE_PAGE = (
    "Save it as UTF-8, or name its code page, such as --encoding cp1252 for Western European Windows."
)


def is_data_file(name: str) -> bool:
    return _format(name) in _FORMATS


def is_table(name: str) -> bool:
    return _format(name) in _TABLES


def read_data_file(path: Path, encoding: str | None = None, known: Collection[str] = ()) -> Rows:
    """`known` holds lower-case column names, which distinguish a table's header from a title above it."""
    if not is_data_file(path.name):
        raise InputError(f"{path}: the name must end in one of {', '.join(_FORMATS)}.")
    if _format(path.name) == ".parquet":
        return _parquet(path)
    text = read_chunks(path, encoding, _CODE_PAGE)
    return csv_rows(path, text, known) if is_table(path.name) else json_rows(path, text)


def collect_rows(source: str, found: Rows) -> list[tuple[str, Mapping[str, Any]]]:
    """Read all rows into memory, and check that each is an object."""
    rows = []
    for place, row in found:
        if not isinstance(row, Mapping) or not row:
            raise InputError(f"{source}, {place}: a problem must be an object with named fields.")
        rows.append((place, row))
        if len(rows) > limits.ROWS:
            raise InputError(
                f"{source} has over {limits.ROWS:,} rows, which is the limit. Use a subset of it."
            )
    if not rows:
        raise InputError(f"{source} holds no problems.")
    return rows


def _format(name: str) -> str:
    return Path(name.lower().removesuffix(".gz")).suffix


def _parquet(path: Path) -> Rows:
    import pyarrow as pa
    from pyarrow import parquet

    number = size = 0
    with explain_read_errors(path):
        stored = max(path.stat().st_size, 2**19)  # a small file may repeat one long prompt very often
        try:
            file = parquet.ParquetFile(path)
            groups = map(file.metadata.row_group, range(file.metadata.num_row_groups))
            check_expansion(path, sum(group.total_byte_size for group in groups), stored)
            for batch in file.iter_batches(64):
                check_expansion(path, size := size + batch.nbytes, stored)
                # A direct cast would turn the float32 3.1 into 3.0999999046325684.
                columns = [c.cast("string").cast("double") if c.type == pa.float32() else c for c in batch]
                for row in pa.record_batch(columns, batch.schema.names).to_pylist():
                    number += 1
                    if limits.too_deep(row):
                        raise limits.deep_row(f"{path}, row {number}")
                    yield f"row {number}", row
        except (pa.ArrowException, OverflowError) as error:
            raise ValueError(error) from None
