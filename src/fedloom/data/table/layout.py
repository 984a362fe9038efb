"""Find where a table starts, and whether it has a header, from its first rows."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedloom.data.table.notation import is_number, is_word
from fedloom.data.table.sheet import Reading, Sheet, fold, listed
from fedloom.errors import DataError, quoted

Rows: TypeAlias = Sequence[Sequence[str]]

HEAD = 100
"""The rows that are looked at. The header must be among them."""
_TOTALS = {"total", "totals", "grand total", "sum", "summe", "gesamt", "totaal", "totale"}


@dataclass(frozen=True)
class Layout:
    start: int
    """The first row of data."""
    names: Sequence[str] | None


def find_layout(rows: Rows, reading: Reading, where: str) -> Layout:
    """The layout of a table that begins with these rows, whose cells are stripped of spaces."""
    filled = [sum(map(bool, row)) for row in rows]
    if not any(filled):
        raise DataError(f"{where} is empty. Save the table again.")
    may_have_header = reading.header in (None, True)
    if may_have_header and reading.names:
        wanted = set(map(fold, reading.names))
        if matches := [i for i, row in enumerate(rows) if wanted <= set(map(fold, _names(row)))]:
            top = max(matches, key=filled.__getitem__)
            return _below(top, rows)

    full = max(filled)
    top = next(i for i, row in enumerate(rows) if filled[i] and not _is_note(row, full))
    if may_have_header and (reading.header or reading.names or _is_header(rows[top], rows[top + 1 :], where)):
        return _below(top, rows)
    # Without a header to set them apart, rows with few values may be data: only bare lines are skipped.
    top = next(i for i, row in enumerate(rows) if i == top or (filled[i] and len(row) > 1))
    return Layout(top, reading.header if isinstance(reading.header, Sequence) else None)


def _below(header: int, rows: Rows) -> Layout:
    # Database tools underline the header, and a row of units may have none to give.
    is_rule = header + 1 < len(rows) and set("".join(rows[header + 1])) == {"-"}
    return Layout(header + 1 + is_rule, _names(rows[header]))


def _names(row: Sequence[str]) -> list[str]:
    # NumPy's savetxt writes its header as a comment.
    return [name.removeprefix("# ") if i == 0 else name for i, name in enumerate(row)]


def _is_note(row: Sequence[str], full: int) -> bool:
    """Whether a row is a title, or a line such as "Exported, 1 May", above rows of `full` values."""
    values = [cell for cell in row if cell]
    lacks_only_index = not row[0] and len(values) == full - 1
    return len(values) <= 2 and len(values) < full and not lacks_only_index and not is_number(values[0])


def _is_header(top: Sequence[str], below: Rows, where: str) -> bool:
    columns = [[row[i] for row in below if i < len(row)] for i in range(len(top))]
    numbers = [cell for cell in top if is_number(cell)]
    names_numbers = any(
        is_word(cell) and sum(map(is_number, column)) > sum(map(is_word, column))
        for cell, column in zip(top, columns, strict=True)
    )
    if not numbers:
        recurs = any(cell and cell in column for cell, column in zip(top, columns, strict=True))
        return names_numbers or not recurs
    # 2019, 2020, 2021 may be names, and so may the 0, 1, ... that pandas gives to nameless columns.
    counts_up = len(numbers) >= 3 and all(
        a.isdecimal() and b.isdecimal() and int(b) == int(a) + 1 for a, b in itertools.pairwise(numbers)
    )
    if names_numbers or counts_up or [cell for cell in top if cell] == ["0", "1"]:
        raise DataError(
            f"{where}: the first row, {listed(top, 6)}, may be a header or data. "
            "Pass header=True or header=False to from_table."
        )
    return False


def make_sheet(table: pa.Table, layout: Layout, first_row: int, where: str) -> Sheet:
    """The rows below the header as a sheet, without empty rows and nameless empty columns."""
    width = table.num_columns
    names = [*(layout.names or ()), *[""] * width][:width]
    kept = [i for i in range(width) if names[i] or table.column(i).null_count < len(table)]
    if layout.names is None:
        # Positions must mean the same in every file, even in one where a column is empty.
        kept = list(range(width))
    elif kept and kept[-1] >= len(layout.names):
        raise DataError(
            f"{where} has {len(layout.names)} column names but rows of {kept[-1] + 1} values. Name every "
            "column, and put quotes around any value that holds the separator."
        )
    nameless = "" if layout.names is None else "Unnamed: "
    names = [names[i] or f"{nameless}{position}" for position, i in enumerate(kept)]
    sheet = Sheet(
        where,
        names=names,
        columns=[table.column(i) for i in kept],
        rows=np.arange(first_row, first_row + len(table)),
        has_header=layout.names is not None,
        # pandas and R save the index first, under no name, and pandas reads it back under this one.
        index=[i for i, name in enumerate(names) if name == "Unnamed: 0"],
    )
    if all(cells.null_count for cells in sheet.columns):
        has_value = np.zeros(len(table), bool)
        for cells in sheet.columns:
            has_value |= cells.is_valid().to_numpy()
        if width == 1:
            # An empty line between values is a missing one: dropping it would shift the rows after it.
            has_value = np.maximum.accumulate(has_value[::-1])[::-1]
        sheet = sheet.keep(has_value)
    _refuse_totals(sheet)
    return sheet


def _refuse_totals(sheet: Sheet) -> None:
    for cells in sheet.columns if len(sheet.rows) > 2 else ():
        if (value := cells[-1].as_py()) is None:
            continue
        is_total = isinstance(value, str) and fold(value).rstrip(":") in _TOTALS
        if is_total and pc.sum(pc.equal(cells, value)).as_py() == 1:
            raise DataError(f"{sheet.at(-1)} begins with {quoted(value)}, so it is no example. Delete it.")
        return
