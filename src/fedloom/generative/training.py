"""The two players' steps, and the loop that trains them on one pool."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fedloom.data.examples import Array
from fedloom.generative.networks import discriminate, generate, initial_weights, noise_size
from fedloom.optim import Adam
from fedloom.trees import Nest, Tree, each

_BATCH_SIZE = 64
_OPTIMIZER = Adam(1e-3, beta_1=0.5, beta_2=0.99)
# The discriminator sees rows through uniform noise that reaches this far, so that it cannot win outright.
_IMAGE_JITTER, _TABLE_JITTER = 0.35, 1.0


class Player(NamedTuple):
    weights: Tree
    optimizer_state: Nest

    def moved(self, gradients: Tree) -> "Player":
        return Player(*_OPTIMIZER.step(gradients, self.optimizer_state, self.weights, _OPTIMIZER.extras(0)))


class Draw(NamedTuple):
    """What is random in one step, apart from the real rows."""

    one_hot: Any
    noise: Any
    jitter: Any


def initial_players(
    width: int, num_classes: int, bounded: bool, rng: np.random.Generator
) -> tuple[Player, Player]:
    generator = initial_weights([noise_size(width, bounded) + num_classes, 128, 256, width], rng)
    discriminator = initial_weights([width, 256, 128, num_classes], rng)
    # Random weights next to the data would show as speckle long into training.
    generator["2/kernel"] *= 0.1
    discriminator["0/kernel"] *= 0.1
    return Player(generator, _OPTIMIZER.init(generator)), Player(
        discriminator, _OPTIMIZER.init(discriminator)
    )


def discriminator_step(discriminator: Player, real: jax.Array, made: jax.Array, draw: Draw) -> Player:
    """Binary cross-entropy, real against made. This is the only step that sees real rows."""

    def loss(weights: Tree) -> jax.Array:
        rows = jnp.concatenate([real + draw.jitter, made + draw.jitter])
        on_real, on_made = jnp.split(discriminate(weights, rows, jnp.tile(draw.one_hot, (2, 1))), 2)
        return jnp.mean(jax.nn.softplus(-on_real) + jax.nn.softplus(on_made))

    return discriminator.moved(jax.grad(loss)(discriminator.weights))


def generator_step(generator: Player, discriminator: Tree, draw: Draw, bounded: bool) -> Player:
    """The non-saturating loss of Goodfellow et al. (2014). It needs the discriminator's weights alone."""

    def loss(weights: Tree) -> jax.Array:
        made = generate(weights, draw.noise, draw.one_hot, bounded)
        return jnp.mean(jax.nn.softplus(-discriminate(discriminator, made + draw.jitter, draw.one_hot)))

    return generator.moved(jax.grad(loss)(generator.weights))


@partial(jax.jit, static_argnames="bounded", donate_argnums=(0, 1, 2))
def _step(
    generator: Player, discriminator: Player, average: Tree, real: jax.Array, draw: Draw, bounded: bool
) -> tuple[Player, Player, Tree]:
    made = generate(generator.weights, draw.noise, draw.one_hot, bounded)
    discriminator = discriminator_step(discriminator, real, made, draw)
    generator = generator_step(generator, discriminator.weights, draw, bounded)
    # The players circle their equilibrium, so a running average of the generator beats its last step.
    share = jnp.maximum(0.01, 10 / (generator.optimizer_state["count"] + 10))
    return generator, discriminator, each(lambda a, w: a + share * (w - a), average, generator.weights)


def train_on_pool(
    rows: Array,
    classes: Array,
    bounded: bool,
    steps: int,
    rng: np.random.Generator,
    advance: Callable[[], None],
) -> Tree:
    """A generator for flat, scaled rows whose classes count from 0. Every class is drawn equally often."""
    sizes, by_class = np.bincount(classes), np.argsort(classes, kind="stable")
    starts = np.cumsum(sizes) - sizes
    jitter = _IMAGE_JITTER if bounded else _TABLE_JITTER
    players = initial_players(rows.shape[1], len(sizes), bounded, rng)
    generator, discriminator, average = jax.tree.map(jnp.array, (*players, players[0].weights))
    for _ in range(steps):
        wanted = rng.integers(len(sizes), size=_BATCH_SIZE)
        real = rows[by_class[starts[wanted] + rng.integers(sizes[wanted])]]
        draw = (
            np.asarray(wanted[:, None] == np.arange(len(sizes)), np.float32),
            rng.standard_normal((_BATCH_SIZE, noise_size(rows.shape[1], bounded)), np.float32),
            (rng.random(real.shape, np.float32) - 0.5) * (2 * jitter),
        )
        generator, discriminator, average = _step(
            generator, discriminator, average, real, Draw(*draw), bounded
        )
        advance()
    return each(np.array, average)
