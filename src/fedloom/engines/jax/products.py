"""A dense layer's product for a small batch. Its gradients transpose the batch, and never the larger kernel."""

import math
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from fedloom.engines.jax.reading import arrays_of

_NARROW = 16


def is_thin_product(equation: JaxprEqn) -> bool:
    """Whether it is `x @ kernel` in float32, with fewer rows in `x` than in the kernel."""
    if equation.primitive.name != "dot_general":
        return False
    x, kernel, y = arrays_of(equation)
    return bool(
        kernel.ndim == 2
        and equation.params["dimension_numbers"] == (((x.ndim - 1,), (0,)), ((), ()))
        and x.dtype == kernel.dtype == y.dtype == np.float32
        and 0 < math.prod(x.shape[:-1]) < kernel.shape[0] // 2
    )


def multiplied(x: Any, kernel: Any) -> Any:
    return _multiplied(x.reshape(-1, x.shape[-1]), kernel).reshape(*x.shape[:-1], kernel.shape[1])


@jax.custom_vjp
def _multiplied(x: Any, kernel: Any) -> Any:
    return x @ kernel


def _backward(kept: Any, gradient: Any) -> tuple[Any, Any]:
    x, kernel = kept
    turned = _transposed(gradient)
    for_kernel = _transposed(turned @ x) if kernel.shape[1] < _NARROW else _transposed(x) @ gradient
    return _transposed(kernel @ turned), for_kernel


_multiplied.defvjp(lambda x, kernel: (x @ kernel, (x, kernel)), _backward)


def _transposed(matrix: Any) -> Any:
    """A real transposition, which XLA cannot fold back into the product on either side."""
    return lax.optimization_barrier(lax.optimization_barrier(matrix).T)
