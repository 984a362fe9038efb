"""How a network may be trained on one kind of rows, found by tracing it."""

from functools import partial
from typing import Any, NamedTuple

import jax

from fedloom.engines.engine import Feed
from fedloom.engines.jax.reading import count_bytes, count_products, has_convolution, keeps_rows_apart
from fedloom.engines.jax.rewrites import left_alone
from fedloom.engines.keras.net import KerasNet
from fedloom.trees import Tree


class Plan(NamedTuple):
    may_pad: bool
    loops: bool
    buffers: tuple[str, ...]
    products: int
    """The multiplications in a row's matrix products and convolutions."""
    row_bytes: int
    """All that is worked out for a row, which is more than a step holds at once."""


def make_plan(net: KerasNet, shapes: Tree, rows: Feed) -> Plan:
    trace = jax.make_jaxpr(partial(net.call, training=True), return_shape=True)
    batch = rows.map(lambda column: jax.ShapeDtypeStruct((2, *column.shape[1:]), column.dtype))
    traced, done = trace(shapes, net.seed_states(0), batch)
    # Inside a loop, XLA's own gradients of a convolution are many times slower on the CPU.
    loops = not has_convolution(left_alone(traced.jaxpr))
    padding = may_pad(net, shapes, rows, training=True)
    products, held = count_products(traced.jaxpr), count_bytes(traced.jaxpr)
    return Plan(padding, loops, tuple(done.assigned), products // 2, held // 2)


def may_pad(net: KerasNet, shapes: Tree, rows: Feed, *, training: bool) -> bool:
    def call(rows: Feed, weights: Tree, seeds: list[Any]) -> Any:
        return net.call(weights, seeds, rows, training=training)

    return keeps_rows_apart(call, rows, shapes, net.seed_states(0))
