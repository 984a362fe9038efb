"""Learn how each column becomes numbers, and apply it. What is learned is JSON, so that it can be saved."""

import difflib
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any, TypeAlias

import numpy as np

from fedloom.data.examples import Array
from fedloom.errors import DataError, quoted, warn
from fedloom.readers.table.cells import as_numbers, as_words, has_padded_numbers, unit_of
from fedloom.readers.table.notation import MISSING, SPREADSHEET_ERRORS, respelled, two_spellings
from fedloom.readers.table.sheet import Key, Sheet, listed, replacing

Feature: TypeAlias = dict[str, Any]
"""`{"name", "fill"}` and any `"unit"` for numbers, where a fill of None leaves NaN, or `{"name", "categories"}`.

A part of a date is a number that also has its `"date"`, and the `"columns"` and `"format"` that it is read from.
"""

MAX_CATEGORIES = 10_000
MAX_WIDENING = 20
_VALUES_AT_ANY_WIDTH = 1 << 27
_MANY_CATEGORIES = 100
_FEW_ROWS = 20


@dataclass(frozen=True)
class Column:
    """One column, through the sheets of all clients."""

    name: str
    parts: Sequence[tuple[Sheet, int]]

    @classmethod
    def find(cls, key: Key, sheets: Sequence[Sheet]) -> "Column":
        # A position is looked up once: other tables may have their columns in another order.
        first = sheets[0].find(key)
        name = sheets[0].names[first]
        return cls(name, [(sheets[0], first), *((sheet, sheet.find(name)) for sheet in sheets[1:])])

    @property
    def first(self) -> Sheet:
        return self.parts[0][0]

    @property
    def sizes(self) -> list[int]:
        return [len(sheet.rows) for sheet, _ in self.parts]

    def locate(self, row: int) -> tuple[Sheet, int, int]:
        for sheet, column in self.parts:
            if row < len(sheet.rows):
                return sheet, row, column
            row -= len(sheet.rows)
        raise IndexError(row)

    def at(self, row: int) -> str:
        sheet, row, column = self.locate(row)
        return sheet.at(row, column)

    @cached_property
    def unit(self) -> str:
        return next((unit for part in self.parts if (unit := unit_of(*part)) is not None), "")

    def numbers(self, unit: str | None = None) -> Array:
        """Finite numbers, and NaN where one is missing. By default the unit is that of the first."""
        unit = self.unit if unit is None else unit
        return self._joined([as_numbers(*part, insist=True, unit=unit) for part in self.parts])

    def numbers_unless_words(self) -> Array | None:
        found = [as_numbers(sheet, column, unit=self.unit) for sheet, column in self.parts]
        if all(part is not None for part in found):
            return self._joined(found)
        counted = sum(int(np.count_nonzero(part == part)) for part in found if part is not None)
        worded = sum(size for size, part in zip(self.sizes, found, strict=True) if part is None)
        # If one client wrote words where the others wrote numbers, insisting names its file.
        return self.numbers() if counted and 10 * counted >= worded else None

    def _joined(self, parts: Sequence[Any]) -> Array:
        values: Array = parts[0] if len(parts) == 1 else np.concatenate(parts)
        if (infinite := np.isinf(values)).any():
            raise DataError(
                f"{self.at(int(infinite.argmax()))} is infinite. Take such values for missing ones with "
                'missing=["inf"], or give a constant for both with fill=.'
            )
        return values

    def words(self, *, numerals: bool) -> tuple[list[str], Array]:
        """The distinct words and each row's place among them. With `numerals`, 1.0 is the word 1."""
        places: dict[str, int] = {}
        codes = []
        for sheet, column in self.parts:
            words, rows = as_words(sheet, column)
            if numerals:
                words = (
                    ["" if sheet.reading.is_missing(w) else w for w in words]
                    if sheet.reading.missing
                    else words
                )
                words = [re.sub(r"^(-?[0-9]+)[.,]00?$", r"\1", word) for word in words]
            codes.append(np.array([places.setdefault(word, len(places)) for word in words], np.intp)[rows])
        return list(places), np.concatenate(codes)

    @cached_property
    def categories(self) -> tuple[list[str], Array]:
        return self.words(numerals=True)

    def word_in(self, row: int) -> str:
        return self.categories[0][int(self.categories[1][row])]

    def first_with(self, word: str) -> str:
        words, rows = self.categories
        return self.at(int(np.argmax(rows == words.index(word))))

    def codes(self, names: Sequence[str]) -> Array:
        """Each row's place in `names`, or -1. A word that is not there may be one of them, spelled otherwise."""
        words, rows = self.categories
        places: dict[str | None, int] = {name: place for place, name in enumerate(names)}
        if others := [word for word in words if word not in places and word.lower() not in MISSING]:
            places |= {word: places.get(meant, -1) for word, meant in respelled(others, names).items()}
        return np.array([places.get(word, -1) for word in words], np.intp)[rows]


def _learn_words(column: Column, *, declared: bool, is_label: bool = False) -> list[str]:
    """A column's sorted values. Unless the user `declared` them categories, suspicious ones are refused."""
    words, rows = column.categories
    words = [word for word in words if word.lower() not in MISSING]
    many = len(words) > _MANY_CATEGORIES or len(words) > max(_FEW_ROWS, len(rows) / 2)
    if len(words) > MAX_CATEGORIES or (many and not declared):
        raise column.first.error(
            f": column {quoted(column.name)} has {len(words):,} values in {len(rows):,} rows ({listed(words, 3)}), "
            f"as ids and free text do. List it in drop=, or in categorical=, which takes up to {MAX_CATEGORIES:,} "
            "values; or in embed=, to number them for an embedding."
        )
    if not declared and (pair := two_spellings(words)):
        raise _spelled_twice(column, *pair, is_label=is_label)
    if not declared and (error := next((word for word in words if word in SPREADSHEET_ERRORS), None)):
        raise DataError(
            f"{column.first_with(error)} holds the spreadsheet error {error}. Take it for a missing value with "
            f"missing=[{quoted(error)}], or leave the column out with drop=."
        )
    if all(re.fullmatch("-?[0-9]{1,18}", word) for word in words):
        return sorted(words, key=lambda word: (int(word), word))
    return sorted(words)


def _spelled_twice(column: Column, word: str, other: str, *, is_label: bool) -> DataError:
    fix = f"labels={{{quoted(word)}: {quoted(other)}}}" if is_label else replacing(column.name, word, other)
    return DataError(
        f"{column.first_with(word)}: {quoted(word)} is spelled {quoted(other)} elsewhere. Make them "
        f"one with {fix} or, if they do differ, list the column in categorical=."
    )


def learn_feature(column: Column, *, declared: bool, fill: float | None) -> tuple[Feature, Array | None]:
    """How to encode a column, and its numbers if it holds numbers."""
    values = None if declared else column.numbers_unless_words()
    if values is None:
        return {"name": column.name, "categories": _learn_words(column, declared=declared)}, None
    unit = {"unit": column.unit} if column.unit else {}
    return number_feature(column.name, values, fill) | unit, values


def number_feature(name: str, values: Array, fill: float | None) -> Feature:
    if fill is None:
        missing = np.isnan(values)
        present = values[~missing] if missing.any() else values
        fill = float(np.sum(present / len(present)))  # Dividing first cannot overflow.
        fill = float(np.clip(fill, present.min(), present.max())) if 0 < len(present) < len(values) else fill
    return {"name": name, "fill": None if math.isnan(fill) else float(fill)}


def encode(
    features: Sequence[Feature],
    columns: Sequence[Column],
    numbers: Sequence[Array | None],
    order: Array | None,
    *,
    by_mean: bool,
) -> tuple[Array, str]:
    """The float64 matrix, with a column for a number or a category, and a list of the columns with gaps.

    Its rows are in `order`, if there is one. Gaps stay NaN if they are filled `by_mean`.
    """
    widths = [len(feature.get("categories", "x")) for feature in features]
    rows, width, widest = sum(columns[0].sizes), sum(widths), columns[int(np.argmax(widths))]
    if width > MAX_WIDENING * len(widths) and rows * width > _VALUES_AT_ANY_WIDTH:
        raise DataError(
            f"{widest.first.where}: column {quoted(widest.name)} has {max(widths):,} categories, so x would be "
            f"{rows:,} by {width:,}, or {rows * width / 2**27:,.1f} GiB. Past 1 GiB, the limit is {MAX_WIDENING} "
            "columns of x for each feature. Leave it out with drop=, or number its values for an embedding with "
            "embed=."
        )
    x, by_place, filled = np.zeros((rows, width)), dict[int, Array](), []
    starts = accumulate([0, *widths])
    for place, feature, column, values in zip(starts, features, columns, numbers, strict=False):
        if values is None:
            codes = _category_codes(column, feature["categories"])
            codes = codes if order is None else codes[order]
            known = np.flatnonzero(codes >= 0)
            x[known, place + codes[known]] = 1
            continue
        missing = np.isnan(values)
        if feature["fill"] is not None and missing.any():
            filled.append(f"{quoted(column.name)} ({int(missing.sum()):,})")
            values = values if by_mean else np.where(missing, feature["fill"], values)
        by_place[place] = values
    places = slice(None) if len(by_place) == x.shape[1] else list(by_place)
    # A block at a time, so that the rows being written stay in the processor's cache.
    block = max(512, 2**16 // max(len(by_place), 1))
    for start in range(0, rows if by_place else 0, block):
        taken = slice(start, start + block) if order is None else order[start : start + block]
        x[start : start + block, places] = np.array([values[taken] for values in by_place.values()]).T
    filled = list(dict.fromkeys(filled))
    return x, ", ".join(filled[:12]) + (", ..." if len(filled) > 12 else "")


def _category_codes(column: Column, categories: Sequence[str]) -> Array:
    codes, (words, rows) = column.codes(categories), column.categories
    unseen = [words[i] for i in np.unique(rows[codes < 0]) if words[i].lower() not in MISSING]
    if len(unseen) == len(categories) > 1 and (codes < 0).all():
        raise DataError(
            f"{column.first_with(unseen[0])}: the values are {listed(unseen, 5)}, but in the training table they "
            f"are {listed(categories, 5)}. Say which is which, as in "
            f"{replacing(column.name, unseen[0], categories[0])}, or list them in missing=."
        )
    if unseen:
        place = column.first_with(unseen[0])
        warn(f"{place}: the training table had no {listed(unseen, 5)}, so all its columns are 0.")
    return codes


def encode_labels(
    column: Column, classes: list[str] | None, *, declared: bool, is_learned: bool
) -> tuple[Array, list[str] | None]:
    """`y`, and the names of its classes. With `is_learned`, no classes means that it holds numbers."""
    if classes is None and is_learned:
        return _number_labels(column, column.numbers()), None
    if classes is None and not declared and (values := column.numbers_unless_words()) is not None:
        _refuse_merged_codes(column, values)
        return _number_labels(column, values), None
    if classes is None:
        classes = _learn_words(column, declared=declared, is_label=True)
    codes = column.codes(classes)
    if (codes < 0).any():
        if (word := column.word_in(row := int(np.argmax(codes < 0)))).lower() in MISSING:
            raise _no_label(column, row)
        near = [*difflib.get_close_matches(word, classes, 1, 0), "..."][0]
        raise DataError(
            f"{column.at(row)}: {quoted(word)} is new; the classes are {listed(classes)}. Say which it is, as in "
            f"labels={{{quoted(word)}: {quoted(near)}}}, or map it to None to leave its rows out. If it is a class "
            "of its own, add it to classes= when you read the training table."
        )
    return codes.astype(np.int64), classes


def _number_labels(column: Column, values: Array) -> Array:
    """Whole numbers as int64, and others as they are."""
    if (missing := np.isnan(values)).any():
        raise _no_label(column, int(missing.argmax()))
    is_whole = bool(np.all(values == np.round(values)))
    if is_whole and (is_long := np.abs(values) > 2**53).any():
        if len(np.unique(values)) < len(column.categories[0]):
            raise DataError(
                f"{column.at(int(is_long.argmax()))}: the labels have more digits than a float tells apart. "
                "If they are names, list the column in categorical=."
            )
        is_whole = False
    return values.astype(np.int64) if is_whole else values.copy()


def _refuse_merged_codes(column: Column, values: Array) -> None:
    """As numbers, the labels 01 and 1 would be one."""
    if not any(has_padded_numbers(*part) for part in column.parts):
        return
    words, rows = column.categories
    seen: dict[float, str] = {}
    for word, value in zip(words, values[np.unique(rows, return_index=True)[1]].tolist(), strict=True):
        if word.isdecimal() and (other := seen.setdefault(value, word)) != word:
            raise _spelled_twice(column, word, other, is_label=True)


def _no_label(column: Column, row: int) -> DataError:
    word, (sheet, place, _) = column.word_in(row), column.locate(row)
    is_spelled = word != "" and word.lower() in MISSING
    hint = f" If {quoted(word)} is a class, list the classes in classes=." * is_spelled
    return DataError(
        f"{column.at(row)}: the label is missing{f' ({quoted(word)})' * bool(word)}. Leave out all such rows with "
        f"labels={{{quoted('' if is_spelled else word)}: None}}, or this one with {sheet.skipping(place)}.{hint}"
    )
