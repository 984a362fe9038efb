"""How work is cut to suit an engine: a few compiled widths, and as many outputs and clients as memory holds."""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from fedloom.data.examples import Array
from fedloom.engines.engine import Batches, J

_NARROWEST = 32
MOST_OUTPUT_BYTES = 16 * 2**20
"""What is held of a client's outputs before they are measured, unless one batch has more."""


class Span(NamedTuple):
    """Consecutive steps of one width. A short batch is filled up with copies of its last row."""

    rows: Array
    """(steps, width) row numbers."""
    lengths: Array

    def part(self, steps: slice) -> "Span":
        return Span(self.rows[steps], self.lengths[steps])

    def unpadded(self, scores: Any, first: int = 0) -> Array:
        """The true rows, end to end, of an array that is shaped (steps, width, ...) from step `first` on."""
        steps, width = self.rows.shape
        rows = np.asarray(scores)[first : first + steps]
        if min(self.lengths.tolist(), default=width) == width:
            return rows.reshape(steps * width, *rows.shape[2:])
        return rows[np.arange(width) < self.lengths[:, None]]


def output_bytes(shapes: Iterable[tuple[int, ...]]) -> int:
    """About the size of a row's outputs, from each head's shape."""
    return sum(4 * math.prod(shape) for shape in shapes)


def in_parts(batches: Batches, row_bytes: int) -> Iterator[Batches]:
    """The same steps, in runs whose outputs of `row_bytes` a row are small enough to hold."""
    if len(batches.order) * row_bytes <= MOST_OUTPUT_BYTES:
        yield batches
        return
    row_bytes += sum(column[:1].nbytes for column in batches.rows.columns())
    steps, start = max(1, MOST_OUTPUT_BYTES // (row_bytes * int(batches.lengths.max()))), 0
    for first in range(0, len(batches.lengths), steps):
        lengths = batches.lengths[first : first + steps]
        picks = batches.order[start : start + lengths.sum()]
        pick = itemgetter(picks)
        rows, labels = batches.rows.map(pick), tuple(map(pick, batches.labels))
        yield batches._replace(rows=rows, order=np.arange(len(picks)), lengths=lengths, labels=labels)
        start += len(picks)


def packed(jobs: Iterable[J], size: Callable[[J], int], most: int, most_bytes: int) -> Iterator[list[J]]:
    """The jobs in order, in groups. One that is too large, or whose batches are still to be made, is by itself."""
    group: list[J] = []
    held = 0
    for job in jobs:
        needed = size(job) if isinstance(job.batches, list) else most_bytes + 1
        if group and (len(group) == most or held + needed > most_bytes):
            yield group
            group, held = [], 0
        group.append(job)
        held += needed
    if group:
        yield group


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
