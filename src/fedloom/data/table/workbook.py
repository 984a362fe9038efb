"""Read a sheet of an Excel workbook."""

import itertools
import re
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from fedloom.data.table.layout import HEAD, find_layout, make_sheet
from fedloom.data.table.sheet import Reading, Sheet, fold, listed
from fedloom.errors import DataError, quoted


def read_workbook(path: Path, reading: Reading, where: str) -> Sheet:
    import openpyxl

    with zipfile.ZipFile(path) as archive:
        if "[Content_Types].xml" not in archive.namelist():
            raise DataError(
                f"{where} is a zip archive, but no Excel workbook. Unpack it, or save it as .xlsx."
            )
    # Given a path, openpyxl would judge the file by its suffix, and keep it open.
    with path.open("rb") as file:
        page = _choose(openpyxl.load_workbook(file, read_only=True, data_only=True), reading, where)
        rows = list(_rows(page))
    # A table need not begin in column A.
    used = {i for row in rows for i, cell in enumerate(row) if cell}
    span = range(min(used, default=0), max(used, default=0) + 1)
    rows = [[row[i] if i < len(row) else "" for i in span] for row in rows]

    layout = find_layout(rows[:HEAD], reading, where)
    body = rows[layout.start :]
    table = pa.table(
        {str(i): pa.array([row[i] or None for row in body], pa.string()) for i in range(len(span))}
    )
    return replace(make_sheet(table, layout, layout.start + 1, where), decimal=reading.decimal)


def _choose(book: Any, reading: Reading, where: str) -> Any:
    """The sheet that was named, or else the only one that can be meant."""
    if reading.sheet is not None:
        pages = [page for page in book.worksheets if fold(page.title) == fold(str(reading.sheet))]
    else:
        wanted = set(map(fold, reading.names))
        pages = [page for page in book.worksheets if page.sheet_state == "visible"]
        heads = [[set(map(fold, row)) for row in itertools.islice(_rows(page), HEAD)] for page in pages]
        pages = [
            page for page, head in zip(pages, heads, strict=True) if any(any(r) and wanted <= r for r in head)
        ] or pages[:1]
    if len(pages) != 1:
        lacks = "" if reading.sheet is None else f", but not {quoted(reading.sheet)}"
        raise DataError(
            f"{where} has the sheets {listed(book.sheetnames)}{lacks}. Choose one with from_table's sheet=."
        )
    return pages[0]


def _rows(page: Any) -> Iterator[list[str]]:
    page.reset_dimensions()  # Some programs record a wrong size.
    for row in page.iter_rows():
        yield [_text(cell) for cell in row]


def _text(cell: Any) -> str:
    value = cell.value
    if type(value) is int and re.fullmatch("00+", cell.number_format or ""):
        return str(value).zfill(len(cell.number_format))  # Stored as 7, but shown as 007.
    return "" if value is None else str(value).strip()
