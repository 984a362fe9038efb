"""A client's rows: named NumPy columns of one length."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fedloom.errors import DataError, quoted

Array: TypeAlias = NDArray[Any]
# Text, bytes and rows of uneven length are one-dimensional columns of dtype object.
Examples: TypeAlias = dict[str, Array]

SYNTHETIC = "synthetic"
"""The boolean column that marks rows which an adder made. They never count as real."""


def as_examples(value: object, where: str) -> Examples:
    """A mapping of columns, or `(x, y)`, as checked examples. `where` begins any error message."""
    if isinstance(value, tuple) and len(value) == 2:
        value = {"x": value[0], "y": value[1]}
    if not isinstance(value, Mapping):
        raise DataError(
            f'{where}: expected a dict of columns, such as {{"x": ..., "y": ...}}, or a pair (x, y), '
            f"not {type(value).__name__}."
        )
    examples = {name: np.asarray(column) for name, column in value.items()}
    first = next(iter(examples), "")
    for name, column in examples.items():
        if column.ndim == 0:
            raise DataError(f"{where}: {quoted(name)} is one value. Every column needs one row an example.")
        if len(column) != len(examples[first]):
            raise DataError(
                f"{where}: {quoted(first)} has {len(examples[first])} rows but {quoted(name)} has "
                f"{len(column)}. Every column needs one row an example."
            )
    return examples


def count_rows(examples: Examples) -> int:
    return len(next(iter(examples.values()), ()))


def count_real_rows(examples: Examples) -> int:
    marks = examples.get(SYNTHETIC)
    made = int(np.count_nonzero(marks)) if marks is not None and marks.dtype == bool else 0
    return count_rows(examples) - made


def take(examples: Examples, rows: Array | slice) -> Examples:
    return {name: column[rows] for name, column in examples.items()}


def concatenate(parts: Sequence[Examples]) -> Examples:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def copy(examples: Examples) -> Examples:
    return {name: column.copy() for name, column in examples.items()}
