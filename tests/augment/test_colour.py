import colorsys

import numpy as np
import pytest
from PIL import Image, ImageEnhance

from fedloom import FedloomError
from fedloom.augment import Augmenter, Brightness, Context, Contrast, Hue, Noise, Saturation
from fedloom.augment.transforms import kernels

IMAGES = np.random.default_rng(0).random((3, 6, 7, 3), np.float32)
IMAGES[:, 0, :4] = [[0, 0, 0], [0.5, 0.5, 0.5], [1, 0, 0], [0.8, 0.8, 0.1]]
BYTES = np.rint(IMAGES * 255).astype(np.uint8)


@pytest.fixture(params=["jax", "numpy"], autouse=True)
def library(request, monkeypatch):
    monkeypatch.setattr(kernels, "is_forked", lambda: request.param == "numpy")
    monkeypatch.setattr(kernels, "_SMALL_IMAGE", 0)


def run(step, images=IMAGES):
    return Augmenter([step])(images)


def through_hsv(change, images):
    return np.apply_along_axis(
        lambda rgb: colorsys.hsv_to_rgb(*change(*colorsys.rgb_to_hsv(*rgb))), -1, images
    )


@pytest.mark.parametrize("factor", [0, 0.4, 2.5])
def test_saturation_scales_the_s_of_hsv(factor):
    def change(h, s, v):
        return h, min(s * factor, 1), v

    step, expected = Saturation(factor, factor), through_hsv(change, IMAGES.astype(float))
    np.testing.assert_allclose(run(step), expected, atol=1e-5)
    np.testing.assert_allclose(run(step, IMAGES * 255), expected * 255, atol=1e-3)
    np.testing.assert_allclose(run(step, BYTES), through_hsv(change, BYTES / 255) * 255, atol=0.501)
    centred = Saturation(factor, factor, value_range=(-1, 1))
    np.testing.assert_allclose(run(centred, IMAGES * 2 - 1), expected * 2 - 1, atol=1e-5)


def test_hue_turns_every_pixel_of_an_image_alike():
    turns = []
    for before, after in zip(IMAGES.astype(float), run(Hue(0.3)).astype(float), strict=True):
        turn = colorsys.rgb_to_hsv(*after[0, 2])[0]  # This pixel was pure red, of hue 0.
        expected = through_hsv(lambda h, s, v, turn=turn: ((h + turn) % 1, s, v), before)
        np.testing.assert_allclose(after, expected, atol=1e-5)
        turns.append(min(turn, 1 - turn))
    assert len(set(turns)) == 3 and max(turns) <= 0.3


def test_grey_and_alpha_have_no_colour_to_change():
    rgba = np.concatenate([BYTES, BYTES[..., :1]], axis=-1)
    for step in Saturation(0, 0.5), Hue(0.5):
        np.testing.assert_array_equal(run(step, BYTES[..., :1]), BYTES[..., :1])
        np.testing.assert_array_equal(run(step, rgba)[..., 3], rgba[..., 3])


@pytest.mark.parametrize("factor", [0.6, 1.7])
def test_brightness_and_contrast_are_pillows(factor):
    for step, peer, image in (
        (Brightness, ImageEnhance.Brightness, BYTES[0]),
        (Contrast, ImageEnhance.Contrast, BYTES[0, ..., 0]),
    ):
        expected = np.asarray(peer(Image.fromarray(image)).enhance(factor), int)
        assert np.abs(run(step(factor, factor), image) - expected).max() <= 1


def test_contrast_is_about_each_channels_own_mean():
    expected = np.broadcast_to(IMAGES.mean(axis=(1, 2), keepdims=True), IMAGES.shape)
    np.testing.assert_allclose(run(Contrast(0, 0)), expected, atol=1e-6)


@pytest.mark.parametrize(("low", "high"), [(0, 255), (-1, 1)])
def test_another_range_is_refused_until_it_is_given_and_then_gives_the_same_picture(low, high):
    scaled = IMAGES * (high - low) + low
    for kind, arguments in (Brightness, (0.5, 2)), (Contrast, (0.5, 2)), (Noise, (0.2,)):
        with pytest.raises(FedloomError, match="value_range="):
            run(kind(*arguments), scaled)
        result = run(kind(*arguments, value_range=(low, high)), scaled)
        np.testing.assert_allclose((result - low) / (high - low), run(kind(*arguments)), atol=1e-5)


def test_whole_numbers_of_other_types():
    deep = BYTES.astype(np.uint16) * 257
    np.testing.assert_array_equal(run(Brightness(2, 2), deep), np.minimum(deep.astype(int) * 2, 65535))
    with pytest.raises(FedloomError, match="4095"):
        run(Noise(0.1), deep // 16)
    with pytest.raises(FedloomError, match="int64 images have no usual range"):
        run(Noise(0.1), BYTES.astype(np.int64))


def test_noise_is_a_share_of_an_images_range_and_in_a_tables_own_units():
    assert run(Noise(0.05), np.full((90, 90), 128, np.uint8)).std() == pytest.approx(12.75, rel=0.05)
    table = Noise(2)({"x": np.full((900, 9), 50.0)}, Context("a", 0, np.random.default_rng(0)))["x"]
    assert (table.mean(), table.std()) == pytest.approx((50, 2), rel=0.05)
