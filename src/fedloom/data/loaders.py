"""The loaders that `from_files` uses when it is given none. None of them reads a pickle."""

import zipfile
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import IO

import numpy as np

from fedloom.data.examples import Examples, as_examples, count_rows
from fedloom.data.listing import split_name
from fedloom.data.table import read as tables
from fedloom.data.table.plain import keep_uneven, parsed_columns, typed_columns
from fedloom.data.table.sheet import Reading
from fedloom.errors import DataError, FedloomError, quoted

_TFRECORD = {".tfrecord", ".tfrecords", ".tfrec"}
_PICKLES = {".pkl", ".pickle", ".pt", ".pth", ".joblib"}
_SAMPLE = 100
SUFFIXES = {".npy", ".npz", *_TFRECORD, *tables.SUFFIXES}


class BuiltInLoader:
    """Reads any of a federation's files by its suffix."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._paths = paths

    def read(self, path: Path, where: str) -> Examples:
        if split_name(path)[1] in (".npy", ".npz"):
            return _read(path, where, {})
        uneven = {name for name, column in self._first.items() if column.dtype == object}
        return keep_uneven(_read(path, where, self._first), uneven)

    @cached_property
    def _first(self) -> Examples:
        """The first file that has rows. It settles names and kinds, whichever client is read first."""
        for path in self._paths:
            with suppress(DataError):
                examples = as_examples(_read(path, quoted(path), {}), quoted(path))
                if count_rows(examples):
                    return {name: column[:_SAMPLE].copy() for name, column in examples.items()}
        return {}

    def size(self, path: Path) -> int | None:
        """The rows, where the file's header gives them. A damaged file is left for `read` to name."""
        suffix = split_name(path)[1]
        with suppress(Exception):
            if suffix == ".npy":
                with path.open("rb") as file:
                    return _npy_shape(file)[0]
            if suffix == ".npz":
                with zipfile.ZipFile(path) as archive:
                    shapes = [_npy_shape(archive.open(name)) for name in archive.namelist()]
                (rows,) = {shape[0] for shape in shapes if shape}
                return rows
            if suffix in (".parquet", ".pq"):
                from pyarrow import parquet

                return int(parquet.read_metadata(path).num_rows)
        return None


def _read(path: Path, where: str, like: Examples) -> Examples:
    suffix = split_name(path)[1]
    if suffix in _PICKLES:
        raise DataError(f"{where} is a pickle, which can run code. If you trust it, open it with load=.")
    try:
        if suffix in (".npy", ".npz"):
            return _read_numpy(path, where)
        if suffix in _TFRECORD or ".tfrecord-" in path.name:
            from fedloom.formats.tfrecord import read_examples

            return read_examples(path)
        sheet = tables.read_file(path, Reading(), where)
        return typed_columns(sheet) if sheet.is_typed else parsed_columns(sheet, like)
    except FedloomError:
        raise
    except Exception as error:  # Each library has exceptions of its own for a damaged file.
        raise tables.unreadable(where, error) from error


def _npy_shape(file: IO[bytes]) -> tuple[int, ...]:
    npy = np.lib.format
    read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    return read(file)[0]


def _read_numpy(path: Path, where: str) -> Examples:
    with path.open("rb") as file:
        if not file.peek().startswith((b"\x93NUMPY", b"PK")):
            raise DataError(f"{where} is not a NumPy file. If it is damaged, copy or save it again.")
        try:
            content = np.load(file, allow_pickle=False)
            if not isinstance(content, np.ndarray):
                return {name: content[name] for name in content.files}
        except ValueError as error:
            if "allow_pickle" not in str(error):
                raise
            raise DataError(
                f"{where} holds pickled objects, which can run code. Save plain arrays with np.savez or, if "
                "you trust it, open it with load=."
            ) from error
    return {name: content[name] for name in content.dtype.names} if content.dtype.names else {"x": content}
