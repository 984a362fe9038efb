"""Small models and clients that the training tests share."""

import keras
import numpy as np

import fedloom as fl

LOGITS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def rows(count, seed=0, features=5, classes=3):
    rng = np.random.default_rng(seed)
    return {"x": rng.normal(size=(count, features)).astype(np.float32), "y": rng.integers(0, classes, count)}


def clients(*sizes):
    return fl.from_clients({f"c{i}": rows(size, seed=i) for i, size in enumerate(sizes)})


def dense(*middle, units=3, activation=None):
    return keras.Sequential([keras.Input((5,)), *middle, keras.layers.Dense(units, activation)])


def simulation(net, federation, *, loss=LOGITS, metrics=(), rate=0.1, momentum=0.0, **settings):
    algorithm = fl.algorithms.fedavg(fl.optim.SGD(rate, momentum))
    return fl.Simulation(fl.Model(net, loss, metrics), federation, algorithm, **settings)


def one_round(sim):
    return sim.step(sim.init())


def assert_close(state, expected, atol=1e-5):
    for (name, weight), other in zip(state.weights.items(), expected, strict=True):
        np.testing.assert_allclose(weight, other, rtol=0, atol=atol, err_msg=name)


def same(state, other):
    return all(
        np.array_equal(a, b) for a, b in zip(state.weights.values(), other.weights.values(), strict=True)
    )
