"""A small use of each extra that is named, and a check that the others are absent. check_install.py runs it."""

import math
import sys
from importlib import metadata, util

import numpy as np

import fedloom as fl

LIBRARIES = {"torch": "torch", "tensorflow": "tensorflow", "ray": "ray", "privacy": "dp_accounting"}
X = np.random.default_rng(0).normal(size=(64, 4)).astype(np.float32)
ROWS = {"x": X, "y": X.sum(axis=1, keepdims=True)}


def dense():
    import keras

    return keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])


def train(net=dense, aggregator=None, **settings):
    clients = fl.from_arrays(ROWS, partition=fl.partition.IID(4))
    algorithm = fl.algorithms.fedavg(fl.optim.SGD(0.1), aggregator=aggregator, weighting="uniform")
    history = fl.Simulation(fl.Model(net, "mse"), clients, algorithm, **settings).run(8, test=ROWS).history
    assert history[-1]["test_loss"] < history[0]["test_loss"] / 2, history
    return history


def try_torch():
    import torch

    train(lambda: torch.nn.Linear(4, 1))


def try_tensorflow():
    import fedloom.tff  # noqa: F401  (chooses Keras's back end)

    train()
    assert sys.modules["keras"].backend.backend() == "tensorflow"


def try_ray():
    on_ray, here = train(workers=fl.Ray(1)), train(workers=1)
    assert math.isclose(on_ray[-1]["test_loss"], here[-1]["test_loss"], rel_tol=1e-3)


def try_privacy():
    history = train(aggregator=fl.aggregate.DifferentialPrivacy(1.0, 0.1, delta=1e-5))
    assert 0 < history[0]["epsilon"] < history[-1]["epsilon"] < math.inf


def main(extras):
    print(sys.version, *sorted(f"{each.name}=={each.version}" for each in metadata.distributions()))
    for name in fl.__all__:
        getattr(fl, name)
    for extra, library in LIBRARIES.items():
        assert library not in sys.modules, f"fedloom imported {library} before it was needed"
        assert (util.find_spec(library) is not None) == (extra in extras), f"{library} with {extras}"
    for extra in extras:
        globals()[f"try_{extra}"]()


if __name__ == "__main__":
    main(sys.argv[1:])
