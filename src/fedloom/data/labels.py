"""Reading a column of labels as classes, however it is written."""

from typing import Any

import numpy as np

from fedloom.data.examples import Array, Examples, column_of
from fedloom.errors import DataError, quoted

# Fractional labels with more distinct values than this are taken for measurements.
MOST_FRACTIONAL_CLASSES = 100


def classes_of(examples: Examples, name: str, where: str, argument: str = "label") -> tuple[list[Any], Array]:
    """The distinct labels of a column, sorted, and each row's position among them.

    Labels are numbers or text, shaped `(n,)` or `(n, 1)`, or one-hot rows. Whole floats become ints.
    """
    column = column_of(examples, name, where, argument)
    if len(column) == 0:
        return [], np.zeros(0, np.intp)
    where = f"{where}: {quoted(name)}"
    labels = _one_label_a_row(column, where)
    values, codes = _distinct(labels, where)
    if len(values) > MOST_FRACTIONAL_CLASSES and any(isinstance(value, float) for value in values):
        raise DataError(
            f"{where} has {len(values):,} distinct fractional values, so it does not hold classes. "
            f"Bin it into a new column, with np.digitize for example, and set {argument} to that."
        )
    return values, codes


def groups_of(examples: Examples, name: str, where: str, argument: str) -> tuple[list[Any], Array]:
    """The distinct values of a column of ids, sorted, and each row's position among them."""
    column = column_of(examples, name, where, argument)
    where = f"{where}: {quoted(name)}"
    if column.size != len(column):
        raise DataError(f"{where} has rows of shape {column.shape[1:]}. Name a column with one id a row.")
    return _distinct(column.reshape(-1), where)


def _distinct(column: Array, where: str) -> tuple[list[Any], Array]:
    if column.dtype != object:
        unique, codes = np.unique(column, return_inverse=True)
        values = unique.tolist()
        if column.dtype.kind == "M":  # tolist gives a date, a time or a bare number, by the unit.
            values = [None if np.isnat(time) else str(time) for time in unique]
    else:
        try:
            # Sorting only the distinct values is many times faster than np.unique on objects.
            values = sorted(set(column))
        except TypeError:
            kinds = ", ".join(sorted({type(value).__name__ for value in column}))
            raise DataError(
                f"{where} holds {kinds}. Give every row one number, or every row text, with none missing."
            ) from None
        position = {value: code for code, value in enumerate(values)}
        codes = np.fromiter(map(position.__getitem__, column), np.intp, len(column))
        values = [value.item() if isinstance(value, np.generic) else value for value in values]
    if any(value is None or value != value for value in values):
        raise DataError(f"{where} has missing values. Drop those rows, or fill them in.")
    return [int(v) if isinstance(v, float) and v.is_integer() else v for v in values], codes


def _one_label_a_row(column: Array, where: str) -> Array:
    if column.size == len(column):
        return column.reshape(-1)
    if column.ndim == 2 and column.dtype.kind in "biuf" and np.allclose(column.sum(axis=1), 1, atol=1e-2):
        return np.asarray(column.argmax(axis=1))
    raise DataError(
        f"{where} has rows of shape {column.shape[1:]} that are not one-hot. "
        "Name a column that holds one class a row."
    )


def rows_by_code(codes: Array, count: int, order: Array | None = None) -> list[Array]:
    """For each code below `count`, the rows that have it: ascending, or as they come in `order`."""
    rows = (
        np.argsort(codes, kind="stable") if order is None else order[np.argsort(codes[order], kind="stable")]
    )
    return np.split(rows, np.cumsum(np.bincount(codes, minlength=count)))[:-1]
