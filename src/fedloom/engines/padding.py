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

    def unpadded(self, scores: Any) -> Array:
        """The true rows, end to end, of an array that is shaped (steps or more, width, ...)."""
        real = np.arange(self.rows.shape[1]) < self.lengths[:, None]
        rows: Array = np.asarray(scores)[: len(real)][real]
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
        index = batches.order[row : row + rows]
        if rows < steps * width:
            starts = counts.cumsum() - counts
            index = index[starts[:, None] + np.minimum(np.arange(width), counts[:, None] - 1)]
        yield Span(index.reshape(steps, width), counts)
        step, row = step + steps, row + rows
