from importlib.resources import files

import numpy as np
import pytest

import fedloom as fl


def test_the_sample_is_balanced_and_scaled():
    for part, each in zip(fl.datasets.fashion_mnist_sample(), (800, 200), strict=True):
        assert (part["x"].shape, part["x"].dtype) == ((10 * each, 28, 28, 1), np.float32)
        assert (part["x"].min(), part["x"].max(), part["y"].dtype) == (0, 1, np.int32)
        assert np.bincount(part["y"]).tolist() == [each] * 10


def test_it_is_fashion_mnist():
    train, test = fl.datasets.fashion_mnist_sample()
    # The whole data set's first labels, and its mean and standard deviation.
    assert train["y"][:5].tolist() == [9, 0, 0, 3, 0] and test["y"][:5].tolist() == [9, 2, 1, 1, 6]
    assert (train["x"].mean(), train["x"].std()) == pytest.approx((0.286, 0.353), abs=0.003)
    means = np.array([train["x"][train["y"] == label].mean(axis=0).ravel() for label in range(10)])
    nearest = np.argmax(test["x"].reshape(2000, -1) @ means.T - (means**2).sum(axis=1) / 2, axis=1)
    assert np.mean(nearest == test["y"]) > 0.6


def test_the_class_names_fit_the_pictures():
    train, _ = fl.datasets.fashion_mnist_sample()
    names = fl.datasets.FASHION_MNIST_CLASSES
    means = {name: train["x"][train["y"] == label].mean(axis=0) for label, name in enumerate(names)}
    assert min(names, key=lambda name: means[name].sum(axis=0).clip(max=1).sum()) == "Trouser"
    assert min(names, key=lambda name: means[name].sum(axis=1).clip(max=1).sum()) == "Sneaker"


def test_it_is_small_and_ships_with_its_notice():
    folder = files("fedloom.datasets")
    assert len((folder / "fashion_mnist_sample.npz").read_bytes()) < 5_000_000
    assert "2017 Zalando SE" in (folder / "fashion_mnist_sample.LICENSE.txt").read_text("utf-8")
