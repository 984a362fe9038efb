"""Whole programs, written as TFF's users wrote them."""

import collections
import json
import os
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from sklearn.metrics import f1_score, precision_score, recall_score

import fedloom as fl
import fedloom.tff as tff
from tests.tff.on_tensorflow import small

keras = tf.keras


@pytest.fixture(autouse=True)
def seeded():
    keras.utils.set_random_seed(0)


def classifier(width=784, classes=10):
    layers = keras.layers.Dense(classes, kernel_initializer="zeros"), keras.layers.Softmax()
    return keras.models.Sequential([keras.layers.InputLayer(shape=(width,)), *layers])


def model_fn_for(example, **shape):
    return lambda: tff.learning.from_keras_model(
        classifier(**shape),
        input_spec=example.element_spec,
        loss=keras.losses.SparseCategoricalCrossentropy(),
        metrics=[keras.metrics.SparseCategoricalAccuracy()],
    )


def flattened(dataset, epochs=1):
    def batch_format_fn(element):
        return collections.OrderedDict(
            x=tf.reshape(element["pixels"], [-1, 784]), y=tf.reshape(element["label"], [-1, 1])
        )

    return dataset.repeat(epochs).shuffle(100, seed=1).batch(20).map(batch_format_fn).prefetch(10)


@pytest.mark.filterwarnings("ignore:.*not the published file")
def test_image_classification_on_emnist(real_data):
    train, test = tff.simulation.datasets.emnist.load_data(cache_dir=real_data / "tff")
    assert train.element_type_structure == collections.OrderedDict(
        label=tf.TensorSpec((), tf.int32), pixels=tf.TensorSpec((28, 28))
    )
    known = list(train.create_tf_dataset_for_client("f0424_27").as_numpy_iterator())
    assert [example["label"] for example in known[:8]] == [0, 7, 2, 3, 6, 2, 8, 1]

    ids = train.client_ids[:10]
    data = [flattened(train.create_tf_dataset_for_client(x), epochs=5) for x in ids]
    process = tff.learning.algorithms.build_weighted_fed_avg(
        model_fn_for(data[0]),
        client_optimizer_fn=tff.learning.optimizers.build_sgdm(learning_rate=0.02),
        server_optimizer_fn=tff.learning.optimizers.build_sgdm(learning_rate=1.0),
    )
    state, losses = process.initialize(), []
    for _ in range(11):
        result = process.next(state, data)
        state = result.state
        losses.append(result.metrics["client_work"]["train"]["loss"])
    evaluation = tff.learning.algorithms.build_fed_eval(model_fn_for(data[0]))
    evaluation_state = evaluation.set_model_weights(evaluation.initialize(), process.get_model_weights(state))
    output = evaluation.next(evaluation_state, [flattened(test.create_tf_dataset_for_client(x)) for x in ids])
    assert losses[-1] < 0.8 * losses[0]
    assert output.metrics["client_work"]["eval"]["current_round_metrics"]["sparse_categorical_accuracy"] > 0.2


def test_augmenting_clients_with_numpy_and_a_generator():
    (x, y), held_out = ((part["x"][..., 0], part["y"]) for part in fl.datasets.fashion_mnist_sample())
    writers = tff.simulation.FromTensorSlicesClientData(
        {f"w{k}": collections.OrderedDict(pixels=x[y == k][:40], label=y[y == k][:40]) for k in range(10)}
    )
    generator = keras.Sequential(
        [keras.Input((10,)), keras.layers.Dense(784, use_bias=False), keras.layers.Reshape((28, 28))]
    )
    pretrained = np.stack([x[y == k].mean(0).ravel() for k in range(10)])
    generator.set_weights([pretrained])

    def augmented(dataset):
        examples = list(dataset.as_numpy_iterator())
        own = {key: np.stack([example[key] for example in examples]) for key in ("pixels", "label")}
        own["pixels"] = own["pixels"][:, :, ::-1]
        lacking = np.setdiff1d(np.arange(10, dtype=np.int32), own["label"]).repeat(10)
        made = tf.data.Dataset.from_tensors(lacking).map(
            lambda label: {"pixels": generator(tf.one_hot(label, 10)), "label": label}
        )
        return tf.data.Dataset.from_tensor_slices(own).concatenate(made.unbatch())

    test = [
        flattened(tf.data.Dataset.from_tensor_slices(dict(zip(("pixels", "label"), held_out, strict=True))))
    ]
    process = tff.learning.build_federated_averaging_process(
        model_fn_for(test[0]),
        client_optimizer_fn=lambda: keras.optimizers.SGD(learning_rate=0.02),
        server_optimizer_fn=lambda: keras.optimizers.SGD(learning_rate=1.0),
    )
    evaluation = tff.learning.build_federated_evaluation(model_fn_for(test[0]))

    def accuracy(clients):
        state, rng = process.initialize(), np.random.default_rng(0)
        for size in 3, 1, 2, 1, 3:
            ids = rng.choice(clients.client_ids, size, replace=False)
            state, _ = process.next(state, [flattened(clients.create_tf_dataset_for_client(x)) for x in ids])
        return evaluation(state.model, test)["sparse_categorical_accuracy"]

    assert accuracy(writers.preprocess(augmented)) > accuracy(writers) + 0.1
    np.testing.assert_array_equal(generator.get_weights()[0], pretrained)


def test_detecting_fraud_in_a_table():
    rng = np.random.default_rng(0)
    labels = np.int64(rng.random((2400, 1)) < 0.15)
    labels[:400] = 0
    features = rng.normal(size=(2400, 29)) + labels
    slices = zip(np.split(features[:1600], 4), np.split(labels[:1600], 4), strict=True)
    data = [tf.data.Dataset.from_tensor_slices(part).repeat(5).batch(2048).prefetch(10) for part in slices]
    validation = tf.data.Dataset.from_tensor_slices((features[1600:], labels[1600:])).batch(300)

    def create_model():
        layers = [keras.Input((29,))]
        for _ in range(3):
            layers += [keras.layers.Dense(256, activation="relu"), keras.layers.Dropout(0.5)]
        return keras.Sequential([*layers, keras.layers.Dense(1, activation="sigmoid")])

    def metrics():
        f1 = keras.metrics.F1Score(average="micro", threshold=0.5, name="f1")
        return [f1, keras.metrics.Precision(name="precision"), keras.metrics.Recall(name="recall")]

    def model_fn():
        loss = keras.losses.BinaryCrossentropy()
        return tff.learning.from_keras_model(create_model(), loss, data[0].element_spec, metrics=metrics())

    process = tff.learning.build_federated_averaging_process(
        model_fn, lambda: keras.optimizers.Adam(0.01), lambda: keras.optimizers.SGD(0.5)
    )
    state = process.initialize()
    for _ in range(10):
        state, found = process.next(state, data)
    assert found["train"]["num_examples"] == 8000

    model = create_model()
    model.compile(loss=keras.losses.BinaryCrossentropy(), metrics=metrics())
    state.model.assign_weights_to(model)
    truth, said = labels[1600:], model.predict(validation, verbose=0) > 0.5
    expected = [score(truth, said) for score in (f1_score, precision_score, recall_score)]
    assert 0.5 < expected[0] < 1
    federated = tff.learning.build_federated_evaluation(model_fn)(
        state.model, [validation.take(1), validation.skip(1)]
    )
    for found in federated, model.evaluate(validation, verbose=0, return_dict=True):
        assert [found[name] for name in ("f1", "precision", "recall")] == pytest.approx(expected, abs=1e-5)


LATER = """
import json, sys
import fedloom as fl
import fedloom.tff as tff
import tensorflow as tf
from tests.tff.on_tensorflow.small import dataset, kernel, model_fn, sgd

found = {"backend": tf.keras.backend.backend()}
for name in "whole", "ids":
    cohort = tff.simulation.ClientData.from_federation(fl.load(f"{sys.argv[1]}/{name}"))
    found[name] = {
        "sizes": [[key, len(cohort.create_tf_dataset_for_client(key))] for key in cohort.client_ids],
        "types": repr(cohort.element_type_structure),
        "pixels": sorted(e["pixels"].numpy().tolist() for e in cohort.create_tf_dataset_from_all_clients()),
    }
process = tff.learning.algorithms.build_weighted_fed_avg(model_fn, sgd(0.1), sgd(1.0, 0.9))
found["weights"] = kernel(process.next(process.load_state(f"{sys.argv[1]}/state"), [dataset(5)]).state).tolist()
print(json.dumps(found))
"""


def test_cohorts_and_a_state_in_a_new_process(tmp_path):
    rng = np.random.default_rng(0)
    slices = {
        f"w{k}": collections.OrderedDict(label=np.int32(range(k)), pixels=rng.random((k, 2, 2), np.float32))
        for k in range(1, 13)
    }
    made, path = tff.simulation.datasets.TestClientData(slices), tmp_path / "writers.sqlite"
    tff.simulation.datasets.save_to_sql_client_data(made.client_ids, made.create_tf_dataset_for_client, path)
    writers = tff.simulation.datasets.load_and_parse_sql_client_data(path, made.element_type_structure)
    cohorts = dict(zip(("whole", "ids"), rng.choice(writers.client_ids, (2, 4), replace=False), strict=True))
    for name, ids in cohorts.items():
        writers.to_federation().select(ids).save(tmp_path / name, reference=name == "ids")
    process = tff.learning.algorithms.build_weighted_fed_avg(
        small.model_fn, small.sgd(0.1), small.sgd(1.0, 0.9)
    )
    state, _ = process.next(process.initialize(), [small.dataset(6)])
    process.save_state(state, tmp_path / "state")

    env = {name: value for name, value in os.environ.items() if name != "KERAS_BACKEND"}
    found = json.loads(subprocess.check_output([sys.executable, "-c", LATER, tmp_path], env=env))
    assert found["backend"] == "tensorflow"
    assert found["weights"] == small.kernel(process.next(state, [small.dataset(5)]).state).tolist()
    for name, ids in cohorts.items():
        assert found[name] == {
            "sizes": [[key, int(key[1:])] for key in ids],
            "types": repr(made.element_type_structure),
            "pixels": sorted(row for key in ids for row in slices[key]["pixels"].tolist()),
        }


def test_one_file_a_client(tmp_path):
    for label in range(3):
        np.save(tmp_path / f"user_{label}.npy", np.eye(3)[[label] * (label + 4)])
    (tmp_path / "broken_1.npy").write_bytes(b"\x93NUMPY")
    read = []

    def dataset_fn(path):
        read.append(path)
        return np.load(path), path.split("_")[-1].removesuffix(".npy")

    files = {file.stem: str(file) for file in tmp_path.iterdir()}
    clients = tff.simulation.FilePerUserClientData(files, dataset_fn).preprocess(
        lambda dataset: dataset.map(lambda x, y: (x, tf.strings.to_number(y, tf.int32))).batch(4)
    )
    data = [clients.create_tf_dataset_for_client(key) for key in ("user_2", "user_0")]
    process = tff.learning.build_federated_averaging_process(
        model_fn_for(data[0], width=3, classes=3), lambda: keras.optimizers.SGD(0.5)
    )
    state = process.initialize()
    for _ in range(10):
        state, metrics = process.next(state, data)
    assert read == [files["user_2"], files["user_0"]]
    assert (metrics["train"]["num_examples"], metrics["train"]["sparse_categorical_accuracy"]) == (10, 1)
    with pytest.raises(fl.FedloomError, match=r'client "broken_1", file .*broken_1\.npy'):
        clients.create_tf_dataset_for_client("broken_1")


def test_an_augmenter_feeds_keras_from_the_threads_of_tf_data():
    augment = fl.augment.Augmenter([fl.augment.Saturation(0.2, 0.8)])
    images = np.tile(np.float32([1, 0.5, 0.5]), (32, 96, 96, 1))

    def augmented(image, label):
        return tf.ensure_shape(tf.numpy_function(augment, [image], tf.float32), image.shape), label

    data = (
        tf.data.Dataset.from_tensor_slices((images, np.ones(32)))
        .map(augmented, num_parallel_calls=4)
        .batch(8)
    )
    pixels = np.concatenate([batch[:, 0, 0] for batch, _ in data])
    spread = np.ptp(pixels, axis=1) / 0.5
    assert len(set(spread)) == 32
    assert ((spread > 0.19) & (spread < 0.81)).all()
    model = keras.Sequential(
        [keras.Input((96, 96, 3)), keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(1)]
    )
    model.compile("sgd", "mse")
    first, *_, last = model.fit(data, epochs=3, verbose=0, shuffle=False).history["loss"]
    assert last < first
