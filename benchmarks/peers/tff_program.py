"""One TFF program, for TensorFlow Federated and for fedloom.tff: MODULE WORKLOAD MODE OUT.

Mode "time" is the workload as it stands. Mode "weights" leaves out shuffling and dropout, whose random draws
the two cannot share, and writes the weights after 10 rounds to OUT.
"""

import importlib
import os
import sys
from dataclasses import replace

import numpy as np
import tensorflow as tf
from workloads import LEARNING_RATE, WORKLOADS, time_rounds

module, name, mode, out = sys.argv[1:]
tff = importlib.import_module(module)
workload = WORKLOADS[name] if mode == "time" else replace(WORKLOADS[name], dropout=0.0)


def dataset(x, y):
    rows = tf.data.Dataset.from_tensor_slices((x, y))
    return (
        (rows.shuffle(len(y)) if mode == "time" else rows).batch(workload.batch_size).repeat(workload.epochs)
    )


def model_fn():
    loss = tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    metrics = [tf.keras.metrics.SparseCategoricalAccuracy()]
    net = workload.keras_net(tf.keras)
    return tff.learning.models.from_keras_model(net, loss, datasets[0].element_spec, metrics=metrics)


def start_like(weight):
    """Glorot's uniform kernels and zero biases, from NumPy so that both sides have the same."""
    fans = np.prod(weight.shape[:-2]) * sum(weight.shape[-2:])
    return np.float32(rng.uniform(-1, 1, weight.shape) * np.sqrt(6 / fans) * (weight.ndim > 1))


def one_round():
    global state
    state, metrics = process.next(state, datasets)
    return metrics["client_work"]["train"]["loss"]


datasets, rng = [dataset(x, y) for x, y in workload.clients()], np.random.default_rng(0)
process = tff.learning.algorithms.build_weighted_fed_avg(
    model_fn, tff.learning.optimizers.build_sgdm(LEARNING_RATE)
)
state = process.initialize()
start = [start_like(weight) for weight in process.get_model_weights(state).trainable]
state = process.set_model_weights(state, tff.learning.models.ModelWeights(start, []))

if mode == "time":
    time_rounds(one_round)
else:
    for _ in range(10):
        one_round()
    np.savez(out, *process.get_model_weights(state).trainable)
os._exit(0)  # TFF hangs at a normal exit.
