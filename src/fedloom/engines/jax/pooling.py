"""Max-pooling over tiles that do not overlap, as comparisons of slices."""

import itertools
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from fedloom.engines.jax.fence import fenced

_LARGEST_WINDOW = 9


def is_tiled_pooling(equation: JaxprEqn) -> bool:
    params = equation.params
    return (
        equation.primitive.name == "reduce_window_max"
        and tuple(params["window_dimensions"]) == tuple(params["window_strides"])
        and math.prod(params["window_dimensions"]) <= _LARGEST_WINDOW
        and not np.any(params["padding"])
        and {*params["base_dilation"], *params["window_dilation"]} == {1}
    )


def pooled(x: Any, window: Sequence[int]) -> Any:
    """The maximum of each tile. At a tie the gradient goes to the first, as it does in XLA's own pooling."""
    counts = [size // side for size, side in zip(x.shape, window, strict=True)]
    whole = x[tuple(slice(count * side) for count, side in zip(counts, window, strict=True))]
    tiles = whole.reshape([n for pair in zip(counts, window, strict=True) for n in pair])
    return _largest(tiles, tuple(window)).reshape(counts)


@partial(jax.custom_vjp, nondiff_argnums=(1,))
def _largest(tiles: Any, window: tuple[int, ...]) -> Any:
    return _forward(tiles, window)[0]


def _forward(tiles: Any, window: tuple[int, ...]) -> tuple[Any, Any]:
    """The maxima, and the place of each in its tile."""
    places = itertools.product(*map(range, window))
    values = [
        tiles[tuple(cut for at in place for cut in (slice(None), slice(at, at + 1)))] for place in places
    ]
    best = values[0]
    for value in values[1:]:
        best = jnp.maximum(best, value)
    winner = jnp.full(best.shape, len(values) - 1, jnp.int32)
    for number in reversed(range(len(values) - 1)):
        winner = jnp.where(values[number] == best, number, winner)
    kept: tuple[Any, Any] = fenced((best, winner))
    return kept


def _backward(window: tuple[int, ...], winner: Any, gradient: Any) -> tuple[Any]:
    shape = [n for pair in zip(winner.shape[::2], window, strict=True) for n in pair]
    # Counted where they are used, the places fold into the kernel. As a table they would be read.
    numbers: Any = 0
    for axis, side in enumerate(window):
        numbers = numbers * side + jax.lax.broadcasted_iota(jnp.int32, shape, 2 * axis + 1)
    return (jnp.where(winner == numbers, fenced(gradient), 0),)


_largest.defvjp(_forward, _backward)
