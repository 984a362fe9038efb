"""Ignored labels, scaled targets and optimizers that count steps, in Keras and in PyTorch, against NumPy."""

import math

import keras
import numpy as np
import pytest
import torch
from scipy.special import expit, log_softmax
from sklearn import metrics
from torch import nn

import fedloom as fl
from fedloom.optim import SGD, Accumulate, Warmup

RNG = np.random.default_rng(0)
X = RNG.normal(size=(33, 3)).astype(np.float32)
CLIENTS = fl.from_arrays({"x": X, "y": X @ [[1.0], [2.0], [-1.0]]}, fl.partition.Sizes([5, 12, 16]))
IMAGES = RNG.normal(size=(6, 4, 5, 3)).astype(np.float32)
FEDAVG = fl.algorithms.fedavg(SGD(0.5))


class Own(nn.Linear):
    """Takes the plain path."""


LINES = {
    "keras": lambda: keras.Sequential([keras.Input((3,)), keras.layers.Dense(1, use_bias=False)]),
    "torch_module": lambda: nn.Linear(3, 1, bias=False),
    "own_torch_module": lambda: Own(3, 1, bias=False),
}


def descended(weights, rows, batches, factor):
    """SGD with momentum on batches of 2. `factor(step, steps)` is the share of the rate."""
    pairs = [(rows["x"][at : at + 2], rows["y"][at : at + 2]) for at in range(0, len(rows["x"]), 2)]
    groups, velocity = [pairs[at : at + batches] for at in range(0, len(pairs), batches)], 0
    for step, group in enumerate(groups):
        velocity = 0.5 * velocity + np.mean([2 * x.T @ (x @ weights - y) / len(x) for x, y in group], 0)
        weights = weights - 0.05 * factor(step, len(groups)) * velocity
    return weights


def cosine(step, steps):
    return (step + 1) / 2 if step < 2 else (1 + math.cos(math.pi * (step - 2) / (steps - 2))) / 2


@pytest.mark.parametrize("net", LINES)
@pytest.mark.parametrize(
    ("wrap", "batches", "factor"),
    [
        (lambda sgd: Accumulate(sgd, 4), 4, lambda *_: 1),
        (lambda sgd: Warmup(sgd, 2, "cosine"), 1, cosine),
        (lambda sgd: Accumulate(Warmup(sgd, 0, "linear"), 2), 2, lambda step, steps: 1 - step / steps),
    ],
    ids=["accumulation", "warm-up", "both"],
)
def test_each_client_counts_its_own_steps(net, wrap, batches, factor):
    algorithm = fl.algorithms.fedavg(wrap(SGD(0.05, 0.5)))
    sim = fl.Simulation(fl.Model(LINES[net], "mse"), CLIENTS, algorithm, batch_size=2, shuffle=False)
    (start,), (end,) = (state.weights.values() for state in (sim.init(), sim.step(sim.init())[0]))
    ends = [
        len(rows["x"]) * descended(start.reshape(3, 1), rows, batches, factor) for rows in CLIENTS.values()
    ]
    np.testing.assert_allclose(end.reshape(3, 1), sum(ends) / 33, atol=1e-5)


def test_steps_are_counted_only_on_clients():
    counting = Accumulate(SGD(0.1), 2)
    for algorithm in fl.algorithms.fedavg(SGD(0.1), counting), fl.algorithms.mimelite(counting):
        with pytest.raises(fl.FedloomError, match="count a client's steps"):
            fl.Simulation(fl.Model(LINES["torch_module"], "mse"), CLIENTS, algorithm).init()


def by_pixel(framework, outputs):
    if framework == "keras":
        return keras.Sequential([keras.Input((4, 5, 3)), keras.layers.Dense(outputs, use_bias=False)])
    return nn.Linear(3, outputs, bias=False)


@pytest.mark.parametrize("framework", ["keras", "torch_module"])
@pytest.mark.parametrize("classes", [2, 4], ids=["yes or no", "classes"])
def test_an_ignored_label_counts_in_neither_the_gradient_nor_the_metrics(framework, classes):
    masks = np.where(RNG.random((6, 4, 5)) < 0.3, 255, RNG.integers(0, classes, (6, 4, 5))).astype(np.uint8)
    losses = keras.losses.BinaryCrossentropy, keras.losses.SparseCategoricalCrossentropy
    names = "binary_cross_entropy_with_logits", "cross_entropy"
    loss = losses[classes > 2](from_logits=True) if framework == "keras" else names[classes > 2]
    net, clients = (
        by_pixel(framework, 4 if classes > 2 else 1),
        fl.from_clients({"a": {"x": IMAGES, "y": masks}}),
    )
    model = fl.Model(net, loss, ["dice", "iou", "perplexity"], ignore=255, class_axis=-1, masks=["y"])
    sim = fl.Simulation(model, clients, FEDAVG)
    state, trained = sim.step(sim.init())
    start, end = (next(iter(each.weights.values())) for each in (sim.init(), state))
    start, end = (start, end) if framework == "keras" else (start.T, end.T)

    x, y = IMAGES[masks != 255], masks[masks != 255]
    logs = log_softmax(x @ start if classes > 2 else np.hstack([0 * x[:, :1], x @ start]), 1)
    errors = np.exp(logs) - np.eye(classes)[y] if classes > 2 else expit(x @ start) - y[:, None]
    np.testing.assert_allclose(end, start - 0.5 * x.T @ errors / len(x), atol=1e-5)
    average, mean = "macro" if classes > 2 else "binary", -logs[np.arange(len(y)), y].mean()
    for found in trained, sim.evaluate(sim.init(), clients):
        assert (found["loss"], found["perplexity"]) == pytest.approx((mean, math.exp(mean)), rel=1e-5)
        assert found["dice"] == pytest.approx(metrics.f1_score(y, logs.argmax(1), average=average))
        assert found["iou"] == pytest.approx(metrics.jaccard_score(y, logs.argmax(1), average=average))


def test_a_torch_module_under_its_own_loss_has_to_leave_the_ignored_label_out():
    def counts_all(outputs, labels):
        return (outputs[..., 0].sigmoid() - labels).square().mean()

    def leaves_out(outputs, labels):
        return (outputs[..., 0].sigmoid() - labels)[labels != 255].square().mean()

    clients = fl.from_clients({"a": {"x": IMAGES, "y": RNG.choice([0, 1, 255], (6, 4, 5))}})
    fl.Simulation(fl.Model(nn.Linear(3, 1), leaves_out, ignore=255), clients, FEDAVG).init()
    with pytest.raises(fl.FedloomError, match="still counts"):
        fl.Simulation(fl.Model(nn.Linear(3, 1), counts_all, ignore=255), clients, FEDAVG).init()
    with pytest.raises(fl.FedloomError, match="ignore= needs"):
        fl.Simulation(fl.Model(nn.Linear(3, 1), "mse", ignore=255), clients, FEDAVG).init()


def test_keras_takes_classes_on_the_second_axis():
    masks = RNG.integers(0, 4, (6, 5, 3))
    clients, loss = (
        fl.from_clients({"a": {"x": IMAGES, "y": masks}}),
        keras.losses.SparseCategoricalCrossentropy(True),
    )
    sim = fl.Simulation(fl.Model(by_pixel("keras", 3), loss, ["accuracy"], class_axis=1), clients, FEDAVG)
    outputs, found = sim.predict(sim.init(), clients), sim.evaluate(sim.init(), clients)
    expected = nn.functional.cross_entropy(torch.tensor(outputs), torch.tensor(masks)).item()
    assert (found["loss"], found["accuracy"]) == pytest.approx(
        (expected, (outputs.argmax(1) == masks).mean())
    )


@pytest.mark.parametrize("framework", ["keras", "torch_module"])
def test_a_scaled_target_is_learnt_in_deviations_and_reported_in_its_own_units(framework):
    y = (X - X.mean(0)).astype(float) @ [[1e4, 0.01], [2e4, 0], [0, 0.03]] + [1e9, -5]
    clients = fl.from_arrays({"x": X, "y": y + RNG.normal(size=y.shape) * [5e3, 0.01]}, fl.partition.IID(3))
    y, scale = clients.pooled()["y"], fl.Standardize.fit(clients, "y")
    net = (
        keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)])
        if framework == "keras"
        else nn.Linear(3, 2)
    )
    sim = fl.Simulation(fl.Model(net, "mse", ["mae", "r2"], target_scale=scale), clients, FEDAVG)
    run = sim.run(12)
    said, found = sim.predict(run.state, clients), sim.evaluate(run.state, clients)
    assert found["r2"] == pytest.approx(metrics.r2_score(y, said)) and run.history[-1]["r2"] > 0.8
    assert found["mae"] == pytest.approx(metrics.mean_absolute_error(y, said))
    assert found["loss"] == pytest.approx(np.mean(((said - y) / y.std(0)) ** 2), rel=1e-4)
