"""How many rows to add, and of which classes: the `count=` and `labels=` that the adders share."""

import math
import numbers
from collections.abc import Iterable, Sequence
from typing import Literal, TypeAlias

import numpy as np

from fedloom.data.examples import Array
from fedloom.errors import SettingError

Count: TypeAlias = int | float | Literal["balance"]
Labels: TypeAlias = Literal["all", "missing", "own"] | int | Sequence[int] | Sequence[str]


def check_count(count: object) -> None:
    if isinstance(count, str) and count == "balance":
        return
    if isinstance(count, bool) or not isinstance(count, numbers.Real) or not 0 <= float(count) < math.inf:
        raise SettingError(
            'count must be a number of rows (20), a fraction of the client\'s rows (0.5) or "balance", '
            f"not {count!r}."
        )


def checked_labels(labels: object) -> Labels:
    """One of the three words, or a tuple of distinct labels."""
    if isinstance(labels, str):
        if labels in ("all", "missing", "own"):
            return labels
    else:
        listed = np.asarray(list(labels) if isinstance(labels, Iterable) else [labels])
        if listed.ndim == 1 and len(listed) and listed.dtype.kind in "biuU":
            return tuple(np.unique(listed if listed.dtype.kind == "U" else listed.astype(int)).tolist())
    raise SettingError(
        f'labels must be "all", "missing", "own", a class id or a list of classes, not {labels!r}.'
    )


def check_offered(labels: Labels | None, offered: Array, source: str) -> None:
    """Refuse a listed label that the source of rows could never give."""
    if isinstance(labels, tuple) and (unknown := set(labels) - set(offered.tolist())):
        raise SettingError(f"labels= asks for {sorted(unknown)}, but {source} has only {offered.tolist()}.")


def rows_for(count: int | float, real_rows: int) -> int:
    """A whole number is rows; a float is a fraction of the client's real rows, rounded up."""
    if isinstance(count, numbers.Integral):
        return int(count)
    return math.ceil(round(float(count) * real_rows, 4))


def choose_classes(labels: Labels, held: Array, offered: Array) -> Array:
    """Those of the offered classes that `labels` means, for a client whose rows have the classes `held`."""
    if labels == "all":
        return offered
    if labels in ("own", "missing"):
        return offered[np.isin(offered, held, invert=labels == "missing")]
    return offered[np.isin(offered, labels)]


def plan(count: Count, classes: Array, held: Array, real_rows: int, rng: np.random.Generator) -> Array:
    """The class of each row to add: an even spread, or what brings each up to the client's largest class."""
    if not len(classes):
        return classes
    if count == "balance":
        sizes = dict(zip(*np.unique(held, return_counts=True), strict=True))
        largest = max(sizes.values())
        return np.repeat(classes, [largest - sizes.get(value, 0) for value in classes])
    return np.resize(rng.permutation(classes), rows_for(count, real_rows))
