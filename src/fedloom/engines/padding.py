"""How batches of many lengths share a few compiled widths."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from fedloom.data.examples import Array
from fedloom.engines.engine import Batches

_NARROWEST = 32


class Span(NamedTuple):
    """Consecutive steps of one width. A short batch is filled up with copies of its last row."""

    rows: Array
    """(steps, width) row numbers."""
    lengths: Array

    def part(self, steps: slice) -> "Span":
        return Span(self.rows[steps], self.lengths[steps])

    def unpadded(self, scores: Any, first: int = 0) -> Array:
        """The true rows, end to end, of an array that is shaped (steps, width, ...) from step `first` on."""
        real = np.arange(self.rows.shape[1]) < self.lengths[:, None]
        rows: Array = np.asarray(scores)[first : first + len(real)][real]
        return rows


def padded_width(length: int, batch_size: int | None) -> int:
    """The batch size, unless a power of two holds the batch in less."""
    power = max(_NARROWEST, 1 << (length - 1).bit_length())
    return power if batch_size is None else min(power, batch_size)


def spans(batches: Batches, *, may_pad: bool) -> Iterator[Span]:
    lengths = batches.lengths.tolist()
    width_of = {n: padded_width(n, batches.batch_size) if may_pad else n for n in set(lengths)}
    step = row = 0
    for width, group in groupby(lengths, key=width_of.__getitem__):
        steps = len(list(group))
        counts = batches.lengths[step : step + steps]
        rows = int(counts.sum())
        yield _filled(batches.order[row : row + rows], counts, width)
        step, row = step + steps, row + rows


def one_span(batches: Batches) -> Span:
    """All the steps, at the width of the longest."""
    return _filled(
        batches.order, batches.lengths, padded_width(int(batches.lengths.max()), batches.batch_size)
    )


def _filled(order: Array, lengths: Array, width: int) -> Span:
    if len(order) < len(lengths) * width:
        starts = lengths.cumsum() - lengths
        order = order[starts[:, None] + np.minimum(np.arange(width), lengths[:, None] - 1)]
    return Span(order.reshape(len(lengths), width), lengths)
