"""A series as windows: what came before, and what comes next."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fedloom.data.examples import Array, Examples, column_of, count_rows, take
from fedloom.data.labels import groups_of
from fedloom.data.source import Source
from fedloom.data.splits import all_real
from fedloom.data.times import times_of
from fedloom.data.views import Changed, Unchanged, View
from fedloom.errors import DataError, quoted

_HOLE = 1.5
"""In usual steps. Months differ by less."""


@dataclass(eq=False)
class Windows(Changed):
    """`Federation.windows` describes the settings. With no hole in a series, its windows are a view of it."""

    parent: Source
    length: int
    horizon: int
    stride: int
    inputs: Sequence[str]
    label: str
    past_labels: bool
    order: str
    group: str | None
    regular: bool

    @property
    def span(self) -> int:
        return self.length + self.horizon

    def read(self, client_id: str) -> Examples:
        rows, where = all_real(self.parent, client_id), f"client {quoted(client_id)}"
        if not rows:
            return rows
        rows, starts = self._in_order(rows, where)
        series = {name: column_of(rows, name, where, "inputs") for name in self.inputs}
        labels = column_of(rows, self.label, where, "label") if self.past_labels else rows.get(self.label)
        if self.past_labels and labels is not None:
            both = series[self.inputs[0]], labels
            flat = [each.reshape(len(each), math.prod(each.shape[1:])) for each in both]
            series[self.inputs[0]] = np.hstack(flat, dtype=np.result_type(flat[0], np.float32))
        if labels is not None and labels.dtype.kind == "f" and len(starts):
            missing = np.asarray(np.isnan(labels).reshape(len(labels), -1).any(1))
            starts = starts[~_any_in(missing, starts + self.length - (not self.horizon), self.horizon or 1)]
        made = take(rows, starts + self.length - 1)
        made |= {name: _windows(column, starts, self.length) for name, column in series.items()}
        if labels is not None and self.horizon:
            made[self.label] = _windows(labels, starts + self.length, self.horizon)
        return made

    def _in_order(self, rows: Examples, where: str) -> tuple[Examples, Array]:
        """The rows, series by series, and the first row of each window that lies within an unbroken one."""
        count = count_rows(rows)
        if count < self.span:
            return rows, np.zeros(0, np.intp)
        times = times_of(rows, self.order, where)
        if times is None and self.regular and _has_holes(self.parent):
            raise DataError(
                f"{where}: its rows have been shuffled or some left out, and with no times a window could span "
                "the holes. Read a table with time=, or if the rows are events, pass regular=False."
            )
        groups = (
            np.zeros(count, int) if self.group is None else groups_of(rows, self.group, where, "group")[1]
        )
        order = np.lexsort([groups] if times is None else [times, groups])
        rows = rows if (order[1:] > order[:-1]).all() else take(rows, order)
        starts, breaks = np.arange(0, count - self.span + 1, self.stride), np.diff(groups[order]) != 0
        starts = starts[~_any_in(breaks, starts, self.span - 1)]
        if times is None or not self.regular or not len(starts) or breaks.all():
            return rows, starts
        steps = np.diff(times[order])
        if not steps[~breaks].all():
            raise DataError(
                f"{where} has several rows of one {quoted(self.order)}. If it holds several series, name their "
                "column with group=. If the rows are events, pass regular=False."
            )
        whole = starts[~_any_in(steps > _HOLE * np.median(steps[~breaks]), starts, self.span - 1)]
        if 2 * len(whole) < len(starts):
            raise DataError(
                f"{where}: {len(starts) - len(whole):,} of {len(starts):,} windows span a hole in "
                f"{quoted(self.order)}. Fill the holes, or if the rows come at uneven times, pass regular=False."
            )
        return rows, whole


def _has_holes(source: Source) -> bool:
    return source.has_holes or (isinstance(source, View) and _has_holes(source.parent))


def _any_in(flags: Array, starts: Array, length: int) -> Array:
    counts = np.concatenate([[0], np.cumsum(flags)])
    return np.asarray(counts[starts + length] > counts[starts])


def _windows(column: Array, starts: Array, length: int) -> Array:
    if not len(starts):
        return np.zeros((0, length, *column.shape[1:]), column.dtype)
    every = np.moveaxis(sliding_window_view(column, length, axis=0), -1, 1)
    step = starts[1] - starts[0] if len(starts) > 1 else 1
    return every[starts[0] : starts[-1] + 1 : step] if (np.diff(starts) == step).all() else every[starts]


def windows_in(source: Source) -> Windows | None:
    """The windows beneath any `map`, `cache` and `select`."""
    while isinstance(source, Changed | Unchanged) and not isinstance(source, Windows):
        source = source.parent
    return source if isinstance(source, Windows) else None
