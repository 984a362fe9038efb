"""The training step, and the compiled loop over it."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fedloom.engines.engine import Feed, Scores
from fedloom.engines.jax.rewrites import rewritten
from fedloom.engines.keras.net import KerasNet
from fedloom.optim import Optimizer
from fedloom.trees import Nest, Tree


class Carry(NamedTuple):
    """What changes from step to step."""

    parameters: Tree
    buffers: Tree
    seeds: list[Any]
    optimizer: Nest


class Steps(NamedTuple):
    """Room for a fixed number of steps, of which the first `used` are run. The rest cost nothing."""

    rows: Feed
    picks: Any
    """(steps, width) row numbers."""
    lengths: Any
    used: Any


def run_steps(
    net: KerasNet, optimizer: Optimizer, padded: bool, carry: Carry, frozen: Tree, extras: Nest, steps: Steps
) -> tuple[Carry, list[Scores]]:
    """The carry after the steps, and each head's scores, shaped (steps, width, ...)."""
    room, width = steps.picks.shape

    def step(carry: Carry, at: Any) -> tuple[Carry, list[Scores]]:
        batch = steps.rows.map(
            lambda column: jnp.asarray(column).at[steps.picks[at]].get(mode="promise_in_bounds")
        )
        real = (jnp.arange(width) < steps.lengths[at]).astype(jnp.float32) if padded else None

        def objective(parameters: Tree) -> tuple[Any, Any]:
            done = net.call(frozen | carry.buffers | parameters, carry.seeds, batch, training=True)
            kept = done.assigned, done.seeds, net.scores(done, training=True)
            return net.objective(done, parameters, real), kept

        if jax.default_backend() == "cpu":
            objective = partial(rewritten, objective, masks=bool(carry.seeds))
        gradients, (buffers, seeds, scores) = jax.grad(objective, has_aux=True)(carry.parameters)
        parameters, state = optimizer.step(gradients, carry.optimizer, carry.parameters, extras)
        moved = Carry(net.constrained(parameters), carry.buffers | buffers, seeds, state)
        # A float32 learning rate must not widen half-precision weights.
        return jax.tree.map(lambda new, old: new.astype(old.dtype), moved, carry), scores

    if room == 1:
        carry, scores = step(carry, 0)
        return carry, jax.tree.map(lambda score: score[None], scores)

    # Under jit, the trace that gives the scores' shapes is the one that the loop uses.
    traced = jax.jit(step)

    def body(at: Any, state: tuple[Carry, list[Scores]]) -> tuple[Carry, list[Scores]]:
        carry, scores = traced(state[0], at)
        return carry, jax.tree.map(
            lambda all, one: jax.lax.dynamic_update_index_in_dim(all, one, at, 0), state[1], scores
        )

    shapes = traced.eval_shape(carry, steps.used)[1]
    empty = jax.tree.map(lambda score: jnp.zeros((room, *score.shape), score.dtype), shapes)
    result: tuple[Carry, list[Scores]] = jax.lax.fori_loop(jnp.int32(0), steps.used, body, (carry, empty))
    return result
