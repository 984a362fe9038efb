"""New rows with their predictions, as a file."""

import io
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from fedloom.data.examples import Array, Examples
from fedloom.data.fills import Encoding
from fedloom.errors import DataError, SettingError, quoted
from fedloom.readers.images import ImageSource, from_image_folder
from fedloom.readers.table import from_table
from fedloom.readers.table.notation import fold
from fedloom.readers.table.read import read_sheets, tables_of
from fedloom.readers.table.selection import as_keys
from fedloom.readers.table.sheet import Key, Reading
from fedloom.storage import atomic
from fedloom.tables import write_columns

_IMAGES_AT_ONCE = 256
_MOST_IN_A_SHEET = 2**20 - 1
_LAYOUT = ("header", "decimal", "sheet", "separator")


def check_destination(path: Path, source: Any, encoding: Encoding) -> None:
    if path.suffix.lower() not in ("", ".csv", ".txt", ".xlsx", ".parquet"):
        raise SettingError(
            f"{quoted(path)} is of no kind that is written. End its name in .csv, .xlsx or .parquet."
        )
    tables = tables_of(source).values() if encoding["kind"] == "table" and path.is_file() else ()
    for table in (Path(each).expanduser() for each in tables if isinstance(each, str | PathLike)):
        if table.exists() and path.samefile(table):
            raise SettingError(
                f"{quoted(path)} holds the rows to score, and would be lost. Write to another file."
            )


def parts_to_score(
    source: Any, encoding: Encoding, keep: Sequence[Key] | None, reading: Mapping[str, Any]
) -> Iterator[tuple[Examples, dict[str, Array]]]:
    """The rows in their order, a part at a time, each beside the columns that say which rows they are."""
    if encoding["kind"] == "images":
        if keep or reading:
            raise SettingError(
                f"{next(iter(reading), 'keep')} is for tables. Images are known by their files' names."
            )
        images, root = from_image_folder(source, like=encoding).source, Path(source).expanduser().absolute()
        assert isinstance(images, ImageSource)
        for start in range(0, len(images.files), _IMAGES_AT_ONCE):
            rows = np.arange(start, min(start + _IMAGES_AT_ONCE, len(images.files)))
            names = [images.files[row].relative_to(root).as_posix() for row in rows.tolist()]
            yield replace(images, rows={"all": rows}).read("all"), {"file": np.array(names, object)}
        return
    kept = _unused(source, encoding, reading) if keep is None else keep
    tables = from_table(source, label=None, like=encoding, **reading)
    # Read apart, since a feature may be kept too, and is then wanted as it was written.
    written = (
        from_table(source, label=None, like=_only_text(encoding), keep=kept, **reading) if kept else None
    )
    for name in tables:
        columns = {key: column for key, column in written.peek(name).items() if key != "x"} if written else {}
        count = len(tables.peek(name)["x"])
        own = {"table": np.full(count, name, object)} if len(tables) > 1 else {}
        yield tables.peek(name), own | (columns or {"row": np.arange(1, count + 1)})


def _only_text(encoding: Encoding) -> Encoding:
    return {key: value for key, value in encoding.items() if key not in ("embed", "replace")} | {
        "features": []
    }


def _unused(source: Any, encoding: Encoding, reading: Mapping[str, Any]) -> list[str]:
    """The columns that every table has and that are no features. Among them are the rows' ids."""
    if not encoding["has_header"]:
        return []
    used = [name for feature in encoding["features"] for name in feature.get("columns", [feature["name"]])]
    layout = Reading(**{key: reading[key] for key in _LAYOUT if key in reading}, names=used)
    first, *others = read_sheets(source, layout, reading.get("skip"), reading.get("charset")).values()
    taken = {*map(fold, [*used, "x", "y"]), *map(fold, map(str, as_keys(encoding["label"])))}
    return [
        name for name in first.names if fold(name) not in taken and all(each.has(name) for each in others)
    ]


def write_scored(path: Path, columns: Mapping[str, Array]) -> None:
    """As CSV, or as a workbook or Parquet if the name ends so."""
    if path.suffix.lower() == ".parquet":
        import pyarrow as pa
        from pyarrow import parquet

        parquet.write_table(pa.table(dict(columns)), content := io.BytesIO())
    elif path.suffix.lower() == ".xlsx":
        _workbook(columns, path).save(content := io.BytesIO())
    else:
        return write_columns(path, columns)
    return atomic.save(path, content.getvalue())


def _workbook(columns: Mapping[str, Array], path: Path) -> Any:
    import openpyxl
    from openpyxl.cell import WriteOnlyCell
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE

    if (count := len(next(iter(columns.values())))) > _MOST_IN_A_SHEET:
        raise DataError(
            f"{quoted(path)} would have {count:,} rows, which no sheet holds. Write CSV or Parquet."
        )
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet("scored")

    def cell(value: Any) -> Any:
        if not isinstance(value, str):
            return value
        text = WriteOnlyCell(sheet, ILLEGAL_CHARACTERS_RE.sub("\N{REPLACEMENT CHARACTER}", value))
        text.data_type = "s"  # Or "=1+1" would be a formula.
        return text

    for row in [columns, *zip(*(column.tolist() for column in columns.values()), strict=True)]:
        sheet.append(list(map(cell, row)))
    return book
