"""The GAN's two networks, as functions of their weights.

They are plain JAX, so a GAN trains to the same weights whichever back end Keras is on. Each is a stack of
dense layers, held as Keras holds them. Saved generators depend on `generate`: a change to it needs a new
version of the file format.
"""

from collections.abc import Sequence
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np

from fedloom.trees import Tree

LEAK = 0.2


def initial_weights(widths: Sequence[int], rng: np.random.Generator) -> Tree:
    weights: Tree = {}
    for layer, (inputs, outputs) in enumerate(pairwise(widths)):
        limit = np.sqrt(6 / (inputs + outputs))
        weights[f"{layer}/kernel"] = rng.uniform(-limit, limit, (inputs, outputs)).astype(np.float32)
        weights[f"{layer}/bias"] = np.zeros(outputs, np.float32)
    return weights


def generate(weights: Tree, noise: jax.Array, one_hot: jax.Array, bounded: bool) -> jax.Array:
    """Flat, scaled rows. `bounded` keeps them in -1..1, as images are."""
    # Scaled up, or the label would be lost among the many noise values.
    label = one_hot * noise.shape[1] ** 0.5 / 2
    rows = _dense_stack(weights, jnp.concatenate([noise, label], axis=1))
    return jnp.tanh(rows) if bounded else rows


def discriminate(weights: Tree, rows: jax.Array, one_hot: jax.Array) -> jax.Array:
    """The logit that each row is a real one of its class. The stack has an output for each class."""
    return jnp.sum(_dense_stack(weights, rows) * one_hot, axis=1)


def _dense_stack(weights: Tree, values: jax.Array) -> jax.Array:
    for layer in range(len(weights) // 2):
        if layer:
            values = jax.nn.leaky_relu(values, LEAK)
        values = values @ weights[f"{layer}/kernel"] + weights[f"{layer}/bias"]
    return values
