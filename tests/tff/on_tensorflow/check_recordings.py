import json
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import fedloom.tff as tff

FOLDER = Path(__file__).parents[2] / "fixtures" / "tff_recordings"
NAMES = sorted(path.stem for path in FOLDER.glob("*.json"))


class Recording:
    def __init__(self, name):
        self.settings = settings = json.loads((FOLDER / f"{name}.json").read_text(encoding="utf-8"))
        with np.load(FOLDER / f"{name}.npz") as file:
            self.arrays = dict(file)
        self.datasets = [
            tf.data.Dataset.from_tensor_slices({c: self.arrays[f"client{i}_{c}"] for c in "xy"})
            .batch(settings["batch_size"])
            .repeat(settings["epochs"])
            for i in range(settings["clients"])
        ]
        weightings = tff.learning.ClientWeighting
        self.weighting = weightings.UNIFORM if settings["weighting"] == "uniform" else weightings.NUM_EXAMPLES

    def weights(self, round):
        return [self.arrays[f"round{round}_w{j}"] for j in range(4)]

    def optimizers(self, build):
        given = self.settings["client_optimizer"], self.settings["server_optimizer"]
        return [build(each["name"], {k: v for k, v in each.items() if k != "name"}) for each in given]

    def model_fn(self):
        start, binary = self.weights(0), self.settings["task"] == "binary"
        penalty = keras.regularizers.L2(self.settings["l2"]) if self.settings["l2"] else None
        hidden = keras.layers.Dense(len(start[1]), "tanh", kernel_regularizer=penalty)
        net = keras.Sequential([hidden, keras.layers.Dense(len(start[3]), "sigmoid" if binary else None)])
        if binary:
            loss = keras.losses.BinaryCrossentropy()
            kinds = keras.metrics.Precision, keras.metrics.Recall, keras.metrics.AUC
            metrics = [kind(name=kind.__name__.lower()) for kind in kinds]
        else:
            loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
            metrics = [lambda: keras.metrics.SparseCategoricalAccuracy(name="accuracy")]
        return tff.learning.models.from_keras_model(net, loss, self.datasets[0].element_spec, metrics=metrics)

    def compare(self, round, weights, train):
        for found, expected in zip(weights.trainable, self.weights(round + 1), strict=True):
            np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5)
        expected = self.settings["train_metrics"][round]
        assert list(train) == list(expected)
        assert train == pytest.approx(expected, rel=0, abs=1e-5)


def test_all_ten_are_there():
    assert len(NAMES) == 10


@pytest.mark.parametrize("name", NAMES)
def test_the_new_spelling(name):
    def build(kind, settings):
        return getattr(tff.learning.optimizers, "build_sgdm" if kind == "sgd" else f"build_{kind}")(
            **settings
        )

    it = Recording(name)
    process = tff.learning.algorithms.build_weighted_fed_avg(
        it.model_fn, *it.optimizers(build), client_weighting=it.weighting
    )
    state = process.set_model_weights(
        process.initialize(), tff.learning.models.ModelWeights(it.weights(0), [])
    )
    for round in range(len(it.settings["train_metrics"])):
        result = process.next(state, it.datasets)
        state = result.state
        it.compare(round, process.get_model_weights(state), result.metrics["client_work"]["train"])


@pytest.mark.parametrize("name", ["fedavg", "binary_client_adam", "server_adam"])
def test_the_old_spelling_with_keras_optimizers(name):
    def build(kind, settings):
        return lambda: {"sgd": keras.optimizers.SGD, "adam": keras.optimizers.Adam}[kind](**settings)

    it = Recording(name)
    process = tff.learning.build_federated_averaging_process(it.model_fn, *it.optimizers(build))
    state = tff.learning.state_with_new_model_weights(process.initialize(), it.weights(0), [])
    for round in range(len(it.settings["train_metrics"])):
        state, metrics = process.next(state, it.datasets)
        assert list(metrics) == ["broadcast", "aggregation", "train"]
        it.compare(round, state.model, metrics["train"])
