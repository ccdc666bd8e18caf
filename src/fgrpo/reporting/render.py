"""Turn a report's blocks into the terminal's text, the HTML page and the exported files."""

import csv
import re
import textwrap
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from fgrpo.errors import printable
from fgrpo.reporting.blocks import Block, Cell, Number, Range, Table, Text, shown
from fgrpo.reporting.figures import Figure, legend_image, panel_image, save_figure
from fgrpo.storage.files import write_text

# The columns that a CSV can make of one column of a table. They are named after it, with these suffixes.
_FIELDS = ("", "low", "high", "margin", "p", "temperature", "checkpoint", "note")
_LATEX = str.maketrans(
    {symbol: f"\\{symbol}" for symbol in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": "$<$", ">": "$>$", "±": r"$\pm$", "\n": " "}
    # After the end of a row, LaTeX would read these as its options.
    | {"[": "{[}", "*": "{*}"}
)


def as_text(blocks: Iterable[Block], width: int | None = None) -> str:
    """Return the tables and the sentences, which are wrapped if there is a `width`."""
    parts = []
    for block in shown(blocks, "terminal"):
        if isinstance(block, Text):
            parts.append("\n".join(textwrap.fill(line, width) if width else line for line in block.sentences))
        elif isinstance(block, Table):
            parts.append(_aligned(block))
    return printable("\n\n".join(parts))


def _aligned(table: Table) -> str:
    rows = table.texts()
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]).rstrip() for row in rows]
    return "\n".join([table.caption, *lines] if table.caption else lines)


def write_page(blocks: Iterable[Block], path: Path) -> None:
    """Write one file, with no scripts and nothing to fetch."""
    page = _template().render(blocks=shown(blocks, "page"))
    path.parent.mkdir(parents=True, exist_ok=True)
    write_text(path, page)


@cache
def _template() -> Template:
    environment = Environment(
        loader=PackageLoader("fgrpo.reporting", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        panel_image=panel_image, legend_image=legend_image, kind=lambda value: type(value).__name__
    )
    return environment.get_template("page.html.jinja")


def write_plots(blocks: Iterable[Block], folder: Path) -> list[Path]:
    """Write each figure as a PNG that is named after it, for a report that has no page."""
    plots = {folder / f"{block.title}.png": block for block in blocks if isinstance(block, Figure)}
    for path, figure in plots.items():
        save_figure(figure, path, dpi=130)
    return list(plots)


def write_export(blocks: Iterable[Block], folder: Path) -> None:
    """Write the page's figures as PDF and PNG, and its tables as CSV and LaTeX."""
    folder.mkdir(parents=True, exist_ok=True)
    taken: set[str] = set()
    for block in shown(blocks, "page"):
        if isinstance(block, Figure):
            stem = _new_stem(f"{block.subject} {block.title}", taken)
            save_figure(block, folder / f"{stem}.pdf", folder / f"{stem}.png")
        elif isinstance(block, Table):
            stem = _new_stem(block.name, taken)
            with (folder / f"{stem}.csv").open("w", encoding="utf-8", newline="") as file:
                # Quotes tell a name such as 007 from a number.
                csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerows(_csv_rows(block))
            (folder / f"{stem}.tex").write_text(_latex(block), encoding="utf-8")


def as_records(blocks: Iterable[Block]) -> dict[str, list[dict[str, Any]]]:
    """Return the page's tables under the names of their CSV files, with the same columns."""
    tables, taken = {}, set[str]()
    for block in shown(blocks, "page"):
        if isinstance(block, Table):
            header, *rows = zip(*_columns(block), strict=True)
            tables[_new_stem(block.name, taken)] = [dict(zip(header, row, strict=True)) for row in rows]
    return tables


def _new_stem(name: str, taken: set[str]) -> str:
    stem = plain = re.sub(r"\W+", "-", name.lower().replace("@", " at ")).strip("-")[-60:]
    while stem in taken:
        stem = f"{plain}-{len(taken)}" if stem == plain else f"{stem}-1"
    taken.add(stem)
    return stem


def _csv_rows(table: Table) -> Iterable[Sequence[float | str | None]]:
    return zip(*([_inert(v) if isinstance(v, str) else v for v in c] for c in _columns(table)), strict=True)


def _columns(table: Table) -> list[list[Any]]:
    """Give each part of an estimate a column of its own."""
    columns = []
    for name, cells in zip(table.header, zip(*table.rows, strict=True), strict=True):
        numeric = any(isinstance(cell, Number | Range) for cell in cells)
        found = [_fields(cell, numeric) for cell in cells]
        for field in _FIELDS:
            values = [own.get(field) for own in found]
            if any(value is not None for value in values):
                columns.append([f"{name or 'name'} {field}".rstrip(), *values])
    return columns


def _fields(cell: Cell, numeric: bool) -> dict[str, float | str | None]:
    """Words among numbers, such as "exact", go in a note, so that their column can be read as numbers."""
    if isinstance(cell, Range):
        return {"low": cell.low, "high": cell.high}
    if not isinstance(cell, Number):
        return {"note" if numeric else "": cell}
    low, high = cell.interval or (None, None)
    values = cell.value, low, high, cell.margin, cell.p_value, cell.temperature, cell.checkpoint
    return dict(zip(_FIELDS, values, strict=False))


def _inert(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    return "'" * text.lstrip().startswith(("=", "+", "-", "@")) + printable(text)


def _latex(table: Table) -> str:
    header, *rows = (
        " & ".join(printable(cell).translate(_LATEX) for cell in row) + r" \\" for row in table.texts()
    )
    start = r"\begin{tabular}{l" + "r" * (len(table.header) - 1) + "}"
    lines = [start, r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}"]
    return "\n".join([r"% It needs \usepackage{booktabs}.", *lines, ""])
