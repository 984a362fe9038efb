"""Rows of results as a CSV file in which text stays text when a spreadsheet opens it."""

import csv
import io
import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from fedloom.errors import DataError, quoted
from fedloom.storage import atomic

# A spreadsheet shows these as they are written: a short whole number, or text that begins with a letter.
_SAFE = re.compile(r"(0|[1-9][0-9]{0,10})?\Z|[^\W\d]")
_FORMULA = re.compile(r"\s*(?![-+]?[0-9.,]*\Z)[-+=@]|[\t\r]")
_TRUTH_OR_DATE = re.compile(
    r"(true|false)\s*\Z|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}[-/., ]*\d", re.IGNORECASE
)


def write_csv(path: str | PathLike[str], rows: Sequence[Mapping[str, Any]]) -> None:
    """Write `csv_bytes(rows)` to `path`, and make its folder if need be."""
    _write(Path(path).expanduser(), csv_bytes(rows))


def write_columns(path: Path, columns: Mapping[str, Any]) -> None:
    """Arrays as a CSV file that is to be joined on its ids. Only text that would be a formula gets an apostrophe."""

    def cell(value: Any) -> Any:
        return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value

    rows = chain([columns], zip(*(column.tolist() for column in columns.values()), strict=True))
    _write(path, _encoded(map(cell, row) for row in rows))


def _write(path: Path, content: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists() and not path.is_file():
            path.write_bytes(content)  # A pipe or a device can only be written to.
        else:
            atomic.write(path.resolve(), content)
    except OSError as error:
        raise DataError(
            f"Cannot write {quoted(path)}: {error.strerror}. Close it if it is open, or choose another path."
        ) from error


def csv_bytes(rows: Sequence[Mapping[str, Any]]) -> bytes:
    """The rows in UTF-8, under a header of all their keys in the order first met.

    Text that a spreadsheet would take for a formula, a date or another number (`=1+1`, `3-4`, `007`) gets an
    apostrophe in front, so taking one leading apostrophe off always gives the text back. A missing value is
    empty, an undefined one is `NaN`, and lists and dicts are JSON.
    """
    columns = list(dict.fromkeys(key for row in rows for key in row))
    lines = chain([columns], (map(row.get, columns) for row in rows)) if columns else ()
    return _encoded(map(_cell, line) for line in lines)


def _encoded(lines: Iterable[Iterable[Any]]) -> bytes:
    text = io.StringIO(newline="")
    csv.writer(text).writerows(lines)
    content = text.getvalue()
    # Without the byte-order mark, Excel reads other letters in the machine's own encoding.
    return content.encode("utf-8" if content.isascii() else "utf-8-sig", "backslashreplace")


def _cell(value: Any) -> Any:
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    if isinstance(value, float) and not math.isfinite(value):
        # "-inf" would be a formula.
        return "NaN" if math.isnan(value) else "inf" if value > 0 else "'-inf"
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, list | tuple | dict):
        return json.dumps(value, ensure_ascii=False, default=_plain)
    text = str(value)
    return text if _SAFE.match(text) and not _TRUTH_OR_DATE.match(text) else f"'{text}"


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)
