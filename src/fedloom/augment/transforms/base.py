"""What our transforms share: their common arguments, and finding the images in a batch."""

import math
import numbers
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from fedloom.augment.images import check_layout, layout_of_batch, to_channels_last
from fedloom.augment.ranges import as_numbers, checked_range
from fedloom.augment.steps import Context
from fedloom.data.examples import Array, Examples, copy, count_rows, uneven_names
from fedloom.errors import DataError, SettingError, quoted, real_number

Lengths: TypeAlias = Sequence[int] | Array
Fill: TypeAlias = str | float | tuple[float, ...]


class OnColumn:
    """A transform of ours, as a frozen dataclass. It works on `column`, or else on the model's first input."""

    column: str | None
    _fills: tuple[str, ...] = ("background", "edge")
    _ranges: tuple[Any, ...] = ()
    """What it takes for `fill` and `value_range`, besides finite numbers."""

    def __post_init__(self) -> None:
        given = vars(self)
        check_layout(given.get("layout"))
        if "p" in given:
            real_number(f"{type(self).__name__}: p", given["p"], 0, 1, ends="[]")
        if "fill" in given:
            object.__setattr__(self, "fill", _checked_fill(given["fill"], self._fills))
        if given.get("value_range") is not None:
            pair = as_numbers(given["value_range"])
            pair = pair if pair in self._ranges else checked_range(given["value_range"])
            object.__setattr__(self, "value_range", pair)
        self._check()

    def _check(self) -> None:
        """Refuse a bad value in an argument of its own."""


@dataclass(frozen=True, kw_only=True)
class BuiltIn(OnColumn, ABC):
    """A transform that changes each row with probability `p`, and can take many batches in one go."""

    p: float = 1.0
    column: str | None = None

    def __call__(self, batch: Examples, context: Context) -> Examples:
        rows = copy(batch)
        if count_rows(rows):
            self.run(rows, [count_rows(rows)], context)
        return rows

    @abstractmethod
    def run(self, rows: Examples, lengths: Lengths, context: Context) -> None:
        """Change `rows`, which are batches laid end to end, in place."""

    def choose(self, count: int, rng: np.random.Generator) -> Array:
        """Which rows to change."""
        return np.ones(count, bool) if self.p == 1 else rng.random(count) < self.p


@dataclass(frozen=True, kw_only=True)
class PerImage(BuiltIn):
    """A step that changes each chosen image by itself."""

    layout: str | None = None

    def run(self, rows: Examples, lengths: Lengths, context: Context) -> None:
        name = column_name(rows, self.column, context)
        for part, layout in image_parts(rows, name, self.layout):
            # Images of uneven size would each need compiling.
            images, compiled = to_channels_last(part[name], layout), context._compiles and part is rows
            if self.p == 1:
                images[:] = self.change(images, context.rng, compiled)
            elif (chosen := self.choose(len(images), context.rng)).any():
                images[chosen] = self.change(images[chosen], context.rng, compiled)

    @abstractmethod
    def change(self, images: Array, rng: np.random.Generator, compiled: bool) -> Array:
        """Every one of these (rows, height, width, channels) changed."""


def column_name(rows: Examples, column: str | None, context: Context) -> str:
    """The column that a step works on."""
    name = context.inputs[0] if column is None else column
    if name not in rows:
        raise DataError(
            f"there is no column {quoted(name)}. Pass column= with one of {', '.join(map(quoted, rows))}."
        )
    return name


def numeric_parts(rows: Examples, name: str) -> list[Array]:
    """Arrays to write to: the column itself, or for rows of uneven shape, each as a batch of one."""
    column = rows[name]
    parts = [column]
    if column.dtype == object and column.ndim == 1:
        # The rows themselves may still be the source's, or be in a batch twice.
        for index, row in enumerate(column):
            column[index] = np.array(row)
        parts = [row[None] for row in column]
    if any(part.dtype.kind not in "biuf" for part in parts):
        raise DataError(f"{quoted(name)} does not hold numbers. Decode it first, with clients.map.")
    return parts


def image_parts(rows: Examples, name: str, layout: str | None) -> Iterator[tuple[Examples, str]]:
    """The columns to write to, and the layout of `name`. Images of uneven shape come one at a time."""
    if len(rows) == 1 and rows[name].dtype.kind in "biuf":
        yield rows, layout_of_batch(rows[name].shape, layout, f"in {quoted(name)}, ")
        return
    firsts = {other: rows[other][0] for other in uneven_names(rows)}
    names = {name, *(key for key, row in firsts.items() if row.ndim > 1 and row.dtype.kind in "biuf")}
    split = {key: numeric_parts(rows, key) for key in names}
    uneven = {key: parts for key, parts in split.items() if rows[key].dtype == object}
    singly = (
        {key: uneven[key][row] if key in uneven else column[row : row + 1] for key, column in rows.items()}
        for row in range(len(rows[name]))
    )
    for part in singly if uneven else [rows]:
        yield part, layout_of_batch(part[name].shape, layout, f"in {quoted(name)}, ")


def check_factors(step: Any, ends: str = "[)") -> None:
    """A step's `low` and `high` are factors, in that order."""
    name = type(step).__name__
    real_number(f"{name}: high", step.high, real_number(f"{name}: low", step.low, ends=ends))


def _checked_fill(fill: Any, words: Sequence[str]) -> Fill:
    """One of `words`, or a tuple of one number or of one a channel."""
    if isinstance(fill, str) and fill in words:
        return fill
    values = as_numbers([fill] if isinstance(fill, numbers.Real) else fill)
    if not values or not all(map(math.isfinite, values)):
        choices = ", ".join(map(quoted, words))
        raise SettingError(f"fill must be {choices}, a number, or one number a channel, not {fill!r}.")
    return values
