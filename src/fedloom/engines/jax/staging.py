"""Host arrays of a fixed size that XLA reads in place, so that clients of any size share one program."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from fedloom.data.examples import Array
from fedloom.engines.engine import Feed
from fedloom.engines.jax.steps import Steps
from fedloom.engines.padding import Span

_ALIGNMENT = 64


class Stage:
    """Room for `steps` batches of `width` rows. It serves one thread at a time."""

    def __init__(self, like: Feed, steps: int, width: int) -> None:
        self._steps, self._capacity = steps, steps * width
        self._rows = like.map(lambda column: _aligned((self._capacity, *column.shape[1:]), column.dtype))
        self._index, self._lengths = _aligned((steps, width), np.int32), _aligned((steps,), np.int32)

    def load(self, rows: Feed, span: Span) -> Iterator[tuple[Steps, Span]]:
        """Cut a span into pieces that fit. Each piece must have been run before the next is drawn."""
        pairs = list(zip(self._rows.columns(), rows.columns(), strict=True))
        # A small client is copied once, however many epochs it trains for.
        whole = len(rows.inputs[0]) <= min(self._capacity, span.rows.size)
        for room, column in pairs if whole else ():
            room[: len(column)] = column
        for start in range(0, len(span.lengths), self._steps):
            piece = Span(span.rows[start : start + self._steps], span.lengths[start : start + self._steps])
            count, index = len(piece.lengths), piece.rows
            if not whole:
                for room, column in pairs:
                    np.take(column, index.ravel(), axis=0, out=room[: index.size], mode="clip")
                index = np.arange(index.size).reshape(index.shape)
            self._index[:count], self._lengths[:count] = index, piece.lengths
            yield Steps(self._rows, self._index, self._lengths, np.int32(count)), piece


def _aligned(shape: tuple[int, ...], dtype: Any) -> Array:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(size + _ALIGNMENT, np.uint8)
    offset = -raw.ctypes.data % _ALIGNMENT
    return np.ndarray(shape, dtype, raw, offset)
