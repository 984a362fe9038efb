import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from fedloom import FedloomError
from fedloom.augment import Augmenter, Crop, Flip, Rotate, Shift, Zoom
from fedloom.augment.transforms import kernels

IMAGES = np.random.default_rng(0).random((6, 14, 22, 3), np.float32)


@pytest.fixture(params=["jax", "numpy"], autouse=True)
def library(request, monkeypatch):
    monkeypatch.setattr(kernels, "is_forked", lambda: request.param == "numpy")
    monkeypatch.setattr(kernels, "_SMALL_IMAGE", 0)


def run(steps, images=IMAGES, **settings):
    return Augmenter(steps, **settings)(images)


@pytest.mark.parametrize(("fill", "mode"), [(0.25, "grid-constant"), ("edge", "nearest")])
def test_rotate_is_scipys_on_an_oblong_image(fill, mode):
    expected = ndimage.rotate(IMAGES, 25, axes=(1, 2), reshape=False, order=1, mode=mode, cval=0.25)
    np.testing.assert_allclose(run([Rotate((25, 25), fill=fill)]), expected, atol=1e-5)


def test_rotate_is_pillows_away_from_the_border():
    image = (IMAGES[0] * 255).astype(np.uint8)
    expected = np.asarray(Image.fromarray(image).rotate(-15, Image.Resampling.BILINEAR), int)
    assert np.abs(run([Rotate((-15, -15))], image) - expected)[4:-4, 4:-4].max() <= 1


def test_shift_is_a_fraction_of_each_side():
    expected = ndimage.shift(IMAGES, (0, 1.4, 2.2, 0), order=1, mode="grid-constant")
    np.testing.assert_allclose(run([Shift((0.1, 0.1), fill=0)]), expected, atol=1e-5)


@pytest.mark.parametrize("factor", [0.7, 1.6])
def test_zoom_is_about_the_centre(factor):
    centre = np.array([0, 6.5, 10.5, 0])
    scale = np.array([1, 1 / factor, 1 / factor, 1])
    expected = ndimage.affine_transform(IMAGES, scale, centre - scale * centre, order=1, mode="grid-constant")
    np.testing.assert_allclose(run([Zoom(factor, factor, fill=0)]), expected, atol=1e-5)


def test_crop_reaches_every_window_of_the_padded_image_exactly():
    padded = np.pad(IMAGES[0], ((1, 1), (1, 1), (0, 0)))
    windows = {padded[top : top + 14, left : left + 22].tobytes() for top in range(3) for left in range(3)}
    assert {image.tobytes() for image in run([Crop(1, fill=0)], IMAGES[[0] * 128])} == windows


def test_consecutive_steps_apply_in_order_and_sample_once():
    square = IMAGES[:, :, :14]
    turned = run([Flip(p=1), Rotate((90, 90))], square)
    np.testing.assert_array_equal(turned, np.rot90(square[:, :, ::-1], axes=(1, 2)))
    # Sampled twice, the image would come back blurred and without its corners.
    np.testing.assert_allclose(run([Rotate((30, 30)), Rotate((-30, -30))]), IMAGES, atol=1e-5)


@pytest.mark.parametrize("dtype", [np.uint16, np.float64])
def test_flips_are_exact_alone_and_inside_a_warp(dtype):
    images = (np.random.default_rng(1).random(IMAGES.shape) * 60_000).astype(dtype)
    if dtype == np.float64:
        images[:, 3, 4] = np.nan
    np.testing.assert_array_equal(run([Flip("vertical", p=1)], images), images[:, ::-1])
    np.testing.assert_array_equal(run([Flip(p=1), Rotate(20, p=0)], images), images[:, :, ::-1])


def test_a_number_means_either_way_up_to_it():
    dots = np.zeros((128, 21, 41), np.float32)
    dots[:, 10, 35] = 1
    centres = np.array([ndimage.center_of_mass(image) for image in run([Rotate(15)], dots)]) - (10, 20)
    angles = np.degrees(np.arctan2(*centres.T))
    assert -15.3 < angles.min() < -13 and 13 < angles.max() < 15.3
    np.testing.assert_allclose(np.hypot(*centres.T), 15, atol=0.1)


def test_each_image_is_filled_with_its_own_background():
    images = np.empty((3, 14, 22, 3), np.float32)
    images[:] = np.array([[1, 1, 1], [0, 0, 0], [0.2, 0.4, 0.9]])[:, None, None]
    backgrounds = images[:, 0, 0].copy()
    images[:, :, 7:15] = 0.5  # The subject touches the top and the bottom.
    moved = run([Rotate((30, 30)), Shift((0.2, 0.2))], images)
    np.testing.assert_array_equal(moved[:, 0, 0], backgrounds)


def test_a_fill_that_the_images_cannot_hold_is_refused():
    with pytest.raises(FedloomError, match="own units"):
        run([Rotate(10, fill=0.5)], IMAGES.astype(np.uint8))
    with pytest.raises(FedloomError, match="2 values, but the images have 3 channels"):
        run([Rotate(10, fill=(0, 1))])
