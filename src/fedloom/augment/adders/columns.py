"""Reading a client's columns, and writing new rows in the same form."""

import numpy as np

from fedloom.data.examples import SYNTHETIC, Array, Examples, count_rows, take
from fedloom.errors import DataError, quoted


def column_of(examples: Examples, name: str) -> Array:
    if name not in examples:
        raise DataError(f"There is no column {quoted(name)}, only {', '.join(map(quoted, examples))}.")
    return examples[name]


def feature_name(examples: Examples, chosen: str | None, label: str) -> str:
    """The column of numbers to make rows of: the chosen one, or "x", or the only one that could be meant."""
    if chosen is None:
        others = [name for name in examples if name not in (label, SYNTHETIC)]
        likely = [name for name in others if examples[name].ndim > 1] or others
        if "x" not in others and len(likely) != 1:
            raise DataError(
                f"Say which of {', '.join(map(quoted, examples))} holds the features, with column=."
            )
        chosen = "x" if "x" in others else likely[0]
    if column_of(examples, chosen).dtype.kind not in "biuf":
        raise DataError(
            f"{quoted(chosen)} must hold numbers in rows of one shape, not {examples[chosen].dtype}."
        )
    return chosen


def is_one_hot(labels: Array) -> bool:
    return labels.ndim == 2 and labels.shape[1] > 1


def classes_of(examples: Examples, label: str) -> Array:
    """Each row's class, from labels that are ids, text or one-hot. Numbers come back as int64."""
    labels = column_of(examples, label)
    numeric = labels.dtype.kind in "biuf"
    if is_one_hot(labels):
        if numeric and labels.min(initial=0) >= 0 and np.allclose(labels.sum(axis=1), 1, atol=1e-2):
            return np.asarray(labels.argmax(axis=1), np.int64)
    elif labels.size == len(labels):
        labels = labels.reshape(-1)
        if numeric and np.isfinite(labels).all() and np.array_equal(labels, labels.astype(np.int64)):
            return labels.astype(np.int64)
        if not numeric and all(isinstance(value, str | bytes) for value in labels):
            return labels
    raise DataError(
        f"{quoted(label)} does not hold one class a row, as whole numbers, text or one-hot rows. "
        "For any other target, use Add or Share."
    )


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
