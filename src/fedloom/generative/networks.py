"""The GAN's two networks, as functions of their weights.

They are plain JAX, so a GAN trains to the same weights whichever back end Keras is on. Each is a stack of
dense layers, held as Keras holds them. Saved generators depend on `generate`: a change to it needs a new
version of the file format.
"""

import math
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any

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


@partial(jax.jit, static_argnames="bounded")
def generate(weights: Tree, noise: jax.Array, one_hot: jax.Array, bounded: bool) -> jax.Array:
    """Flat, scaled rows: in -1..1 if `bounded`, as images are, and otherwise about normal, as tables are."""
    label = one_hot * _label_gain(noise.shape[1])
    rows = _dense_stack(weights, jnp.concatenate([noise, label], axis=1))
    # A table starts from noise that is already spread as its features are; without it, they collapse.
    return jnp.tanh(rows) if bounded else rows + noise[:, : rows.shape[1]]


def discriminate(weights: Tree, rows: jax.Array, one_hot: jax.Array) -> jax.Array:
    """The logit that each row is a real one of its class. The stack has an output for each class."""
    return jnp.sum(_dense_stack(weights, rows) * one_hot, axis=1)


def keras_image_generator(
    weights: Tree, num_classes: int, ends: Sequence[float], shape: Sequence[int]
) -> Any:
    """`generate` for images as a Keras model, from noise and one-hot labels to values between `ends`."""
    import keras

    size, (low, high) = len(weights["0/kernel"]) - num_classes, ends
    noise, one_hot = keras.Input((size,), name="noise"), keras.Input((num_classes,), name="label")
    joined = keras.layers.Concatenate()([noise, keras.layers.Rescaling(_label_gain(size))(one_hot)])
    values = keras.layers.Activation("tanh")(_keras_dense_stack(weights, joined))
    values = keras.layers.Rescaling((high - low) / 2, (high + low) / 2)(values)
    return keras.Model([noise, one_hot], keras.layers.Reshape(shape)(values))


def keras_discriminator(weights: Tree, width: int, num_classes: int) -> Any:
    """`discriminate` as a Keras model with the same names for its weights, for two rows of a class at once."""
    import keras

    pair, one_hot = keras.Input((2, width)), keras.Input((num_classes,))
    logits = keras.layers.Dot((2, 1), dtype="float32")([_keras_dense_stack(weights, pair), one_hot])
    return keras.Model([pair, one_hot], logits)


def _keras_dense_stack(weights: Tree, values: Any) -> Any:
    import keras

    for layer in range(len(weights) // 2):
        kernel, bias = weights[f"{layer}/kernel"], weights[f"{layer}/bias"]
        # A random initializer would draw from Python's global generator.
        dense = keras.layers.Dense(len(bias), kernel_initializer="zeros", name=str(layer), dtype="float32")
        values = dense(keras.layers.LeakyReLU(LEAK, dtype="float32")(values) if layer else values)
        dense.set_weights([kernel, bias])
    return values


def _label_gain(noise_size: int) -> float:
    """Without it, the label would be lost among the many noise values."""
    return math.sqrt(noise_size) / 2


def _dense_stack(weights: Tree, values: jax.Array) -> jax.Array:
    for layer in range(len(weights) // 2):
        if layer:
            values = jax.nn.leaky_relu(values, LEAK)
        values = values @ weights[f"{layer}/kernel"] + weights[f"{layer}/bias"]
    return values
