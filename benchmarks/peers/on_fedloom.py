"""A workload on fedloom's public API, with default settings."""

import argparse
import contextlib
import os

from workloads import CLIP_NORM, LEARNING_RATE, NOISE_MULTIPLIER, WORKLOADS, time_rounds

import fedloom as fl


def algorithm_named(name):
    optimizer, algorithms = fl.optim.SGD(LEARNING_RATE), fl.algorithms
    if name == "dp":
        privacy = fl.aggregate.DifferentialPrivacy(CLIP_NORM, NOISE_MULTIPLIER)
        return algorithms.fedavg(optimizer, aggregator=privacy, weighting="uniform")
    if name == "median":
        return algorithms.fedavg(optimizer, aggregator=fl.aggregate.Median())
    return (
        algorithms.fedprox(optimizer, mu=0.01) if name == "fedprox" else getattr(algorithms, name)(optimizer)
    )


def simulation(workload, framework, algorithm, device=None, bfloat16=False):
    """`framework` is "torch", or one of Keras's back ends as "jax", "tensorflow" or "keras-torch"."""
    if framework == "torch":
        from torch import nn

        model, clients = fl.Model(workload.torch_net(nn), nn.CrossEntropyLoss()), workload.torch_clients()
    else:
        os.environ["KERAS_BACKEND"] = framework.removeprefix("keras-")
        import keras

        keras.config.set_dtype_policy("mixed_bfloat16" if bfloat16 else "float32")
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model, clients = fl.Model(workload.keras_net(keras), loss), workload.clients()
    settings = {"batch_size": workload.batch_size, "epochs": workload.epochs, "device": device}
    return fl.Simulation(model, fl.from_clients(dict(enumerate(clients))), algorithm, **settings)


def rounds_of(sim, autocast=False):
    """A function that runs the next round, and gives its loss."""
    state, precision = sim.init(), contextlib.nullcontext
    if autocast:
        import torch

        def precision():
            return torch.autocast("cpu" if sim.device == "cpu" else "cuda", torch.bfloat16)

    def one_round():
        nonlocal state
        with precision():
            state, metrics = sim.step(state)
        return metrics["loss"]

    return one_round


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("framework")
    parser.add_argument("algorithm", nargs="?", default="fedavg")
    parser.add_argument("--device")
    parser.add_argument("--bfloat16", action="store_true")
    given = parser.parse_args()
    chosen = WORKLOADS[given.workload], given.framework, algorithm_named(given.algorithm)
    sim = simulation(*chosen, given.device, given.bfloat16)
    time_rounds(rounds_of(sim, autocast=given.bfloat16 and given.framework == "torch"))
