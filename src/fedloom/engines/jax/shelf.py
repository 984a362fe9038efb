"""Clients' rows on an accelerator. Columns that lie in memory for good are sent once, if they fit."""

import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from fedloom.data.examples import Array


class Shelf:
    def __init__(self, put: Callable[[Array], Any], capacity: int) -> None:
        self._put, self._capacity = put, capacity
        self._held: dict[tuple[int, tuple[int, ...]], Any] = {}
        self._lock = threading.Lock()

    def batches(self, columns: Sequence[Array], picks: Array) -> Any:
        """For each client `i`, the rows `picks[i]` of `columns[i]`, as one array on the device."""
        whole, firsts = columns[0].base, [_first_row(column, columns[0].base) for column in columns]
        if whole is None or None in firsts or (table := self._table(whole, columns[0].shape[1:])) is None:
            return self._put(np.stack([column[own] for column, own in zip(columns, picks, strict=True)]))
        return _rows_of(table, picks + np.array(firsts, np.int32)[:, None, None])

    def _table(self, whole: Array, row_shape: tuple[int, ...]) -> Any:
        key = id(whole), row_shape
        with self._lock:
            held = sum(table.nbytes for table in list(self._held.values()))
            if key not in self._held and held + whole.nbytes <= self._capacity:
                self._held[key] = self._put(whole.reshape(-1, *row_shape))
                weakref.finalize(whole, _forget, weakref.ref(self), key)
            return self._held.get(key)


@jax.jit
def _rows_of(table: Any, picks: Any) -> Any:
    return table[picks]


def _forget(shelf: "weakref.ref[Shelf]", key: Any) -> None:
    if alive := shelf():
        del alive._held[key]


def _first_row(column: Array, whole: Any) -> int | None:
    """Where the column begins, if it is some of the rows of an array that cannot change."""
    if not (isinstance(whole, np.ndarray) and column.base is whole and column.dtype == whole.dtype):
        return None
    if whole.flags.writeable or not (whole.flags.owndata and whole.flags.c_contiguous):
        return None
    row_bytes, offset = column[:1].nbytes, column.ctypes.data - whole.ctypes.data
    if not (column.flags.c_contiguous and row_bytes) or offset % row_bytes or whole.nbytes % row_bytes:
        return None
    return int(offset // row_bytes)
