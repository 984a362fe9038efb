"""Rows from elsewhere, laid out as a client's own."""

import math

import numpy as np

from fedloom.data.examples import Array
from fedloom.errors import DataError

_COLOUR_CHANNELS = (3, 4)


def reshape_rows(rows: Array, shape: tuple[int, ...], what: str) -> Array:
    """`rows` with each row in `shape`, if they differ only in flatness, axes of one, or channels' place."""
    source, target = (tuple(size for size in row if size != 1) for row in (rows.shape[1:], shape))
    if source == target:
        return rows.reshape(len(rows), *shape)
    if len(source) == len(target) == 3:
        for start, end in ((0, 2), (2, 0)):
            moved = np.moveaxis(rows.reshape(len(rows), *source), start + 1, end + 1)
            if source[start] in _COLOUR_CHANNELS and moved.shape[1:] == target:
                return np.ascontiguousarray(moved).reshape(len(rows), *shape)
    mend = "Resize or reshape them first."
    if 1 in (len(source), len(target)) and math.prod(source) == math.prod(target):
        if not (len(source) == 3 and source[0] in _COLOUR_CHANNELS):
            return rows.reshape(len(rows), *shape)
        mend = "Flat colour images may run by pixel or by channel, so flatten them yourself, in that order."
    raise DataError(f"{what} has rows of shape {rows.shape[1:]}, where {shape} is needed. {mend}")
