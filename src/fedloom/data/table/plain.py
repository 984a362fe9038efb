"""A table's columns under their own names, with nothing encoded or filled in."""

from collections.abc import Container, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from fedloom.data.examples import Array, Examples
from fedloom.data.table.cells import as_numbers, as_words, is_text
from fedloom.data.table.sheet import Sheet, fold
from fedloom.errors import DataError, quoted


def typed_columns(sheet: Sheet) -> Examples:
    """The columns of a data frame or a Parquet file, in the types that they have."""
    return {
        name: arrow_column(sheet.columns[sheet.find(name)], f"{sheet.where}: {quoted(name)}")
        for i, name in enumerate(sheet.names)
        if not (i in sheet.index and (not name or name.startswith("__index_level_")))
    }


def arrow_column(cells: Any, where: str) -> Array:
    """Numbers keep their type, lists of one length become an axis, and the rest are objects."""
    array = cells.combine_chunks() if isinstance(cells, pa.ChunkedArray) else cells
    array = array.storage if isinstance(array, pa.ExtensionArray) else array
    array = array.dictionary_decode() if pa.types.is_dictionary(array.type) else array
    kind = array.type
    if array.null_count and not (pa.types.is_floating(kind) or is_text(array)):
        if not (pa.types.is_integer(kind) or pa.types.is_boolean(kind) or kind == pa.null()):
            raise DataError(
                f"{where} has {array.null_count:,} missing values. Fill them in or drop those rows."
            )
        array = array.cast(pa.float64(), safe=False)
    if hasattr(array, "value_lengths"):
        values, lengths = arrow_column(array.flatten(), where), array.value_lengths().to_numpy()
        if len(set(lengths)) <= 1:
            return values.reshape(len(array), lengths[0] if len(array) else 0, *values.shape[1:])
        return np.fromiter(np.split(values, np.cumsum(lengths)[:-1]), object, len(array))
    if pa.types.is_nested(kind):
        raise DataError(f"{where} holds {kind}. Give each of its fields a column of its own.")
    if pa.types.is_decimal(kind):
        array = array.cast(pa.float64())
    if is_text(array):
        array = array.cast(pa.large_string()).fill_null("")
    return np.asarray(array.to_numpy(zero_copy_only=False))


def keep_uneven(examples: Examples, names: Container[str]) -> Examples:
    """Hold these columns as uneven rows, as another client does, though here the rows are of one length."""
    return {
        name: np.fromiter(column, object, len(column)) if name in names and column.ndim > 1 else column
        for name, column in examples.items()
    }


def parsed_columns(sheet: Sheet, like: Mapping[str, Array]) -> Examples:
    """The columns of a file of text: float64 with NaN for gaps, or text.

    A column that is in `like`, in any letter case, takes its name and its kind from there.
    """
    known = {fold(name): name for name in like}
    columns = {}
    for i, own_name in enumerate(sheet.names):
        if i in sheet.index:
            continue
        name = own_name if own_name in like else known.get(fold(own_name), own_name)
        words, rows = as_words(sheet, sheet.find(own_name))
        model = like.get(name, np.zeros(0))
        is_words = model.dtype == object
        is_numbers = model.dtype.kind == "f" and not np.isnan(model).all()
        if is_numbers or not (is_words or any(map(_is_code, words))):
            values = as_numbers(sheet, i, insist=is_numbers)
        else:
            values = None
        columns[name] = np.array(words, object)[rows] if values is None else values
    order = {name: place for place, name in enumerate(like)}
    return dict(sorted(columns.items(), key=lambda column: order.get(column[0], len(order))))


def _is_code(word: str) -> bool:
    """Whether a number would lose something of it: the zeros of 007, or the last digits of a long id."""
    return word.isdecimal() and (len(word) > 15 or (len(word) > 1 and word.startswith("0")))
