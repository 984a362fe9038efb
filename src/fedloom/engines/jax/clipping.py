"""The sum of many rows' clipped gradients, as one program."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from operator import itemgetter, methodcaller
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal, jaxpr_as_fun

from fedloom.engines.engine import Feed, Job, Scores
from fedloom.engines.jax.programs import compiled
from fedloom.engines.jax.rewrites import rewritten
from fedloom.engines.jax.steps import Planner
from fedloom.engines.jax.tracing import arrays_of
from fedloom.engines.keras.rows import of_row, seeds_for
from fedloom.engines.keras.step import Start, form_of, signature
from fedloom.engines.private import added
from fedloom.trees import Tree, each

_WIDTHS = 4, 8, 16, 24, 32, 48, 64
"""Poisson batches have any length, and each width is compiled."""
_MOST_VALUES = 2**27


def clipped_sum(
    planner: Planner, job: Job, start: Start, parameters: Tree, rows: Feed, norm: float, seed: int
) -> tuple[Tree, list[Scores]]:
    count, size = len(rows.inputs[0]), sum(array.size for array in parameters.values())
    widths = [width for width in _WIDTHS if width * size <= _MOST_VALUES] or [1]
    seeds, placed = seeds_for(planner.net, job, seed, count), each(planner.put, parameters)

    def parts() -> Iterator[tuple[Tree, list[Scores]]]:
        for first in range(0, count, widths[-1]):
            length = min(count - first, widths[-1])
            width = next(width for width in widths if width >= length)
            pick = itemgetter(first + np.minimum(np.arange(width), length - 1))
            arguments = (
                start,
                placed,
                list(map(pick, seeds)),
                rows.map(pick),
                np.int32(length),
                np.float32(norm),
            )
            key = "clipped", signature(rows), width, form_of(job)
            function = partial(_clipped, planner, job.objective)
            sums, scores = planner.cache.get(key, partial(compiled, function, *arguments))(*arguments)
            real = itemgetter((slice(length), 0))
            yield each(np.asarray, sums), [head.map(np.asarray).map(real) for head in scores]

    return added(parts())


def _clipped(
    planner: Planner,
    objective: Any,
    start: Start,
    parameters: Tree,
    seeds: Any,
    rows: Feed,
    length: Any,
    norm: Any,
) -> tuple[Tree, Any]:
    net = planner.net

    def differentiate(function: Any, parameters: Tree) -> Any:
        is_known = planner.device.platform == "cpu" and not net.unknown_layers
        function = partial(rewritten, function, masks=False) if is_known else function
        return jax.grad(function, has_aux=True)(parameters)

    def gradients(seeds: Any, row: Feed) -> Any:
        return of_row(net, differentiate, objective, start, parameters, seeds, row.map(itemgetter(None)))

    traced, (named, form) = jax.make_jaxpr(gradients, return_shape=True)(
        *jax.tree.map(itemgetter(0), (seeds, rows))
    )
    outputs = traced.jaxpr.outvars
    makers = {made: equation for equation in traced.jaxpr.eqns for made in equation.outvars}
    found = [_factors(makers, variable) for variable in outputs[: len(named)]]
    wanted = [*(variable for own, _ in found for variable in own), *outputs[len(named) :]]
    shorter = jaxpr_as_fun(traced.replace(jaxpr=traced.jaxpr.replace(outvars=wanted)))
    values = iter(jax.vmap(shorter)(*jax.tree.leaves((seeds, rows))))

    width = len(rows.inputs[0])
    stacks = [[next(values).reshape(width, -1).astype(net.float_type) for _ in own] for own, _ in found]
    sizes = jnp.sqrt(sum(math.prod(jnp.linalg.norm(x, axis=1) for x in own) ** 2 for own in stacks))
    # A gradient that is not finite counts as zero.
    counts = (jnp.isfinite(sizes) & (jnp.arange(width) < length))[:, None]
    shares = (norm / jnp.maximum(sizes, norm))[:, None]
    sums = []
    for own, (_, laid_out) in zip(stacks, found, strict=True):
        first, second = (jnp.where(counts, x, 0) for x in (shares * own[0] if own[1:] else shares, own[-1]))
        sums.append(laid_out(first.T @ second))
    return jax.tree.unflatten(jax.tree.structure((named, form)), [*sums, *values])  # type: ignore[no-any-return]


def _factors(makers: dict[Any, JaxprEqn], gradient: Any) -> tuple[list[Any], Callable[[Any], Any]]:
    """A row's gradient, or the two vectors whose outer product it is; and what gives their sum its form.

    A dense layer's is such a product, which is then never worked out for single rows.
    """
    maker = None if isinstance(gradient, Literal) else makers.get(gradient)
    shaped = methodcaller("reshape", gradient.aval.shape)
    if maker is None:
        return [gradient], shaped
    if maker.primitive.name == "dot_general":
        (summed, _), (batch, _) = maker.params["dimension_numbers"]
        if not batch and all(arrays_of(maker)[0].shape[axis] == 1 for axis in summed):
            return list(maker.invars), shaped
    if maker.primitive.name in ("transpose", "optimization_barrier") and len(maker.invars) == 1:
        own, inner = _factors(makers, maker.invars[0])
        order = maker.params.get("permutation", range(gradient.aval.ndim))
        return own, lambda total: inner(total).transpose(*order)
    return [gradient], shaped
