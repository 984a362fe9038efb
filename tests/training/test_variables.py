"""Parameters, buffers, frozen weights and seed state each go their own way."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import fedloom as fl
from tests.training.small import LOGITS, assert_close, clients, dense, one_round, rows, same, simulation


class Counter(layers.Layer):
    def build(self, shape):
        self.steps = self.add_weight((), "zeros", "int32", trainable=False, name="steps")

    def call(self, x, training=False):
        if training:
            self.steps.assign_add(1)
        return x


class Stack(keras.Model):
    """It has no config, does not forward `training`, and calls a layer through a closure."""

    def __init__(self, body, scale):
        super().__init__()
        self.body, self.head, self.scale = body, layers.Dense(3), scale
        self.finish = lambda x: self.head(x) * self.scale

    def call(self, x):
        return self.finish(self.body(x))


def test_buffers_are_averaged_by_weight_and_bypass_the_server_optimizer():
    federation = clients(10, 30)
    model = fl.Model(dense(layers.BatchNormalization(momentum=0.0)), LOGITS)
    algorithm = fl.algorithms.fedavg(fl.optim.SGD(0.1), fl.optim.SGD(50.0))
    state, _ = one_round(fl.Simulation(model, federation, algorithm, batch_size=None))
    variance = 0.25 * federation["c0"]["x"].var(0) + 0.75 * federation["c1"]["x"].var(0)
    np.testing.assert_allclose(state.weights["batch_normalization/moving_variance"], variance, atol=1e-5)


def test_integer_buffers_keep_their_type_and_count_only_true_steps():
    state, _ = one_round(simulation(dense(Counter()), clients(9, 27), batch_size=4))
    assert state.weights["counter/steps"].dtype == np.int32
    assert state.weights["counter/steps"] == (9 * 3 + 27 * 7) / 36


def test_frozen_weights_are_the_same_arrays_after_a_round():
    sim = simulation(dense(layers.Dense(4, trainable=False, name="backbone")), clients(9, 20))
    before = sim.init()
    after, _ = sim.step(before)
    assert after.weights["backbone/kernel"] is before.weights["backbone/kernel"]
    assert not np.array_equal(after.weights["dense/kernel"], before.weights["dense/kernel"])


def test_weights_are_named_by_structure_and_hold_no_seed_state():
    def build():
        inner = keras.Sequential([layers.Dense(2), layers.Dropout(0.5)])
        return dense(layers.Dense(2), inner, layers.Dense(2, name="mine"))

    names = [list(simulation(build(), None).init().weights) for _ in range(2)]
    stems = ["dense", "sequential/dense", "mine", "dense_1"]
    assert names[0] == names[1] == [f"{stem}/{part}" for stem in stems for part in ("kernel", "bias")]


def test_dropout_runs_in_a_subclass_that_does_not_forward_training():
    sim = simulation(Stack(layers.Dropout(0.5), 1.0), clients(20), rate=0.0, batch_size=None)
    state, metrics = one_round(sim)
    assert abs(metrics["loss"] - sim.evaluate(state, sim.clients)["loss"]) > 1e-3


def test_dropout_masks_differ_by_step_client_round_and_layer():
    # With inputs of 1, a loss that is the output and a rate of 1, a weight falls by 2 for each mask that keeps it.
    x = keras.Input((64,))
    first, second = (
        layers.Dense(1, use_bias=False, kernel_initializer="zeros")(layers.Dropout(0.5)(x)) for _ in "ab"
    )
    ones = {"x": np.ones((1, 64)), "y": np.zeros(1)}
    model = keras.Model(x, first + second)
    sim = simulation(model, None, loss=lambda labels, outputs: ops.sum(outputs, -1), rate=1.0)

    def masks(state, client_id, steps=1):
        after, _ = sim.step(state, clients={client_id: [ones] * steps})
        return [tuple((state.weights[name] - after.weights[name]).ravel() / 2) for name in state.weights]

    start = sim.init()
    later, _ = sim.step(start, clients={"a": [ones]})
    assert len({*masks(start, "a"), *masks(start, "b"), *masks(later, "a")}) == 6
    assert masks(start, "a") == masks(start, "a")
    assert set(masks(start, "a", steps=2)[0]) == {0, 1, 2}


def functional():
    x, shared = keras.Input((5,)), layers.Dense(5, activation=lambda value: ops.tanh(value))
    return keras.Model(
        x, dense(layers.BatchNormalization())(layers.Lambda(lambda v: v * 2)(shared(shared(x)) + x))
    )


def preprocessing():
    normal = layers.Normalization()
    normal.adapt(rows(20)["x"] * 3)
    return dense(
        layers.Rescaling(0.5), normal, layers.Reshape((5, 1, 1)), layers.RandomFlip(), layers.Flatten()
    )


def recurrent_attention():
    x = keras.Input((5,))
    steps = layers.Bidirectional(layers.GRU(2, return_sequences=True))(layers.Reshape((5, 1))(x))
    steps = layers.TimeDistributed(layers.Dense(2))(layers.MultiHeadAttention(1, 2)(steps, steps))
    return keras.Model(x, layers.Dense(3)(steps[:, -1]))


def compiled_subclass():
    net = Stack(dense(layers.Dropout(0.1)), scale=np.float32(2))
    net.compile("sgd", LOGITS, metrics=["accuracy"])
    net.predict(rows(2)["x"], verbose=0)
    return net


@pytest.mark.parametrize(
    "build",
    [
        dense,
        functional,
        preprocessing,
        pytest.param(recurrent_attention, marks=pytest.mark.slow),
        compiled_subclass,
        lambda: keras.Sequential([layers.Dense(3)]),
    ],
)
def test_export_gives_a_copy_and_leaves_the_users_network_alone(build):
    net, data = build(), rows(6)
    sim = simulation(net, clients(8, 8))
    start = sim.init()
    state, _ = sim.step(start)
    exported = sim.export(state)
    assert type(exported) is type(net)
    np.testing.assert_allclose(exported.predict(data["x"], verbose=0), sim.predict(state, data), atol=1e-5)
    assert_close(state, exported.get_weights(), atol=0)
    assert_close(start, net.get_weights(), atol=0)


def test_an_exported_model_saves_loads_and_trains_on(tmp_path):
    sim = simulation(dense(layers.Dense(4, trainable=False), layers.Dropout(0.1)), clients(8))
    state, _ = one_round(sim)
    exported = sim.export(state)
    exported.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_close(state, loaded.get_weights(), atol=0)
    assert len(loaded.trainable_weights) == 2
    assert same(one_round(simulation(exported, clients(8)))[0], one_round(simulation(loaded, clients(8)))[0])


def test_a_state_takes_other_weights_and_refuses_ones_that_do_not_fit():
    state = simulation(dense(), None).init()
    changed = state.with_weights({"dense/bias": [1, 2, 3]})
    assert changed.weights["dense/bias"].tolist() == [1, 2, 3]
    assert changed.weights["dense/bias"].dtype == np.float32
    assert not state.weights["dense/bias"].any()
    with pytest.raises(fl.FedloomError, match=r'"dense/bias" has shape \(3,\) in the model, not \(2,\)'):
        state.with_weights([np.zeros((5, 3)), np.zeros(2)])
    with pytest.raises(fl.FedloomError, match="do not match"):
        simulation(dense(layers.BatchNormalization()), clients(4)).step(state)
