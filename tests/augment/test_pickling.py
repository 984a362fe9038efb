"""Whatever is sent to a cluster's workers arrives whole, after it has been used too."""

import pickle
from pathlib import Path

import cloudpickle
import keras
import numpy as np
import pytest
from PIL import Image

import fedloom as fl
from fedloom import augment as A
from tests.formats.writers import assert_same

IMAGES = np.random.default_rng(0).integers(256, size=(8, 2, 2), dtype=np.uint8)
ROWS = {"x": IMAGES, "y": np.array([3, 7, 7, 7] * 2)}
CLIENTS = fl.from_arrays(ROWS, fl.partition.Contiguous(2))
GAN = Path(__file__).parents[1] / "generative" / "fixtures" / "image-v1.safetensors"
FROM_NOISE = {"labels": 3, "output_range": (-9, 9)}


def sent(value):
    return pickle.loads(cloudpickle.dumps(value))


def keras_generator():
    return A.Generate(keras.Sequential([keras.Input((3,)), keras.layers.Dense(4)]), **FROM_NOISE)


def torch_generator():
    return A.Generate(pytest.importorskip("torch").nn.Linear(3, 4), noise_shape=3, **FROM_NOISE)


STEPS = {
    "transforms": lambda: [A.Flip(), A.Once(A.Noise(0.1)), A.Cutout(0.5), A.MixUp()],
    "own code": lambda: [
        A.Add(lambda examples, context: examples),
        A.Only(lambda batch, context: batch | {"x": batch["x"] // 2}, clients=lambda key: key == "0"),
        A.EachExample(lambda row, context: row | {"x": context.rng.permutation(row["x"])}),
    ],
    "adders": lambda: [A.Smote(discrete=[]), A.Oversample(count=2), A.Share(ROWS, count=2)],
    "function": lambda: [
        A.Generate(lambda z: z, noise_shape=4, labeler=lambda x: x[:, 0], output_range=(-9, 9))
    ],
    "gan": lambda: [A.Generate(fl.generative.ConditionalGAN.load(GAN))],
    "keras generator": lambda: [keras_generator()],
    "keras layer": lambda: [keras.layers.RandomFlip()],
    "torch generator": lambda: [torch_generator()],
}


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[pytest.mark.slow] * n.startswith(("gan", "keras", "torch"))) for n in STEPS],
)
def test_steps(name):
    augmented = A.apply(CLIENTS, STEPS[name]())
    expected = dict(augmented)
    assert expected["0"]["x"].tolist() != CLIENTS["0"]["x"].tolist()
    assert_same(sent(augmented), fl.from_clients(expected))


@pytest.mark.slow
def test_a_gan_takes_its_weights_along_once():
    gan = fl.generative.ConditionalGAN.load(GAN)
    unused = cloudpickle.dumps(gan)
    made = gan.sample([3, 7])
    assert len(cloudpickle.dumps(gan)) == len(unused)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(gan)).sample([3, 7]), made)


def test_an_augmenter_goes_on_from_its_last_call():
    augment = A.Augmenter([A.Noise(0.1), lambda batch, context: batch], layout="HW")
    first = augment(IMAGES)
    second = sent(augment)(IMAGES)
    assert second.tolist() == augment(IMAGES).tolist() != first.tolist()


def test_every_source_and_view(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.csv").write_text("size,kind,y\n1,big,0\n2,small,1\n", encoding="utf-8")
        np.save(tmp_path / f"{name}.npy", IMAGES)
        (tmp_path / "pictures" / name).mkdir(parents=True)
        Image.fromarray(IMAGES[0]).save(tmp_path / "pictures" / name / "0.png")
    table = fl.from_table(tmp_path / "*.csv", label="y", keep="kind")
    for clients in [
        table,
        table.map(fl.Standardize.fit(table)).cache().sample(1),
        table.split_examples(0.5, group="kind")[1],
        fl.from_files(tmp_path / "*.csv"),
        fl.from_files(tmp_path / "*.npy", lambda path: (np.load(path), "cat"), ["cat"]),
        fl.from_image_folder(tmp_path / "pictures"),
        fl.from_function(range(2), lambda number: {"x": IMAGES[number]}),
    ]:
        clients.pooled()
        twin = sent(clients)
        assert_same(twin, clients)
        assert (twin.classes, twin.encoding) == (clients.classes, clients.encoding)
