"""The two players' steps, and the loop that trains them on one pool."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fedloom.data.examples import Array
from fedloom.generative.networks import discriminate, generate, initial_weights
from fedloom.optim import Adam
from fedloom.trees import Nest, Tree, each

BATCH_SIZE = 64
OPTIMIZER = Adam(1e-3, beta_1=0.5, beta_2=0.99)
# The discriminator sees rows through uniform noise that reaches this far, so that it cannot win outright.
_IMAGE_JITTER, _TABLE_JITTER = 0.35, 1.0


class Player(NamedTuple):
    weights: Tree
    optimizer_state: Nest

    @classmethod
    def of(cls, weights: Tree) -> "Player":
        return cls(*jax.tree.map(jnp.array, (weights, OPTIMIZER.init(weights))))

    def moved(self, gradients: Tree) -> "Player":
        return Player(*OPTIMIZER.step(gradients, self.optimizer_state, self.weights, OPTIMIZER.extras(0)))


class Draw(NamedTuple):
    """What is random in one step, apart from the real rows."""

    one_hot: Any
    noise: Any
    jitter: Any


class Game(NamedTuple):
    """The size of a flat row, the number of classes, and whether values stay in -1..1."""

    width: int
    num_classes: int
    bounded: bool

    @property
    def noise_size(self) -> int:
        return 32 if self.bounded else max(32, self.width)

    def begin(self, rng: np.random.Generator) -> tuple[Player, Tree, Player]:
        """The generator, its running average and the discriminator, before any step."""
        generator = initial_weights([self.noise_size + self.num_classes, 128, 256, self.width], rng)
        discriminator = initial_weights([self.width, 256, 128, self.num_classes], rng)
        # Random weights next to the data would show as speckle long into training.
        generator["2/kernel"] *= 0.1
        discriminator["0/kernel"] *= 0.1
        return Player.of(generator), each(jnp.array, generator), Player.of(discriminator)

    def draw(self, classes: Array, rng: np.random.Generator) -> Draw:
        reach = _IMAGE_JITTER if self.bounded else _TABLE_JITTER
        return Draw(
            np.asarray(classes[:, None] == np.arange(self.num_classes), np.float32),
            rng.standard_normal((len(classes), self.noise_size), np.float32),
            (rng.random((len(classes), self.width), np.float32) - 0.5) * (2 * reach),
        )


def draw_evenly(classes: Array, rng: np.random.Generator) -> Callable[[int], Array]:
    """A function that draws so many row numbers. Each class that occurs is as likely as any other."""
    by_class = np.argsort(classes, kind="stable")
    _, starts, sizes = np.unique(classes[by_class], return_index=True, return_counts=True)

    def rows(count: int) -> Array:
        wanted = rng.integers(len(sizes), size=count)
        return np.asarray(by_class[starts[wanted] + rng.integers(sizes[wanted])])

    return rows


def discriminator_step(discriminator: Player, real: jax.Array, made: jax.Array, draw: Draw) -> Player:
    """Binary cross-entropy, real against made. This is the only step that sees real rows."""

    def loss(weights: Tree) -> jax.Array:
        rows = jnp.concatenate([real + draw.jitter, made + draw.jitter])
        on_real, on_made = jnp.split(discriminate(weights, rows, jnp.tile(draw.one_hot, (2, 1))), 2)
        return jnp.mean(jax.nn.softplus(-on_real) + jax.nn.softplus(on_made))

    return discriminator.moved(jax.grad(loss)(discriminator.weights))


@partial(jax.jit, static_argnames="bounded", donate_argnums=(0, 1))
def generator_step(
    generator: Player, average: Tree, discriminator: Tree, draw: Draw, bounded: bool
) -> tuple[Player, Tree]:
    """The non-saturating loss of Goodfellow et al. (2014). It needs the discriminator's weights alone."""

    def loss(weights: Tree) -> jax.Array:
        made = generate(weights, draw.noise, draw.one_hot, bounded)
        return jnp.mean(jax.nn.softplus(-discriminate(discriminator, made + draw.jitter, draw.one_hot)))

    generator = generator.moved(jax.grad(loss)(generator.weights))
    # The players circle their equilibrium, so a running average of the generator beats its last step.
    share = jnp.maximum(0.01, 10 / (generator.optimizer_state["count"] + 10))
    return generator, each(lambda a, w: a + share * (w - a), average, generator.weights)


@partial(jax.jit, static_argnames="bounded", donate_argnums=(0, 1, 2))
def _step(
    generator: Player, average: Tree, discriminator: Player, real: jax.Array, draw: Draw, bounded: bool
) -> tuple[Player, Tree, Player]:
    made = generate(generator.weights, draw.noise, draw.one_hot, bounded)
    discriminator = discriminator_step(discriminator, real, made, draw)
    generator, average = generator_step(generator, average, discriminator.weights, draw, bounded)
    return generator, average, discriminator


def train_on_pool(
    rows: Array, classes: Array, game: Game, steps: int, rng: np.random.Generator, advance: Callable[[], None]
) -> Tree:
    """A generator for flat, scaled rows whose classes count from 0."""
    (generator, average, discriminator), next_rows = game.begin(rng), draw_evenly(classes, rng)
    for _ in range(steps):
        batch = next_rows(BATCH_SIZE)
        generator, average, discriminator = _step(
            generator, average, discriminator, rows[batch], game.draw(classes[batch], rng), game.bounded
        )
        advance()
    return each(np.array, average)
