"""What the adders share: how many rows to add, of which classes, and in what form."""

import math
import numbers
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any, Literal, TypeAlias

import numpy as np

from fedloom.augment.steps import Adder, Context
from fedloom.data.examples import Array, Examples, column_of, count_real_rows, count_rows, take
from fedloom.data.labels import classes_of
from fedloom.data.limits import MAX_CLASSES
from fedloom.errors import DataError, SettingError, quoted

Count: TypeAlias = int | float | Literal["balance"]
Labels: TypeAlias = Literal["all", "missing", "own"] | int | Sequence[int] | Sequence[str]

_MOST_ROWS, _MOST_BYTES = 10_000_000, 4 * 2**30


class ByClass(Adder):
    """An adder, as a frozen dataclass, that takes `labels` and `count`. Either may be None if that is its default."""

    labels: Any
    count: Any

    def __post_init__(self) -> None:
        if self.count is not None or type(self).count is not None:
            _check_count(self.count)
        if self.labels is not None or type(self).labels is not None:
            object.__setattr__(self, "labels", _checked_labels(self.labels))

    def __call__(self, examples: Examples, context: Context) -> Examples:
        return self._rows(examples, context) if count_rows(examples) else take(examples, slice(0))

    @abstractmethod
    def _rows(self, examples: Examples, context: Context) -> Examples:
        """The extra rows for a client that has some of its own."""

    def _check_offered(self, offered: Array, source: str) -> None:
        """Refuse a listed label that the source of rows could never give."""
        if isinstance(self.labels, tuple) and (unknown := set(self.labels) - set(offered.tolist())):
            raise SettingError(
                f"labels= asks for {sorted(unknown)}, but {source} has only {offered.tolist()}."
            )

    def _classes(self, held: Array, offered: Array) -> Array:
        """Those of the offered classes that `labels` means, for a client whose rows have the classes `held`."""
        if self.labels in ("own", "missing"):
            return offered[np.isin(offered, held, invert=self.labels == "missing")]
        return offered if self.labels in ("all", None) else offered[np.isin(offered, self.labels)]

    def _plan(self, held: Array, offered: Array, examples: Examples, rng: np.random.Generator) -> Array:
        """The class of each row to add: an even spread, or what brings each up to the client's largest class."""
        if not len(classes := self._classes(held, offered)):
            return classes
        if self.count != "balance":
            return np.resize(rng.permutation(classes), self._count_for(examples))
        sizes = dict(zip(*np.unique(held, return_counts=True), strict=True))
        largest = max(sizes.values())
        lacking = [int(largest - sizes.get(value, 0)) for value in classes]
        _within_limit(sum(lacking), examples)
        return np.repeat(classes, lacking)

    def _count_for(self, examples: Examples) -> int:
        """A whole number is rows; a float is a fraction of the client's real rows, rounded up."""
        if isinstance(self.count, numbers.Integral):
            return _within_limit(int(self.count), examples)
        return _within_limit(math.ceil(round(float(self.count) * count_real_rows(examples), 4)), examples)


def features_of(examples: Examples, name: str, where: str = "its rows") -> Array:
    """The column of numbers that new rows are to be made for."""
    column = column_of(examples, name, where, "column")
    if column.dtype.kind not in "biuf":
        raise DataError(
            f"{where}: {quoted(name)} must hold numbers in rows of one shape, not {column.dtype}."
        )
    return column


def row_classes(examples: Examples, label: str, where: str = "its rows") -> Array:
    """Each row's class, as text or an int64, from labels that may also be floats or one-hot."""
    values, codes = classes_of(examples, label, where)
    if any(isinstance(value, float) for value in values):
        raise DataError(f"{where}: {quoted(label)} holds fractions, so it does not hold classes.")
    return np.array([int(value) if isinstance(value, bool) else value for value in values])[codes]


def is_one_hot(labels: Array) -> bool:
    return labels.ndim == 2 and labels.shape[1] > 1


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
        made, fits = classes.reshape(-1, *labels.shape[1:]), classes.astype(labels.dtype) == classes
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
    rows = rng.integers(count_rows(examples), size=count_rows(made))
    return {name: made[name] if name in made else column[rows] for name, column in examples.items()}


def _check_count(count: object) -> None:
    if isinstance(count, str) and count == "balance":
        return
    if isinstance(count, bool) or not isinstance(count, numbers.Real) or not float(count) >= 0:
        raise SettingError(
            'count must be a number of rows (20), a fraction of the client\'s rows (0.5) or "balance", '
            f"not {count!r}."
        )
    if float(count) > _MOST_ROWS:
        raise SettingError(f"count is {count:,}, and the limit is {_MOST_ROWS:,} rows for one client.")


def _checked_labels(labels: object) -> Labels:
    """One of the three words, or a tuple of distinct labels."""
    if not isinstance(labels, str):
        listed = np.array(list(islice(labels, MAX_CLASSES + 1)) if isinstance(labels, Iterable) else [labels])
        if len(listed) > MAX_CLASSES:
            raise SettingError(f"labels lists more than the limit of {MAX_CLASSES:,} classes.")
        if listed.ndim == 1 and len(listed) and listed.dtype.kind in "biuU":
            return tuple(np.unique(listed if listed.dtype.kind == "U" else listed.astype(int)).tolist())
    elif labels in ("all", "missing", "own"):
        return labels
    raise SettingError(
        f'labels must be "all", "missing", "own", a class id or a list of them, not {labels!r}.'
    )


def _within_limit(rows: int, examples: Examples) -> int:
    """Refuse to add more rows like these than memory can be expected to hold."""
    size = rows * sum(column[:1].nbytes for column in examples.values())
    if rows > _MOST_ROWS or size > _MOST_BYTES:
        raise SettingError(
            f"count= asks for {rows:,} rows, of {size / 2**30:,.1f} GiB, and the limit for one client is "
            f"{_MOST_ROWS:,} rows and {_MOST_BYTES // 2**30} GiB. Give a smaller count."
        )
    return rows
