"""A linear model with squared error, whose rounds can be worked out by hand."""

import keras
import numpy as np
import tensorflow as tf

import fedloom.tff as tff

SPEC = tf.TensorSpec((None, 3)), tf.TensorSpec((None, 1))
START = np.float32([[0.5], [-1.0], [0.25]])
sgd = tff.learning.optimizers.build_sgdm


def rows(count, seed=0):
    rng = np.random.default_rng([count, seed])
    return np.float32(rng.normal(size=(count, 3))), np.float32(rng.normal(size=(count, 1)))


def dataset(count, size=4, seed=0):
    return tf.data.Dataset.from_tensor_slices(rows(count, seed)).batch(size)


def net():
    made = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1, use_bias=False)])
    made.set_weights([START])
    return made


def model_fn():
    return tff.learning.models.from_keras_model(net(), keras.losses.MeanSquaredError(), SPEC)


def gradient(w, x, y):
    return 2 * x.T @ (x @ w - y) / len(y)


def descended(batches, rate=0.1, w=START):
    for x, y in batches:
        w = w - rate * gradient(w, np.asarray(x), np.asarray(y))
    return w


def kernel(state):
    return state.global_model_weights.trainable[0]
