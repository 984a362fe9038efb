"""Keras's "mixed_bfloat16" policy, against `fit` under the same policy."""

import keras
import numpy as np
import pytest
from keras import layers

import fedloom as fl

pytestmark = pytest.mark.slow
LOSS, SGD = keras.losses.SparseCategoricalCrossentropy(from_logits=True), fl.optim.SGD(0.1)
DRAWS = np.random.default_rng(0)
ROWS = {"x": DRAWS.normal(size=(12, 4, 4, 2)).astype(np.float32), "y": DRAWS.integers(0, 3, 12)}


def network(policy, *middle):
    before = keras.config.dtype_policy()
    keras.config.set_dtype_policy(policy)
    try:
        stack = [layers.Conv2D(4, 3, activation="tanh"), *(make() for make in middle), layers.Flatten()]
        return keras.Sequential([keras.Input((4, 4, 2)), *stack, layers.Dense(3)])
    finally:
        keras.config.set_dtype_policy(before)


def flat(weights):
    return np.concatenate([np.ravel(each) for each in weights])


def trained(net, middle, algorithm, **settings):
    """The simulation, its state after a round, and that round's weights in float32 throughout."""
    wide, settings = network("float32", *middle), {"batch_size": 4, "shuffle": False} | settings
    wide.set_weights(net.get_weights())
    clients = fl.from_clients({"a": ROWS, "b": ROWS})
    sims = [
        fl.Simulation(fl.Model(each, LOSS, ["accuracy"]), clients, algorithm, **settings)
        for each in (net, wide)
    ]
    half, whole = (sim.step(sim.init())[0] for sim in sims)
    return sims[0], half, flat(whole.weights.values())


def test_a_round_equals_fit():
    net = network("mixed_bfloat16", layers.BatchNormalization)
    start = flat(net.get_weights())
    sim, state, wide = trained(net, [layers.BatchNormalization], fl.algorithms.fedavg(SGD))
    net.compile(keras.optimizers.SGD(0.1), LOSS)
    net.fit(ROWS["x"], ROWS["y"], batch_size=4, shuffle=False, verbose=0)
    found, expected = flat(state.weights.values()), flat(net.get_weights())
    # bfloat16 has eight bits, and compilers round at different places.
    assert found.dtype == np.float32 and np.linalg.norm(found - expected) < 2**-6 * np.linalg.norm(
        start - expected
    )
    assert np.linalg.norm(found - wide) > 2**-13 * np.linalg.norm(start - expected)
    loss = net.evaluate(ROWS["x"], ROWS["y"], verbose=0)
    assert sim.evaluate(state, ROWS)["loss"] == pytest.approx(loss, rel=2**-6)
    assert sim.export(state).layers[0].compute_dtype == "bfloat16"


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        (fl.algorithms.moon(SGD), {}),
        (fl.algorithms.fedavg(SGD), {"privacy": fl.privacy.DPSGD(1.0, noise_multiplier=0)}),
    ],
    ids=["moon", "dpsgd"],
)
def test_other_methods_stay_close_to_float32(algorithm, settings):
    start = flat((net := network("mixed_bfloat16")).get_weights())
    _, state, wide = trained(net, [], algorithm, **settings, shuffle=True)
    assert 2**-13 < np.linalg.norm(flat(state.weights.values()) - wide) / np.linalg.norm(start - wide) < 2**-4
