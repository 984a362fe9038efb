"""Keras's own metrics against Keras's `evaluate`, on whichever back end KERAS_BACKEND names."""

import keras
import numpy as np
import pytest
from keras import metrics as m

from fedloom.errors import FedloomWarning
from fedloom.metrics import Seen
from fedloom.metrics.foreign import as_metric

RNG = np.random.default_rng(0)
IDS, SOFTMAX = RNG.integers(0, 3, 60), RNG.dirichlet(np.ones(3), 60)
TASKS = {
    "binary": (
        (IDS[:, None] == 0) * 1.0,
        SOFTMAX[:, :1],
        lambda: [
            m.AUC(),
            m.Precision([0.3, 0.6]),
            m.F1Score(threshold=0.5),
            m.BinaryIoU(),
            m.BinaryAccuracy(),
        ],
    ),
    "classes": (
        IDS,
        SOFTMAX,
        lambda: [m.SparseTopKCategoricalAccuracy(2), m.MeanIoU(3, sparse_y_pred=False)],
    ),
    "one_hot": (
        np.eye(3)[IDS],
        SOFTMAX,
        lambda: [m.F1Score(), m.Recall(class_id=1), m.AUC(multi_label=True)],
    ),
    "values": (
        RNG.normal(size=(60, 3)),
        SOFTMAX,
        lambda: [m.RootMeanSquaredError(), m.R2Score(), m.CosineSimilarity()],
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", TASKS)
def test_keras_metrics_agree_with_evaluate(kind):
    labels, outputs, make = TASKS[kind]
    labels, outputs = labels.astype(np.int32 if kind == "classes" else np.float32), outputs.astype(np.float32)
    net, theirs = keras.Sequential([keras.Input(outputs.shape[1:]), keras.layers.Identity()]), make()
    net.compile(loss="sparse_categorical_crossentropy" if kind == "classes" else "mse", metrics=theirs)
    expected = net.evaluate(outputs, labels, batch_size=60, verbose=0, return_dict=True)
    for metric, twin in zip(map(as_metric, make()), theirs, strict=True):
        total = None
        for part in Seen(labels, outputs, None, np.array([20, 20, 20]), kind, False).split():
            total = metric.merge(total, metric.measure(part))
            metric.result_of_each(part)  # Another total, which must not disturb this one.
        wanted = keras.ops.convert_to_numpy(expected[twin.name])
        np.testing.assert_allclose(metric.result(total), wanted, atol=1e-5, err_msg=twin.name)


def test_a_keras_metric_that_takes_probabilities_warns_of_logits():
    with pytest.warns(FedloomWarning, match="logits"):
        as_metric(m.AUC()).measure(
            Seen(np.ones((1, 1)), np.ones((1, 1)), None, np.array([1]), "binary", True)
        )
