"""Host arrays of a fixed size that XLA reads in place, so that clients of any size share one program."""

import math
from typing import Any, NamedTuple

import numpy as np

from fedloom.data.examples import Array
from fedloom.engines.engine import Feed
from fedloom.engines.jax.serial import Steps
from fedloom.engines.padding import Span

_ALIGNMENT = 64


class Room(NamedTuple):
    """How much one call takes."""

    steps: int
    width: int
    rows: int
    seats: int


class Stage:
    """One call's batches. It is not cleared until they have run."""

    def __init__(self, like: Feed, room: Room) -> None:
        self._room = room
        self._rows = like.map(lambda column: _aligned((room.rows, *column.shape[1:]), column.dtype))
        self._picks = _aligned((room.steps, room.width), np.int32)
        self._lengths = _aligned((room.steps,), np.int32)
        self._bounds = _aligned((room.seats + 1,), np.int32)
        self.clear()

    def clear(self) -> None:
        self.used = self._filled = self._bounds[:] = 0

    def put(self, seat: int, rows: Feed, span: Span) -> int:
        """Take on as many of these steps as there is room for, and say how many that is."""
        width, used, filled = self._room.width, self.used, self._filled
        steps, free = min(len(span.lengths), self._room.steps - used), self._room.rows - filled
        pairs = zip(self._rows.columns(), rows.columns(), strict=True)
        if (count := len(rows.inputs[0])) <= min(free, steps * width):
            # A small client is copied once, however many epochs it trains for.
            picks = span.rows[:steps]
            for room, column in pairs:
                room[filled : filled + count] = column
        else:
            steps = min(steps, free // width)
            count, picks = steps * width, np.arange(steps * width).reshape(steps, width)
            for room, column in pairs:
                column.take(span.rows[:steps].ravel(), 0, room[filled : filled + count], "clip")
        self.used, self._filled = used + steps, filled + count
        self._picks[used : self.used], self._lengths[used : self.used] = picks + filled, span.lengths[:steps]
        self._bounds[seat + 1] = self.used
        return steps

    def steps(self, marks: list[int]) -> Steps:
        return Steps(self._rows, self._picks, self._lengths, self._bounds, np.array(marks, np.int32))


def _aligned(shape: tuple[int, ...], dtype: Any) -> Array:
    raw = np.zeros(math.prod(shape) * np.dtype(dtype).itemsize + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, raw, -raw.ctypes.data % _ALIGNMENT)
