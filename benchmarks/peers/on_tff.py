"""A workload on TensorFlow Federated."""

import os
import sys

import tensorflow as tf
import tensorflow_federated as tff
from workloads import LEARNING_RATE, WORKLOADS, time_rounds

workload = WORKLOADS[sys.argv[1]]
datasets = [
    tf.data.Dataset.from_tensor_slices((x, y))
    .shuffle(len(y))
    .batch(workload.batch_size)
    .repeat(workload.epochs)
    for x, y in workload.clients()
]


def model_fn():
    loss = tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    return tff.learning.models.from_keras_model(workload.keras_net(tf.keras), loss, datasets[0].element_spec)


process = tff.learning.algorithms.build_weighted_fed_avg(
    model_fn, tff.learning.optimizers.build_sgdm(LEARNING_RATE)
)
state = process.initialize()


def one_round():
    global state
    state, metrics = process.next(state, datasets)
    return metrics["client_work"]["train"]["loss"]


time_rounds(one_round)
os._exit(0)  # TFF hangs at a normal exit.
