"""A column of labels as classes, however it is written; and class names, with the numbers that stand for them."""

import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from fedloom.data.examples import Array, Examples, column_of
from fedloom.data.limits import MAX_CLASSES, at_most
from fedloom.errors import DataError, SettingError, quoted, whole_number

# Fractional labels with more distinct values than this are taken for measurements.
MOST_FRACTIONAL_CLASSES = 100
_USUAL_BINS = 10
_Number = int | float | np.integer | np.floating


def classes_of(examples: Examples, name: str, where: str, argument: str = "label") -> tuple[list[Any], Array]:
    """The distinct labels of a column, sorted, and each row's position among them.

    Labels are numbers or text, shaped `(n,)` or `(n, 1)`, or one-hot rows. Whole floats become ints.
    """
    column, where = column_of(examples, name, where, argument), f"{where}: {quoted(name)}"
    if column.size != len(column):
        if not (
            column.ndim == 2 and column.dtype.kind in "biuf" and np.allclose(column.sum(1), 1, atol=1e-2)
        ):
            raise DataError(
                f"{where} has rows of shape {column.shape[1:]} that are not one-hot. "
                "Name a column that holds one class a row."
            )
        column = column.argmax(axis=1)
    values, codes = _distinct(column.reshape(-1), where)
    if len(values) > MOST_FRACTIONAL_CLASSES and any(isinstance(value, float) for value in values):
        raise DataError(
            f"{where} has {len(values):,} distinct fractional values, so it does not hold classes. "
            f"Bin it into a new column, with np.digitize for example, and set {argument} to that."
        )
    return values, codes


def strata_of(examples: Examples, name: str, where: str, bins: int | None) -> tuple[list[Any], Array]:
    """As `classes_of`, which also takes several labels a row, by the rarest; and quantities, by their quantiles."""
    column = column_of(examples, name, where, "label")
    if bins is None:
        try:
            return classes_of(examples, name, where)
        except DataError:
            is_flags = column.ndim == 2 and column.dtype.kind in "biuf" and np.isin(column, (0, 1)).all()
            if not (is_flags or (column.dtype.kind == "f" and np.isfinite(column).all())):
                raise
        if is_flags:
            # Rows with no label at all are a class of their own.
            rarity = np.where(column, column.sum(0), np.inf)
            return _distinct(np.where(column.any(1), rarity.argmin(1), -1), where)
    count = whole_number("bins", _USUAL_BINS if bins is None else bins, 2, MAX_CLASSES)
    if column.dtype.kind not in "iuf" or not np.isfinite(column).all():
        raise DataError(
            f"{where}: bins are for finite numbers, which {quoted(name)} does not hold throughout."
        )
    values = column.reshape(len(column), -1).mean(1)
    return _distinct(np.searchsorted(np.sort(values), values) * count // len(values), where)


def groups_of(examples: Examples, name: str, where: str, argument: str) -> tuple[list[Any], Array]:
    """The distinct values of a column of ids, sorted, and each row's position among them."""
    column, where = column_of(examples, name, where, argument), f"{where}: {quoted(name)}"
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


def rows_by_code(codes: Array, count: int, order: Array | None = None) -> list[Array]:
    """For each code below `count`, the rows that have it: ascending, or as they come in `order`."""
    rows = np.argsort(codes if order is None else codes[order], kind="stable")
    ends = np.cumsum(np.bincount(codes, minlength=count))
    return np.split(rows if order is None else order[rows], ends)[:-1]


def class_name(value: object) -> str:
    """A label as text, with its accents composed: macOS gives file names with them apart."""
    return str(_class_value(value))


def _class_value(value: object) -> str | int:
    if isinstance(value, _Number) and not isinstance(value, bool) and float(value).is_integer():
        return int(value)
    text = value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
    return unicodedata.normalize("NFC", text)


def class_values(classes: Iterable[object] | None) -> list[str | int] | None:
    """The user's `classes=` as distinct names or whole numbers, in a fixed order."""
    if classes is None:
        return None
    if isinstance(classes, str | bytes | Mapping) or not isinstance(classes, Iterable):
        raise SettingError(f'classes must list the labels, as in ["cat", "dog"], not {classes!r}.')
    values = list(map(_class_value, at_most(classes, MAX_CLASSES, "classes")))
    if not values or len(set(map(str, values))) < len(values):
        raise SettingError(f"classes must list each label once, not {values!r}.")
    if isinstance(classes, set | frozenset):
        values.sort(key=lambda value: (isinstance(value, str), value))
    return values


def as_classes(classes: Iterable[object] | None) -> list[str] | None:
    """The user's `classes=` as names."""
    values = class_values(classes)
    return None if values is None else list(map(str, values))


def holds_text(labels: Array) -> bool:
    return labels.dtype == object and any(isinstance(label, str | bytes) for label in labels.flat)


def with_numbered_labels(
    examples: Examples, classes: Sequence[str | int] | None, where: str, *, only_classes: bool = False
) -> Examples:
    """The examples with `y` as places in `classes`. Text is looked up, and so are numbers among numbers.

    Numbers that are places already may also be negative or fractional, unless `only_classes`.
    """
    if classes is None or (labels := examples.get("y")) is None or not labels.size:
        return examples
    if holds_text(labels):
        return examples | {"y": number_by(classes, labels, where)}
    if labels.dtype.kind not in "iuf" or labels.size != len(labels):
        return examples
    places = range(len(classes))
    if all(isinstance(value, int) for value in classes) and (only_classes or list(classes) != list(places)):
        return examples | {"y": number_by(classes, labels, where)}
    # Labels that count from 1 would otherwise go under their neighbours' names.
    if (outside := ~np.isin(labels, places) if only_classes else labels >= len(classes)).any():
        raise DataError(
            f"{where}: the label {labels[outside].max()} is not a place in classes=, which run from 0 to "
            f"{len(classes) - 1}. Number the labels from 0, or list them as they are, as in classes=[1, 2, 3]."
        )
    return examples


def number_by(classes: Sequence[str | int], labels: Array, where: str) -> Array:
    """Labels as their int64 places in `classes`."""
    places = {str(name): place for place, name in enumerate(classes)}
    codes = {label: places.get(class_name(label)) for label in dict.fromkeys(labels.flat)}
    for label, code in codes.items():
        if code is None:
            raise DataError(
                f"{where}: the label {quoted(class_name(label))} is not one of the classes "
                f"{', '.join(map(quoted, classes[:20]))}. Fix it, or add it to the training classes."
            )
    return np.fromiter(map(codes.__getitem__, labels.flat), np.int64, labels.size).reshape(labels.shape)
