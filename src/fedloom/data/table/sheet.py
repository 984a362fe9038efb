"""A table that has been read, but whose cells have not been given a meaning yet."""

import difflib
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias

import pyarrow as pa
import pyarrow.compute as pc

from fedloom.data.examples import Array
from fedloom.errors import DataError, SettingError, quoted

Key: TypeAlias = str | int
"""A column's name, or its position."""
Cells: TypeAlias = Any
"""One column as a `pyarrow.ChunkedArray`."""


def fold(text: str) -> str:
    """Text without the differences of letter case, spacing and Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def listed(names: Sequence[str], most: int = 12) -> str:
    return ", ".join(quoted(name[:60]) for name in names[:most]) + (", ..." if len(names) > most else "")


def _is_blank(cells: Cells) -> bool:
    if cells.type == pa.string():
        return bool(pc.all(pc.utf8_is_space(cells), min_count=0).as_py())
    return bool(cells.null_count == len(cells))


@dataclass(frozen=True)
class Reading:
    """What the caller knows about a table before it is read."""

    header: bool | Sequence[str] | None = None
    decimal: str | None = None
    charset: str | None = None
    sheet: str | None = None
    names: Sequence[str] = ()
    """Columns that the header must have. They tell it from a title."""
    as_text: Sequence[Key] | None = None
    """Columns whose spelling matters, as in `007`. None stands for all of them."""

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise SettingError(f'decimal must be "." or ",", not {self.decimal!r}.')
        is_names = isinstance(self.header, list | tuple) and all(isinstance(n, str) for n in self.header)
        if not (self.header is None or isinstance(self.header, bool) or is_names):
            raise SettingError(f"header must be True, False or a list of column names, not {self.header!r}.")


@dataclass(frozen=True)
class Sheet:
    """Named columns, with what it takes to point at a cell in a message."""

    where: str
    names: Sequence[str]
    columns: Sequence[Cells]
    rows: Array
    """Each row's number: as a spreadsheet shows it for a file of text or a workbook, else from 0."""
    has_header: bool = True
    index: Sequence[int] = ()
    """The columns that only label the rows."""
    decimal: str | None = None
    """The decimal mark, where the caller or the file's other numbers settle it."""
    is_typed: bool = False
    """Whether the source gave the columns their types, as a file of text does not."""
    doubt_points: bool = False
    """Whether 1.234 may be a thousand and more, as it may where commas do not separate the fields."""

    def at(self, row: int, column: int | None = None) -> str:
        place = f"{self.where}, row {self.rows[row]}"
        return place if column is None else f"{place}, column {quoted(self.names[column])}"

    def find(self, key: Key) -> int:
        """The position of the one column that `key` means."""
        if not isinstance(key, str):
            return self._check_position(int(key))
        alike = self._by_folded_name.get(fold(key), [])
        found = [i for i in alike if self.names[i] == key] or alike
        if len(found) > 1:
            raise DataError(f"{self.where} has {len(found)} columns named {quoted(key)}. Rename all but one.")
        if not found:
            near = difflib.get_close_matches(fold(key), self._by_folded_name, 1, cutoff=0.75)
            mend = (
                f"Did you mean {quoted(self.names[self._by_folded_name[near[0]][0]])}?"
                if near
                else "If it has no header, give positions, such as label=-1, or name its columns with header=[...]."
            )
            raise DataError(
                f"{self.where} has no column {quoted(key)}. Its columns are {listed(self.names)}. {mend}"
            )
        return found[0]

    @cached_property
    def _by_folded_name(self) -> dict[str, list[int]]:
        positions: dict[str, list[int]] = {}
        for position, name in enumerate(self.names):
            positions.setdefault(fold(name), []).append(position)
        return positions

    def _check_position(self, position: int) -> int:
        width = len(self.names)
        if str(position) in self.names and self.names.index(str(position)) != position:
            raise SettingError(
                f"{self.where}: {position} is one column's position and another's name. Give \"{position}\" "
                "for the name, or the name of the column at that position."
            )
        if not -width <= position < width:
            raise DataError(f"{self.where} has {width} columns, so there is none at position {position}.")
        return position % width

    @property
    def used_width(self) -> int:
        """The columns up to the last one that has a value."""
        from_the_end = reversed(range(len(self.columns)))
        return next((i + 1 for i in from_the_end if not _is_blank(self.columns[i])), 0)

    def trim(self, width: int) -> "Sheet":
        """Without the empty columns past `width`, which a separator at the end of each row makes."""
        width = max(width, self.used_width)
        return replace(self, names=self.names[:width], columns=self.columns[:width])

    def keep(self, rows: Array) -> "Sheet":
        """The rows where the mask is true."""
        return replace(self, columns=[cells.filter(rows) for cells in self.columns], rows=self.rows[rows])
