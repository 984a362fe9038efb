"""Read a file or a data frame into a sheet."""

import gzip
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fedloom.data.listing import existing, list_files
from fedloom.data.source import as_id
from fedloom.data.table.delimited import read_delimited
from fedloom.data.table.sheet import Reading, Sheet
from fedloom.data.table.workbook import read_workbook
from fedloom.errors import DataError, FedloomError, SettingError, quoted

_TEXT = {".csv", ".tsv", ".tab", ".txt", ".data", ".dat"}
SUFFIXES = {*_TEXT, ".xlsx", ".xlsm", ".parquet", ".pq", ".arrow", ".feather"}
MAX_INFLATED = 4 << 30
_NOT_TABLES = {
    b"\xd0\xcf\x11\xe0": "an old or a locked Excel file. Save it as .xlsx, with no password, or as CSV",
    b"BZh91AY": "packed with bzip2. Unpack it first",
    b"\xfd7zXZ": "packed with xz. Unpack it first",
    b'{"': "JSON. Read it into a DataFrame first",
    b'[{"': "JSON. Read it into a DataFrame first",
    b"\x93NUMPY": "a NumPy file. Read it with from_files",
    b"\x89HDF": "an HDF5 file. Read it with fedloom.load or from_files",
    b"SQLite format": "an SQLite file. Read it with fedloom.load, or query it into a DataFrame",
}


def read_sheets(source: Any, reading: Reading) -> dict[str, Sheet]:
    """The tables of a source by client id. One table alone is "all"."""

    def read(table: Any, where: str) -> Sheet:
        if is_frame(table):
            return read_frame(table, reading, where)
        if not isinstance(table, str | os.PathLike):
            raise SettingError(
                f"from_table takes files and DataFrames, but {where} is {type(table).__name__}. "
                "For columns that are arrays, use from_arrays or wrap them in pyarrow.table(...)."
            )
        return read_file(existing(table), reading, quoted(table))

    is_path = isinstance(source, str | os.PathLike)
    if is_path and os.path.isfile(os.path.expanduser(source)):  # noqa: PTH111, PTH113
        return {"all": read(source, "")}
    if is_frame(source) or not (is_path or isinstance(source, Iterable)) or hasattr(source, "read"):
        return {"all": read(source, "the table")}
    if isinstance(source, Sequence) and any(map(is_frame, source)):
        source = dict(enumerate(source))
    tables = source if isinstance(source, Mapping) and source else list_files(source, SUFFIXES)
    return {as_id(key): read(table, f"table {quoted(key)}") for key, table in tables.items()}


def read_file(path: Path, reading: Reading, where: str) -> Sheet:
    """A table's file, of a kind that is told by its first bytes."""
    try:
        with path.open("rb") as file:
            start = file.read(16)
        if start.startswith(b"PK\x03\x04"):
            return read_workbook(path, reading, where)
        if start.startswith(b"PAR1") and not start.decode("latin-1").isprintable():
            from pyarrow import parquet

            with parquet.ParquetFile(path, page_checksum_verification=True) as source:
                return read_frame(source.read(), reading, where)
        if start.startswith(b"ARROW1\0"):
            with pa.OSFile(os.fsencode(path)) as source:
                table = pa.ipc.open_file(source).read_all()
            table.validate(full=True)
            return read_frame(table, reading, where)
        for magic, kind in _NOT_TABLES.items():
            if start.startswith(magic):
                raise DataError(f"{where} is {kind}.")
        is_packed = start.startswith(b"\x1f\x8b")
        data = _inflate(path, where) if is_packed else path.read_bytes()
    except FedloomError:
        raise
    except Exception as error:  # Each library has exceptions of its own for a damaged file.
        raise unreadable(where, error) from error
    return read_delimited(data, None if is_packed else path, reading, where)


def unreadable(where: str, error: Exception) -> DataError:
    return DataError(
        f"{where} cannot be read ({type(error).__name__}: {quoted(str(error)[:200])}). "
        "If it is cut short or damaged, copy or save it again."
    )


def _inflate(path: Path, where: str) -> bytes:
    blocks, size = [], 0
    with gzip.open(path) as file:
        while block := file.read(1 << 24):
            blocks.append(block)
            if (size := size + len(block)) > MAX_INFLATED:
                raise DataError(f"{where} unpacks to more than {MAX_INFLATED >> 30} GiB. Unpack it first.")
    return b"".join(blocks)


def is_frame(source: object) -> bool:
    return hasattr(source, "__arrow_c_stream__") or (hasattr(source, "iloc") and hasattr(source, "columns"))


def read_frame(frame: Any, reading: Reading, where: str) -> Sheet:
    """A pandas or polars DataFrame, or anything else that can give an Arrow table."""
    if hasattr(frame, "iloc") and hasattr(frame, "columns"):
        series = [frame.iloc[:, i] for i in range(frame.shape[1])]
        levels = [frame.index.get_level_values(i) for i, name in enumerate(frame.index.names) if name]
        levels = [level for level in levels if level.name not in frame.columns]
        names = [str(column.name) for column in series + levels]
        columns = [_from_pandas(column) for column in series + levels]
        index = [str(level.name) for level in levels]
    else:
        try:
            frame = pa.table(frame)
        except (pa.ArrowException, TypeError, ValueError) as error:
            raise DataError(f"{where} is not a table of named columns: {error}") from error
        names, columns = frame.column_names, frame.columns
        index = (frame.schema.pandas_metadata or {}).get("index_columns", [])
    return Sheet(
        where,
        [name.strip() for name in names],
        columns,
        rows=np.arange(len(frame)),
        index=[i for i, name in enumerate(names) if name in (*index, "Unnamed: 0") or not (i or name)],
        decimal=reading.decimal,
        is_typed=True,
    )


def _from_pandas(series: Any) -> pa.ChunkedArray:
    try:
        cells = pa.array(series, from_pandas=True)
    except (pa.ArrowException, OverflowError):
        # Numbers and words in one column are judged as they would be in a file.
        cells = pa.array([str(value) for value in series], mask=np.asarray(series.isna()))
    return cells if isinstance(cells, pa.ChunkedArray) else pa.chunked_array([cells])
