"""A workload on fedloom's public API, with default settings. The second argument is the framework."""

import os
import sys

from workloads import LEARNING_RATE, WORKLOADS, time_rounds

import fedloom as fl

workload, framework = WORKLOADS[sys.argv[1]], sys.argv[2]
if framework == "torch":
    from torch import nn

    model, clients = fl.Model(workload.torch_net(nn), nn.CrossEntropyLoss()), workload.torch_clients()
else:
    os.environ["KERAS_BACKEND"] = framework
    import keras

    model = fl.Model(workload.keras_net(keras), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    clients = workload.clients()

sim = fl.Simulation(
    model,
    fl.from_clients(dict(enumerate(clients))),
    fl.algorithms.fedavg(fl.optim.SGD(LEARNING_RATE)),
    batch_size=workload.batch_size,
    epochs=workload.epochs,
)
state = sim.init()


def one_round():
    global state
    state, metrics = sim.step(state)
    return metrics["loss"]


time_rounds(one_round)
