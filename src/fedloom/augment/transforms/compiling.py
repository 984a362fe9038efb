"""Runs a kernel through JAX on a few fixed batch sizes, or through NumPy where JAX will not do."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from fedloom.data.examples import Array
from fedloom.processes import is_forked

_ROWS = (1, 8, 32, 128)
"""Every batch is cut and padded to these, so an image shape costs four compilations at most."""
_VALUES = 1 << 19
"""The most values in a piece, unless one image is larger. Its intermediate arrays then stay in cache."""


def run_kernel(kernel: Callable[..., Any], images: Array, *settings: Array, compiled: bool) -> Array:
    """`kernel(xp, images, *settings)`, piece by piece, as a new array that may be read-only."""
    run = _start if compiled and images.dtype.isnative and not is_forked() else _in_numpy
    if len(images) == 1:
        return np.asarray(run(kernel, (images, *settings)))
    most = max(rows for rows in _ROWS if rows == 1 or rows * images[0].size <= _VALUES)
    pieces = [
        run(kernel, [array[start : start + most] for array in (images, *settings)])
        for start in range(0, len(images), most)
    ]
    # JAX works in the background until a piece is read. Only the last piece can have padding.
    return np.concatenate([np.asarray(piece) for piece in pieces], dtype=images.dtype)[: len(images)]


def _in_numpy(kernel: Callable[..., Any], arguments: Sequence[Array]) -> Any:
    with np.errstate(invalid="ignore"):
        return kernel(np, *arguments)


def _start(kernel: Callable[..., Any], arguments: Sequence[Array]) -> Any:
    import jax

    count = len(arguments[0])
    if missing := _ROWS[bisect_left(_ROWS, count)] - count:
        arguments = [np.concatenate([a, np.zeros((missing, *a.shape[1:]), a.dtype)]) for a in arguments]
    function = _compile(kernel, arguments[0].shape, arguments[0].dtype)
    wide = arguments[1].dtype == np.float64
    if wide == jax.enable_x64.value:
        return function(*arguments)
    with jax.enable_x64(wide):
        return function(*arguments)


@lru_cache(maxsize=128)
def _compile(kernel: Callable[..., Any], shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
    """A function of its own for each shape, so that dropping it from this cache frees its machine code."""
    import jax

    def traced(*arguments: Any) -> Any:
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            return kernel(jax.numpy, *arguments)

    return jax.jit(traced)
