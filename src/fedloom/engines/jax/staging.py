"""Host arrays of a fixed size that XLA reads in place, so that clients of any size share one program."""

import math
from typing import Any

import numpy as np

from fedloom.data.examples import Array
from fedloom.engines.engine import Feed
from fedloom.engines.jax.steps import Steps
from fedloom.engines.padding import Span

_ALIGNMENT = 64


class Stage:
    """Room for `steps` batches of `width` rows. It is not loaded again until those steps have run."""

    def __init__(self, like: Feed, steps: int, width: int) -> None:
        self._rows = like.map(lambda column: _aligned((steps * width, *column.shape[1:]), column.dtype))
        self._picks, self._lengths = _aligned((steps, width), np.int32), _aligned((steps,), np.int32)

    def load(self, rows: Feed, span: Span) -> Steps:
        picks, used = span.rows, len(span.lengths)
        pairs = zip(self._rows.columns(), rows.columns(), strict=True)
        if len(rows.inputs[0]) <= picks.size:
            # A small client is copied once, however many epochs it trains for.
            for room, column in pairs:
                room[: len(column)] = column
        else:
            for room, column in pairs:
                np.take(column, picks.ravel(), axis=0, out=room[: picks.size], mode="clip")
            picks = np.arange(picks.size).reshape(picks.shape)
        self._picks[:used], self._lengths[:used] = picks, span.lengths
        return Steps(self._rows, self._picks, self._lengths, np.int32(used))


def _aligned(shape: tuple[int, ...], dtype: Any) -> Array:
    raw = np.zeros(math.prod(shape) * np.dtype(dtype).itemsize + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, raw, -raw.ctypes.data % _ALIGNMENT)
