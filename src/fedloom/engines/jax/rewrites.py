"""Faster forms of two operations that XLA runs slowly on the CPU. They change one trace, and patch nothing."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from fedloom.engines.jax.reading import equations

_LARGEST_WINDOW = 9


def rewritten(function: Callable[..., Any], *arguments: Any, masks: bool) -> Any:
    """`function(*arguments)` with faster max-pooling and, if `masks`, faster random masks for dropout."""
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    results = _run(traced, jax.tree.leaves(arguments), masks=masks, in_mask=False)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _run(closed: ClosedJaxpr, arguments: Sequence[Any], *, masks: bool, in_mask: bool) -> list[Any]:
    jaxpr = closed.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *arguments], strict=True))

    def read(variables: Sequence[Any]) -> list[Any]:
        return [each.val if isinstance(each, Literal) else values[each] for each in variables]

    for equation in jaxpr.eqns:
        primitive, params, operands = equation.primitive, equation.params, read(equation.invars)
        if primitive.name == "jit" and _holds_something_to_rewrite(params["jaxpr"]):
            inside = in_mask or (masks and params["name"] == "_bernoulli")
            results = _run(params["jaxpr"], operands, masks=masks, in_mask=inside)
        elif (
            in_mask and primitive.name == "random_bits" and params["bit_width"] == 32 and not operands[0].ndim
        ):
            results = [_hashed_bits(operands[0], params["shape"])]
        elif _is_tiled_pooling(equation):
            results = [_pooled(operands[0], params["window_dimensions"])]
        else:
            with equation.ctx.manager:
                result = primitive.bind(*operands, **primitive.get_bind_params(params))
            results = result if primitive.multiple_results else [result]
        values.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars)


def _holds_something_to_rewrite(closed: ClosedJaxpr) -> bool:
    return any(
        each.primitive.name in ("random_bits", "reduce_window_max") for each in equations(closed.jaxpr)
    )


def _hashed_bits(key: Any, shape: tuple[int, ...]) -> Any:
    """Each position's number, through two rounds of MurmurHash3's finaliser with a word of the key in each."""
    words = jax.random.key_data(key)
    first = _mixed(words[0] ^ _mixed(words[-1]))
    second = _mixed(words[-1] + first)
    counter = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)
    return _mixed(_mixed(counter + first) ^ second)


def _mixed(bits: Any) -> Any:
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)


def _is_tiled_pooling(equation: JaxprEqn) -> bool:
    params = equation.params
    return (
        equation.primitive.name == "reduce_window_max"
        and tuple(params["window_dimensions"]) == tuple(params["window_strides"])
        and math.prod(params["window_dimensions"]) <= _LARGEST_WINDOW
        and not np.any(params["padding"])
        and {*params["base_dilation"], *params["window_dilation"]} == {1}
    )


def _pooled(x: Any, window: Sequence[int]) -> Any:
    """The maximum of each tile. At a tie the gradient goes to the first, as it does in XLA's own pooling."""
    counts = [size // side for size, side in zip(x.shape, window, strict=True)]
    whole = x[tuple(slice(count * side) for count, side in zip(counts, window, strict=True))]
    tiles = whole.reshape([n for pair in zip(counts, window, strict=True) for n in pair])
    best = None
    for place in itertools.product(*map(range, window)):
        value = tiles[tuple(index for at in place for index in (slice(None), at))]
        best = value if best is None else jnp.where((best >= value) | (best != best), best, value)
    return best
