"""Masks, weights of pixels and further images move with the image, under every kind of step."""

import albumentations as A
import numpy as np
import pytest
from scipy import ndimage

import fedloom as fl
from fedloom.augment import Albumentations, Context, Crop, Flip, MixUp, Rotate, Shift, Zoom, apply
from fedloom.augment.transforms import kernels

RNG = np.random.default_rng(0)
MASKS = RNG.choice([1, 4, 9], (12, 3, 4)).repeat(6, axis=1).repeat(6, axis=2)
IMAGES = np.stack([MASKS / 10, *RNG.random((2, *MASKS.shape))], axis=-1).astype(np.float32)
LABELS = np.arange(12) % 3


@pytest.fixture(autouse=True)
def without_compiling(monkeypatch):
    monkeypatch.setattr(kernels, "is_forked", lambda: True)


def run(*steps, **columns):
    return apply(fl.from_clients({"a": {"x": IMAGES, "y": MASKS} | columns}), steps)["a"]


def uneven(rows):
    return np.fromiter(rows, object)


def keras_steps(_):
    from keras import layers

    return [layers.Pipeline([layers.RandomFlip(), layers.GaussianNoise(1e-6), layers.RandomRotation(0.1)])]


def torchvision_steps(api):
    turn = api.RandomRotation(30, interpolation=api.InterpolationMode.BILINEAR)
    return [api.Compose([api.RandomHorizontalFlip(), api.ColorJitter(1e-6), api.RandomApply([turn], 0.8)])]


STEPS = {
    "built in": lambda _: [Flip(), Rotate(30, p=0.8), Zoom(0.8, 1.2, p=0.5), Shift(0.1, fill="edge")],
    "albumentations": lambda _: [A.Compose([A.HorizontalFlip(), A.Rotate(30, p=0.8)])],
    "torchvision": lambda get: torchvision_steps(get("torchvision").transforms),
    "torchvision v2": lambda get: torchvision_steps(get("torchvision").transforms.v2),
    "keras": keras_steps,
}


@pytest.mark.parametrize("first", [False, True], ids=["channels last", "channels first"])
@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.slow] * (n[0] in "tk")) for n in STEPS])
def test_every_column_of_the_images_size_moves_with_it(name, first, request):
    steps, axis = STEPS[name](request.getfixturevalue), 1 if first else 3
    images, one_hot = (np.moveaxis(each, 3, axis) for each in (IMAGES, MASKS[..., None] == [1, 4, 9]))
    rows = run(*steps, x=images, y=images, mask=MASKS, floats=MASKS[:, None] / 2, one_hot=one_hot)
    np.testing.assert_array_equal(rows["x"], run(*steps, x=images, y=LABELS)["x"])
    np.testing.assert_allclose(rows["y"], rows["x"], atol=0.05)

    shown = rows["x"].take(0, axis) * 10
    plain = np.abs(shown[..., None] - [1, 4, 9]).min(axis=-1) < 1e-4
    assert plain.mean() > 0.5 and (rows["mask"] != MASKS).mean() > 0.2
    assert (rows["mask"] == np.rint(shown))[plain].mean() > 0.999
    np.testing.assert_array_equal(rows["floats"][:, 0], rows["mask"] / 2)
    np.testing.assert_array_equal(np.moveaxis(rows["one_hot"], axis, 3) @ [1, 4, 9], rows["mask"])


def test_a_mask_is_turned_as_scipy_turns_it_and_filled_with_a_label_of_its_own():
    expected = ndimage.rotate(MASKS, 25, axes=(1, 2), reshape=False, order=0, mode="nearest")
    np.testing.assert_array_equal(run(Rotate((25, 25), fill="edge"))["y"], expected)
    framed = np.pad(MASKS[:, 1:-1, 1:-1], ((0, 0), (1, 1), (1, 1)), constant_values=-100)
    assert set(run(Rotate((25, 25), fill=0.5), y=framed)["y"][:, 0, 0]) == {-100}


def test_a_copy_of_a_picture_in_bytes_stays_a_copy():
    pictures = (IMAGES * 255).astype(np.uint8)
    rows = run(Rotate(30, fill=7), x=pictures, y=pictures)
    np.testing.assert_array_equal(rows["y"], rows["x"])


def test_a_target_of_another_resolution_moves_as_far():
    rows = run(Flip(), Crop(3, fill="edge"), y=MASKS.repeat(2, axis=1).repeat(2, axis=2))
    np.testing.assert_array_equal(rows["y"][:, ::2, ::2], np.rint(rows["x"][..., 0] * 10))
    with pytest.raises(fl.FedloomError, match="another resolution"):
        run(A.HorizontalFlip(), y=MASKS[:, ::2, ::2])


@pytest.mark.parametrize("step", [Flip(p=1), A.HorizontalFlip(p=1)])
def test_images_and_masks_of_uneven_size(step):
    images, masks = (uneven(rows[n, : 6 + n] for n in range(12)) for rows in (IMAGES, MASKS))
    for after, before in zip(run(step, x=images, y=masks)["y"], masks, strict=True):
        np.testing.assert_array_equal(after, before[:, ::-1])


def test_a_named_column_moves_alone_unless_there_is_a_mask():
    context = Context("a", 0, RNG, inputs=("x", "right"))
    pair = {"x": IMAGES, "right": IMAGES, "y": LABELS}
    np.testing.assert_array_equal(Flip(p=1)(pair, context)["right"], IMAGES[:, :, ::-1])
    np.testing.assert_array_equal(Flip(p=1, column="x")(pair, context)["right"], IMAGES)
    # Here preprocess would make the model's columns.
    raw = Flip(p=1, column="photo")({"photo": IMAGES, "drawing": MASKS}, context)
    np.testing.assert_array_equal(raw["drawing"], MASKS[:, :, ::-1])
    with pytest.raises(fl.FedloomError, match="moves with the inputs"):
        run(Flip(column="y"))


@pytest.mark.parametrize("step", [Flip(), A.HorizontalFlip()])
@pytest.mark.parametrize(
    "target",
    [
        RNG.random((12, 4)),
        RNG.integers(18, size=(12, 4)),
        np.column_stack([LABELS, RNG.random((12, 4))]),
        RNG.integers(18, size=(12, 10)),
        RNG.random((12, 5, 2)),
        MASKS[:, 2:-2, 2:-2],
        MASKS.reshape(12, -1),
    ],
    ids=["box", "box in pixels", "class and box", "flat keypoints", "keypoints", "cropped mask", "flat mask"],
)
def test_a_target_that_cannot_follow_is_refused_until_the_column_is_named(step, target):
    with pytest.raises(fl.FedloomError, match=r'stay behind.*column="x"'):
        run(step, y=target)
    np.testing.assert_array_equal(run(Flip(column="x"), y=target)["y"], target)


@pytest.mark.parametrize("labels", [np.eye(4)[LABELS], RNG.integers(2, size=(12, 4)), RNG.random(12)])
def test_labels_of_a_whole_image_are_not_taken_for_coordinates(labels):
    np.testing.assert_array_equal(run(MixUp(2.0), Flip(), y=labels)["y"], run(MixUp(2.0), y=labels)["y"])


@pytest.mark.parametrize("labels", [RNG.integers(-1, 2, (12, 4)), RNG.uniform(1, 4, (12, 2))])
def test_uncertain_labels_and_ratings_are_not_taken_for_coordinates(labels):
    np.testing.assert_array_equal(run(Flip(p=1), y=labels)["x"], IMAGES[:, :, ::-1])


def test_the_first_rows_decide_whether_a_target_is_coordinates():
    scores, inside = 3 * RNG.normal(size=(12, 2)), np.tile([0.2, 0.35], (12, 1))
    augment = fl.augment.Augmenter([Flip(p=1)])
    for labels in scores, inside:
        np.testing.assert_array_equal(augment(IMAGES, labels)[1], labels)
    # Two blends leave several labels a row at any distance from 0 and 1.
    several, steps = RNG.integers(2, size=(12, 4)), (MixUp(2.0), MixUp(2.0))
    np.testing.assert_array_equal(run(*steps, Flip(), y=several)["y"], run(*steps, y=several)["y"])

    boxes = apply(fl.from_clients({"none": (IMAGES, 0 * inside), "some": (IMAGES, inside)}), [Flip()])
    assert not boxes["none"]["y"].any()
    with pytest.raises(fl.FedloomError, match="coordinates"):
        boxes["some"]


def test_an_input_image_that_cannot_follow_is_refused():
    rows = {"x": IMAGES, "depth": RNG.random((12, 12, 16)), "words": RNG.random((12, 7, 16)), "y": LABELS}
    clients = fl.from_clients({"a": rows})
    with pytest.raises(fl.FedloomError, match=r'"depth".*stay behind'):
        apply(clients, [Flip()], inputs=["x", "depth"])["a"]
    moved = apply(clients, [Flip(p=1)], inputs=["x", "words"])["a"]
    np.testing.assert_array_equal(moved["words"], rows["words"])


@pytest.mark.slow
def test_uneven_lists_of_boxes_are_refused_under_a_keras_layer():
    import keras

    boxes = uneven(RNG.random((2 + row % 2, 4)) for row in range(12))
    with pytest.raises(fl.FedloomError, match='"y" would stay behind'):
        run(keras.layers.RandomFlip(), y=boxes)


def test_a_dilation_reaches_one_mask_and_refuses_a_second():
    dilate, masks = A.Morphological(scale=(3, 3), p=1), MASKS.astype(np.uint8)
    np.testing.assert_array_equal(
        run(dilate, y=masks)["y"][0], dilate(image=IMAGES[0], mask=masks[0])["mask"]
    )
    with pytest.raises(fl.FedloomError, match="Morphological goes by"):
        run(dilate, second=masks)


def test_albumentations_fills_masks_with_its_ignore_id():
    shift = A.Affine(translate_px={"x": (3, 3), "y": (0, 0)}, fill_mask=255, p=1)
    expected = np.pad(MASKS, ((0, 0), (0, 0), (3, 0)), constant_values=255)[..., :-3]
    np.testing.assert_array_equal(
        run(shift, x=IMAGES.transpose(0, 3, 1, 2), y=MASKS[:, None])["y"][:, 0], expected
    )
    np.testing.assert_array_equal(run(Albumentations(shift, mask="m"), y=LABELS, m=MASKS)["m"], expected)


@pytest.mark.slow
def test_torchvision_fills_masks_with_its_ignore_id(torchvision):
    fill = {torchvision.tv_tensors.Image: 0.5, torchvision.tv_tensors.Mask: 255}
    rows = run(torchvision.transforms.v2.RandomCrop((18, 24), padding=3, fill=fill))
    assert (rows["y"] == 255).any()
    np.testing.assert_array_equal(rows["y"] == 255, (rows["x"] == 0.5).all(axis=-1))


@pytest.mark.slow
def test_a_step_whose_moves_cannot_be_followed_is_refused_only_beside_a_mask(torchvision):
    import keras

    for step in torchvision.transforms.v2.RandAugment(), keras.layers.Lambda(lambda x: x[:, ::-1]):
        assert (run(step, y=LABELS)["x"] != IMAGES).any()
        with pytest.raises(fl.FedloomError, match='may move the pixels of "x", and "y" would stay'):
            run(step)


@pytest.mark.slow
def test_a_simulation_mixes_and_moves_all_that_its_model_reads():
    import torch

    class TwoHeads(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.pixel = torch.nn.Linear(3, 3)

        def forward(self, images):
            return self.pixel(images)[..., :1], self.pixel(images).mean((1, 2))

    seen = []
    rows = {"x": IMAGES, "depth": IMAGES[..., :1], "kind": LABELS, "w": IMAGES[:, 0, 0, 0]}
    model = fl.Model(TwoHeads, ["mse", "cross_entropy"], target=["depth", "kind"], sample_weight="w")
    steps = [Flip(p=1), MixUp(2.0), lambda batch, _: seen.append(batch) or batch]
    fedavg = fl.algorithms.fedavg(fl.optim.SGD(0.1))
    fl.Simulation(model, fl.from_clients({"a": rows}), fedavg, batch_size=12, augment=steps).run(1)
    np.testing.assert_array_equal(seen[0]["depth"], seen[0]["x"][..., :1])
    np.testing.assert_array_equal(seen[0]["w"], seen[0]["x"][:, 0, -1, 0])
    assert seen[0]["kind"].shape == (12, 3)


SPECKLED = RNG.random(MASKS.shape).astype(np.float32)
"""Left to itself, a step would take it for a picture, and blend it."""


def declared(*steps, **columns):
    clients = fl.from_clients({"a": {"x": IMAGES, "y": MASKS.astype(np.uint8), "depth": SPECKLED} | columns})
    return apply(clients, steps, masks=["y", "depth"], ignore=255)["a"]


@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.slow] * (n[0] in "tk")) for n in STEPS])
def test_a_declared_mask_takes_the_nearest_pixel(name, request):
    rows = declared(*STEPS[name](request.getfixturevalue))
    assert np.isin(rows["depth"], SPECKLED).all() and not np.array_equal(rows["depth"], SPECKLED)
    assert set(np.unique(rows["y"])) <= {1, 4, 9, 255}
    assert np.isclose(rows["x"][..., 0], rows["y"] / 10, atol=0.05)[rows["y"] != 255].mean() > 0.7


def test_a_declared_mask_is_obeyed_whatever_a_step_says():
    blending = A.Rotate((45, 45), p=1, mask_interpolation=1)
    for step in Rotate((45, 45), column="x"), Albumentations(blending):
        masks = declared(step)["y"]
        assert set(np.unique(masks)) == {1, 4, 9, 255} and (masks[:, 0, 0] == 255).all()
    assert (blending.mask_interpolation, blending.fill_mask) == (1, 0)
    for step, columns, words in (
        (MixUp(), {}, "Use CutMix"),
        (Flip(), {"depth": SPECKLED[:, :7]}, "do not fit images"),
        (Flip(column="y"), {}, "is a mask"),
    ):
        with pytest.raises(fl.FedloomError, match=words):
            declared(step, **columns)


@pytest.mark.parametrize("first", [False, True], ids=["channels last", "channels first"])
def test_patches_are_cut_from_one_place_in_image_and_mask_and_reach_every_place(first):
    places = np.tile(np.arange(30).reshape(5, 6), (300, 1, 1))
    rows = run(fl.augment.Patch((3, 2)), x=np.stack([places / 30] * 3, 1 if first else 3), y=places)
    np.testing.assert_array_equal((rows["x"][:, 0] if first else rows["x"][..., 0]), rows["y"] / 30)
    assert (rows["y"] - rows["y"][:, :1, :1] == places[0, :3, :2]).all()
    assert set(rows["y"][:, 0, 0]) == set(places[0, :3, :5].ravel())


def test_patches_give_images_of_uneven_size_one_shape():
    masks = uneven(mask[: 10 + row] for row, mask in enumerate(MASKS[:5]))
    rows = run(fl.augment.Patch(8), x=uneven(mask / 10 for mask in masks), y=masks)
    assert rows["x"].shape == (5, 8, 8) and np.array_equal(rows["x"], rows["y"] / 10)
    with pytest.raises(fl.FedloomError, match="19 by 19 does not fit an image of 18 by 24"):
        run(fl.augment.Patch(19))
