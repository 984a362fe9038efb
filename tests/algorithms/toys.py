"""Problems small enough to solve by hand, and a way to run an aggregator with no model."""

import keras
import numpy as np

import fedloom as fl
from fedloom.aggregate import Channel, Cohort, Turn


def line(features=1):
    """Least squares from zero, with the one weight `out/kernel`."""
    layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros", name="out")
    return fl.Model(keras.Sequential([keras.Input((features,)), layer]), "mse")


def points(**targets):
    """Clients with x = 1, so that the gradient is `2 * (w - mean(y))`."""
    return fl.from_clients(
        {name: {"x": np.ones((len(y), 1), np.float32), "y": np.float32(y)} for name, y in targets.items()}
    )


def classifier(*middle):
    def build():
        layers = [keras.layers.Dense(4, "tanh", name="body"), *(make() for make in middle)]
        return keras.Sequential([keras.Input((5,)), *layers, keras.layers.Dense(3, name="head")])

    return fl.Model(build, keras.losses.SparseCategoricalCrossentropy(from_logits=True))


def labelled(*sizes):
    rng = np.random.default_rng(0)
    return fl.from_clients(
        {
            f"c{i}": {"x": rng.normal(i, 1, (size, 5)).astype(np.float32), "y": rng.integers(0, 3, size)}
            for i, size in enumerate(sizes)
        }
    )


def after(sim, rounds=1):
    state = sim.init()
    for _ in range(rounds):
        state, _ = sim.step(state)
    return state


def kernel(state):
    return state.weights["out/kernel"].squeeze()


def assert_same_weights(weights, expected, atol=1e-6):
    assert list(weights) == list(expected)
    for name in expected:
        np.testing.assert_allclose(weights[name], expected[name], rtol=0, atol=atol, err_msg=name)


def reply(update, weight=1.0, **channels):
    values = {"update": update} | channels
    return {name: Channel({"w": np.array(value, np.float32)}, weight) for name, value in values.items()}


class Rounds:
    """Runs an aggregator as a round does, and keeps its state and the clients' memory."""

    def __init__(self, aggregator, expected=10, chance=1.0, seed=0):
        self.aggregator, self.state, self.memory, self.round = aggregator, aggregator.init(), {}, 0
        self.cohort, self.seed = Cohort(expected, expected, None, chance), seed

    def __call__(self, replies, blank=None):
        turn, total = Turn(self.seed, self.round, self.state, self.cohort, lambda: blank), None
        for index, each in enumerate(replies):
            each = each if isinstance(each, dict) else reply(each)
            message, self.memory[index] = self.aggregator.encode(
                each, self.memory.get(index, {}), f"c{index}", turn
            )
            total = self.aggregator.reduce(total, message)
        result = self.aggregator.idle(turn) if total is None else self.aggregator.finish(total, turn)
        self.state, self.round, self.metrics, self.channels = (
            result.state,
            self.round + 1,
            result.metrics,
            result.channels,
        )
        return result.channels["update"]["w"]
