"""Write a page's figures as PDF and PNG, and its tables as CSV and LaTeX."""

import csv
import re
from collections.abc import Sequence
from pathlib import Path

from fgrpo.errors import printable
from fgrpo.reporting.charts import Chart
from fgrpo.reporting.plotting import save_chart
from fgrpo.reporting.tables import Table

_NUMBER = r"[-+]?\d[\d,]*(?:\.\d+)?(?:e[-+]?\d+)?"
_ESTIMATE = re.compile(
    rf"(?P<value>{_NUMBER})? ?"
    rf"(?:\[(?P<low>{_NUMBER}), (?P<high>{_NUMBER})\]|± (?P<margin>{_NUMBER})|(?=\(T = ))"
    r" ?(?P<note>.+)?"
)
_LATEX = str.maketrans(
    {symbol: f"\\{symbol}" for symbol in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": "$<$", ">": "$>$", "±": r"$\pm$", "\n": " "}
    # After the end of a row, LaTeX would read these as its options.
    | {"[": "{[}", "*": "{*}"}
)


def export_exhibits(exhibits: Sequence[tuple[str, Table | Chart]], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    taken: set[str] = set()
    for name, exhibit in exhibits:
        stem = plain = re.sub(r"\W+", "-", name.lower().replace("@", " at ")).strip("-")[-60:]
        while stem in taken:
            stem = f"{plain}-{len(taken)}" if stem == plain else f"{stem}-1"
        taken.add(stem)
        if isinstance(exhibit, Chart):
            save_chart(exhibit, folder / f"{stem}.pdf", folder / f"{stem}.png")
            continue
        with (folder / f"{stem}.csv").open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows(_csv_rows(exhibit))
        (folder / f"{stem}.tex").write_text(_latex(exhibit), encoding="utf-8")


def _csv_rows(table: Table) -> list[tuple[str, ...]]:
    """Give each part of an estimate a column of its own, and each row its label."""
    labels: list[str] = []
    for row in table.rows:
        labels.append(row[0] or (labels[-1] if labels else ""))
    columns = [[table.header[0] or "name", *labels]]
    for name, *cells in list(zip(table.header, *table.rows, strict=True))[1:]:
        matches = [(_ESTIMATE.fullmatch(cell), cell) for cell in cells]
        parts = [
            found.groupdict() if found else {"value": "" if cell == "-" else cell} for found, cell in matches
        ]
        for key in _ESTIMATE.groupindex:
            if any(values := [part.get(key) or "" for part in parts]):
                columns.append([name if key == "value" else f"{name} {key}", *values])
    return list(zip(*([*map(_csv_cell, column)] for column in columns), strict=True))


def _csv_cell(text: str) -> str:
    if re.fullmatch(_NUMBER, text):
        return text.replace(",", "").removeprefix("+")
    return "'" * text.startswith(("=", "+", "-", "@")) + printable(text)  # a spreadsheet would run a formula


def _latex(table: Table) -> str:
    header, *rows = (
        " & ".join(printable(cell).translate(_LATEX) for cell in row) + r" \\"
        for row in [table.header, *table.rows]
    )
    start = r"\begin{tabular}{l" + "r" * (len(table.header) - 1) + "}"
    lines = [
        r"% It needs \usepackage{booktabs}.",
        start,
        r"\toprule",
        header,
        r"\midrule",
        *rows,
        r"\bottomrule",
    ]
    return "\n".join([*lines, r"\end{tabular}", ""])
