"""Keeps XLA from fusing a value into those that read it, where it would be worked out again for each."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    """A call whose arguments and results are really in memory.

    On the CPU an optimization barrier is dropped before fusion, but the branch that it decides is not.
    """
    shapes = jax.eval_shape(function, *arguments)

    def never(*_: Any) -> Any:
        return jax.tree.map(lambda shape: jnp.zeros(shape.shape, shape.dtype), shapes)

    return lax.cond(lax.optimization_barrier(jnp.bool_(True)), function, never, *arguments)


def fenced(values: Any) -> Any:
    return apart(lambda same: same, values)
