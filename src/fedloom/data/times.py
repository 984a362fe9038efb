"""Rows in the order of time, and holding out the latest."""

from contextlib import suppress
from typing import Any

import numpy as np

from fedloom.data.examples import Array, Examples, column_of, count_rows, take
from fedloom.data.labels import groups_of, rows_by_code
from fedloom.data.overlap import overlap_in
from fedloom.data.source import Source
from fedloom.data.splits import all_real
from fedloom.data.views import View
from fedloom.errors import DataError, quoted

TIME = "time"
"""The column that `from_table(time=...)` makes. As an order, it also stands for rows that are in order already."""


def times_of(examples: Examples, name: str, where: str) -> Array | None:
    """A column of numbers, dates, or text that spells either, as numbers. None for the rows' own order."""
    if name == TIME and name not in examples:
        return None
    column = column_of(examples, name, where, "order")
    for kind in (np.float64, "datetime64[us]") if column.dtype.kind in "OUS" else ():
        with suppress(ValueError, TypeError):
            column = column.astype(kind)
            break
    if column.dtype.kind not in "iufM" or column.size != len(column):
        raise DataError(
            f"{where}: {quoted(name)} must hold one number or date a row, such as 2024-03-31. For a table's other "
            'dates, read it with from_table(..., time=), and pass order="time".'
        )
    if (column != column).any():
        raise DataError(f"{where}: {quoted(name)} has missing values. Drop those rows, or fill them in.")
    return column.ravel().astype(np.int64 if column.dtype.kind == "M" else column.dtype)


class Period(View):
    """Every client's latest rows, or those before them. Rows of one time stay on one side.

    The `fraction` and the `gap` count windows of `span` rows, of which no two on different sides share a row.
    With no times, each series that `group` names has latest rows of its own.
    """

    def __init__(
        self,
        parent: Source,
        order: str,
        fraction: float,
        gap: int,
        span: int,
        group: str | None,
        *,
        test: bool,
    ) -> None:
        super().__init__(parent)
        self._order, self._fraction, self._gap, self._span, self._test = order, fraction, gap, span, test
        self._group = group

    def read(self, client_id: str) -> Examples:
        examples, where = all_real(self.parent, client_id), f"client {quoted(client_id)}"
        if not (count := count_rows(examples)):
            return examples
        overlap = overlap_in(examples) if self._span == 1 else 0
        if (times := times_of(examples, self._order, where)) is not None:
            # Windows of several series may alternate in time, so their overlap is measured in it.
            reach = overlap * np.median(np.abs(np.diff(times))) if overlap else 0
            if not (times[1:] < times[:-1]).any():
                return take(examples, self._side(count, times, overlap, reach, where))
            order = np.argsort(times, kind="stable")
            rows = order[self._side(count, times[order], overlap, reach, where)]
            # A later split has to find the overlap again.
            return take(examples, np.sort(rows) if overlap else rows)
        if self._group is None:
            return take(examples, self._side(count, None, overlap, 0, where))
        groups, codes = groups_of(examples, self._group, where, "group")
        sides = [own[self._side(len(own), None, 0, 0, where)] for own in rows_by_code(codes, len(groups))]
        return take(examples, np.concatenate(sides))

    def _side(self, count: int, times: Array | None, overlap: int, reach: Any, where: str) -> slice:
        held = round(self._fraction * max(0, count - self._span + 1))
        cut = count - held - self._span + 1 if held else count
        gap = max(overlap, self._gap - self._span + 1) if cut < count else 0
        if times is not None and cut < count:
            ends = [np.searchsorted(times, times[cut], side) for side in ("left", "right")]
            if not (inner := [int(end) for end in ends if 0 < end < count]):
                raise DataError(
                    f"{where}: all its rows have one {quoted(self._order)}, so none is the latest."
                )
            cut = min(inner, key=lambda end: abs(end - cut))
            gap = max(gap, int((times[cut] - times[:cut] <= reach).sum()))
        if gap and cut - gap < self._span:
            raise DataError(
                f"{where} has {count:,} rows, so gap={max(gap, self._gap)} leaves it none to train on."
            )
        return slice(cut, None) if self._test else slice(cut - gap)
