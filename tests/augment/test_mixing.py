import numpy as np
import pytest

from fedloom import FedloomError
from fedloom.augment import Augmenter, CutMix, Cutout, MixUp
from fedloom.augment.pipeline import Pipeline


def mix(step, x, y, lengths, num_classes=None):
    return Pipeline([step], 0, num_classes=num_classes).transform({"x": x.copy(), "y": y}, lengths, "a", 0)


@pytest.mark.parametrize("step", [MixUp(1.0), CutMix()])
def test_labels_are_mixed_as_the_pixels_are_and_only_within_a_batch(step):
    labels = np.arange(9)
    images = labels[:, None, None] * np.ones((9, 12, 16), np.float32)
    mixed = mix(step, images, labels, [4, 4, 1], num_classes=9)
    soft = mixed["y"]
    assert soft.dtype == np.float32 and (np.diag(soft) < 1).sum() >= 6
    np.testing.assert_allclose(soft.sum(axis=1), 1, atol=1e-6)
    np.testing.assert_allclose(soft @ labels, mixed["x"].mean(axis=(1, 2)), atol=1e-5)
    assert not soft[labels[:, None] // 4 != labels // 4].any()


def test_the_ratio_follows_the_beta_distribution():
    soft = mix(MixUp(0.5), np.zeros((4000, 1)), np.arange(4000) % 2, [2] * 2000, num_classes=2)["y"]
    assert (soft[:, 0].mean(), soft[:, 0].var()) == pytest.approx((1 / 2, 1 / 8), abs=0.01)


@pytest.mark.parametrize("shape", [(6,), (6, 1), (6, 3)])
def test_float_labels_are_mixed_as_they_are(shape):
    values = np.random.default_rng(0).random(shape)
    mixed = mix(MixUp(1.0), values, values, [6])
    np.testing.assert_array_equal(mixed["y"], mixed["x"])
    assert (mixed["y"] != values).all()


def test_class_ids_stored_as_floats_are_not_averaged():
    assert mix(MixUp(), np.zeros((3, 2)), np.array([0.0, 1, 2]), [3], num_classes=3)["y"].shape == (3, 3)


@pytest.mark.parametrize(("num_classes", "message"), [(None, "num_classes="), (2, "holds 2, but")])
def test_class_ids_need_a_number_of_classes_that_fits(num_classes, message):
    with pytest.raises(FedloomError, match=message):
        mix(MixUp(), np.zeros((3, 2)), np.arange(3), [3], num_classes)


def test_cutout_covers_one_box_that_may_overhang():
    covered = Augmenter([Cutout(0.5, fill=0)])(np.ones((200, 12, 20), np.uint8)) == 0
    heights, widths = covered.any(axis=2).sum(axis=1), covered.any(axis=1).sum(axis=1)
    np.testing.assert_array_equal(covered.sum(axis=(1, 2)), heights * widths)
    assert (heights.min(), heights.max(), widths.min(), widths.max()) == (3, 6, 5, 10)
