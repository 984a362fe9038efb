"""Knowing windows that were cut elsewhere, by the values that neighbours share."""

import math
from collections import Counter

import numpy as np

from fedloom.data.examples import Array, Examples

_PAIRS_COMPARED = 32


def overlap_in(rows: Examples) -> int:
    """For windows that were cut elsewhere: how many later ones share values with each. For other rows, 0."""
    x = rows.get("x")
    if x is None or x.ndim not in (2, 3) or x.dtype.kind not in "iuf" or len(x) < 3:
        return 0
    firsts = np.unique(np.linspace(0, len(x) - 2, _PAIRS_COMPARED).astype(int))
    strides = Counter(_stride(x[at], x[at + 1]) for at in firsts)
    stride, pairs = max(((s, n) for s, n in strides.items() if s), key=lambda pair: pair[1], default=(0, 0))
    if 2 * pairs <= len(firsts):
        return 0
    ahead = rows["y"][0].size if "y" in rows and rows["y"].dtype != object else 1
    return int(math.ceil((x.shape[1] + ahead) / stride) - 1)


def _stride(window: Array, later: Array) -> int:
    """The least shift that lays one over the other. A blank margin, as images have, is no evidence."""
    begins = (window == later[0]) | (window != window)
    for shift in np.flatnonzero(begins.reshape(len(window), -1).all(1)[1:]) + 1:
        shared = window[shift:]
        if (shared != shared[0]).any() and np.array_equal(shared, later[:-shift], equal_nan=True):
            return int(shift)
    return 0
