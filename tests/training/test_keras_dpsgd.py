"""DP-SGD on a Keras model, against rows that are trained one at a time with no privacy, and clipped here."""

import keras
import numpy as np
import pytest
from keras import layers

import fedloom as fl
from fedloom.errors import ModelError
from fedloom.privacy import DPSGD
from tests.training.small import LOGITS, clients, dense, one_round, rows, same, simulation

pytestmark = pytest.mark.slow


def convolving():
    body = layers.Conv2D(2, 3, activation="relu"), layers.MaxPooling2D(), layers.Flatten()
    data = rows(7) | {"x": rows(7, features=36)["x"].reshape(7, 6, 6, 1)}
    return fl.Model(keras.Sequential([keras.Input((6, 6, 1)), *body, layers.Dense(3)]), LOGITS), data


def masked():
    tokens = np.random.default_rng(0).integers(1, 6, (7, 4)) * (np.arange(4) <= np.arange(7)[:, None])
    net = keras.Sequential(
        [keras.Input((4,), dtype="int32"), layers.Embedding(6, 3, mask_zero=True), layers.Dense(3)]
    )
    return fl.Model(net, LOGITS), {"x": tokens, "y": tokens % 3}


def two_inputs():
    a, b = keras.Input((5,), name="a"), keras.Input((5,), name="b")
    net = keras.Model([a, b], layers.Dense(3, kernel_regularizer="l2")(layers.Concatenate()([a, b])))
    model = fl.Model(net, LOGITS, inputs=["a", "b"], class_weight={0: 1.0, 1: 3.0, 2: 0.5})
    return model, {"a": rows(7)["x"], "b": rows(7, 1)["x"], "y": rows(7)["y"]}


def trained(model, data, privacy=None, objective=None):
    algorithm = fl.algorithms.fedavg(fl.optim.SGD(1.0), objective=objective)
    sim = fl.Simulation(model, fl.from_clients(data), algorithm, batch_size=None, privacy=privacy)
    return sim, sim.init()


def default(net, batch, local):
    return net.loss(net(*batch.inputs), batch.labels)


@pytest.mark.parametrize(
    ("make", "objective"), [(convolving, None), (convolving, default), (masked, None), (two_inputs, None)]
)
def test_each_row_s_gradient_is_clipped_by_itself(make, objective):
    model, data = make()
    sim, start = trained(model, {f"{i}": {k: v[i : i + 1] for k, v in data.items()} for i in range(7)})

    def flat(state):
        return np.concatenate([state.weights[k] - start.weights[k] for k in start.weights], axis=None)

    singly = np.array([flat(sim.step(start, [f"{i}"])[0]) for i in range(7)])
    norm = float(np.median(sizes := np.linalg.norm(singly, axis=1)))
    private, _ = trained(model, {"a": data}, DPSGD(norm, 0), objective)
    expected = (singly * np.minimum(1, norm / sizes)[:, None]).mean(0)
    np.testing.assert_allclose(flat(private.step(start)[0]), expected, atol=2e-6)


def test_with_no_noise_and_no_clipping_it_is_full_batch_descent_under_constraints():
    net = dense(layers.Dense(4, "tanh", kernel_constraint=keras.constraints.MaxNorm(0.5)))
    settings = {"batch_size": None, "epochs": 3, "momentum": 0.9, "metrics": ["accuracy"]}
    (private, ours), (plain, theirs) = (
        one_round(simulation(net, clients(5, 70), privacy=each, **settings)) for each in (DPSGD(1e6, 0), None)
    )
    for name, weight in plain.weights.items():
        np.testing.assert_allclose(private.weights[name], weight, atol=1e-6)
    assert (ours["loss"], ours["accuracy"]) == pytest.approx((theirs["loss"], theirs["accuracy"]), rel=1e-5)


def test_dropout_repeats_with_the_seed_and_differs_by_row():
    net = keras.Sequential(
        [
            keras.Input((200,)),
            layers.Dropout(0.5),
            layers.Dense(1, use_bias=False, kernel_initializer="zeros"),
        ]
    )
    ones = fl.from_clients({"a": {"x": np.ones((8, 200), np.float32), "y": np.ones(8, np.float32)}})
    first, again = (
        one_round(simulation(net, ones, loss="mse", batch_size=8, privacy=DPSGD(1e6, 0)))[0] for _ in range(2)
    )
    assert same(first, again)
    kept = next(iter(first.weights.values())) * 8 / 0.4
    assert (kept.mean(), kept.var()) == pytest.approx((4, 2), rel=0.3)


def test_batch_normalisation_is_refused_unless_it_is_frozen():
    with pytest.raises(ModelError, match=r"as BatchNorm does|couples"):
        one_round(simulation(dense(layers.BatchNormalization()), clients(20), privacy=DPSGD(1.0, 1.0)))
    frozen = dense(layers.BatchNormalization(trainable=False))
    assert one_round(simulation(frozen, clients(20), privacy=DPSGD(1.0, 1.0)))[1]["row_guarantee"] == "real"


def test_a_row_whose_gradient_is_not_finite_counts_as_zero():
    def loss(labels, outputs):
        return keras.ops.sum(outputs, axis=1) / keras.ops.reshape(labels, (-1,))

    net, data = dense(layers.Dense(4, "tanh")), rows(6) | {"y": np.float32([1, 1, 1, 1, 1, 0])}
    found = []
    for count in 6, 5:
        own = fl.from_clients({"a": {name: column[:count] for name, column in data.items()}})
        sim = simulation(net, own, loss=loss, rate=0.1 * count, batch_size=None, privacy=DPSGD(1.0, 0))
        found.append(one_round(sim)[0].weights)
    for name, weight in found[0].items():
        np.testing.assert_allclose(weight, found[1][name], atol=1e-6)
