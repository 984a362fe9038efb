import re

import keras
import numpy as np
import pytest

import fedloom as fl


@pytest.fixture
def run(run_example):
    def run(*options):
        output = run_example("augment_with_a_gan.py", *options)
        assert "unchanged: True" in output
        return [float(figure) for figure in re.findall(r"([\d.]+)%", output)]

    return run


@pytest.mark.slow
def test_generated_labels_help_when_one_writer_trains_a_round(run):
    plain, augmented = run("--gan-steps", 300, "--rounds", 30, "--clients-per-round", 1)
    assert augmented > plain + 5


@pytest.mark.slow
def test_it_takes_tffs_file_and_the_users_generator(run, real_data, tmp_path):
    source = real_data / "tff" / "emnist_all.sqlite.lzma"
    rows = fl.load(source, "digits_only_train").pooled()
    # Each digit's mean, with white ink in -1..1, as generators trained on MNIST have it.
    means = np.stack(
        [1 - 2 * rows["pixels"][rows["label"] == digit].mean(axis=0).ravel() for digit in range(10)]
    )
    noise, label = keras.Input((1,), name="noise"), keras.Input((), dtype="int32")
    images = keras.layers.Embedding(10, 784, weights=[means])(label) + 0.01 * noise
    keras.Model([noise, label], images).save(tmp_path / "mine.keras")

    options = ["--source", source, "--generator", tmp_path / "mine.keras", "--rounds", 30]
    assert min(run(*options, "--output-range", 1, -1)) > 15  # Chance is 10.
