"""Reading a client's columns, and writing new rows in the same form."""

import numpy as np

from fedloom.data import labels as label_columns
from fedloom.data.examples import Array, Examples, column_of, count_rows, take
from fedloom.errors import DataError, quoted


def features_of(examples: Examples, name: str, where: str) -> Array:
    """The column of numbers that new rows are to be made for."""
    column = column_of(examples, name, where, "column")
    if column.dtype.kind not in "biuf":
        raise DataError(
            f"{where}: {quoted(name)} must hold numbers in rows of one shape, not {column.dtype}."
        )
    return column


def is_one_hot(labels: Array) -> bool:
    return labels.ndim == 2 and labels.shape[1] > 1


def row_classes(examples: Examples, label: str, where: str = "its rows") -> Array:
    """Each row's class, as text or an int64, from labels that may also be floats or one-hot."""
    values, codes = label_columns.classes_of(examples, label, where)
    if any(isinstance(value, float) for value in values):
        raise DataError(f"{where}: {quoted(label)} holds fractions, so it does not hold classes.")
    return np.array([int(value) if isinstance(value, bool) else value for value in values])[codes]


def labels_like(classes: Array, labels: Array) -> Array:
    """Class ids in the shape and type of a client's own labels."""
    if labels.dtype.kind not in "biuf":
        raise DataError(
            "The labels are text, but a generator needs class ids. Number them, as classes= does."
        )
    if is_one_hot(labels):
        made = classes[:, None] == np.arange(labels.shape[1])
        fits = made.any(axis=1)
    else:
        made = classes.reshape(-1, *labels.shape[1:])
        fits = classes.astype(labels.dtype) == classes
    if not fits.all():
        raise DataError(
            f"Label {classes[~fits][0]} does not fit the client's labels, which are {labels.dtype} "
            f"of shape {labels.shape}. Check labels= and num_classes=."
        )
    return np.asarray(made, labels.dtype)


def draw_rows(classes: Array, wanted: Array, rng: np.random.Generator) -> Array:
    """A row of each wanted class. No row comes twice before every row of its class has come once."""
    rows = np.empty(len(wanted), np.intp)
    for value in np.unique(wanted):
        places = np.flatnonzero(wanted == value)
        rows[places] = np.resize(rng.permutation(np.flatnonzero(classes == value)), len(places))
    return rows


def complete(made: Examples, examples: Examples, rng: np.random.Generator) -> Examples:
    """`made` with the client's other columns, such as a writer's id, copied from random rows of its own."""
    others = {name: column for name, column in examples.items() if name not in made}
    filled = made | take(others, rng.integers(count_rows(examples), size=count_rows(made)))
    return {name: filled[name] for name in examples}


def no_rows(examples: Examples) -> Examples:
    return take(examples, slice(0))
