import numpy as np
import pytest
from PIL import Image

import fedloom as fl

IDS = np.random.default_rng(0).integers(0, 3, (4, 6, 8)).astype(np.uint8)
COLOURS = np.array([[0, 0, 0], [0, 200, 0], [255, 0, 0]], np.uint8)


def with_palette(ids, colours=COLOURS):
    picture = Image.fromarray(ids)
    picture.putpalette(colours.tobytes())
    return picture


def write(folder, masks, names=("images", "masks"), ending=".png"):
    for name in names:
        (folder / name).mkdir(parents=True)
    for number, mask in enumerate(masks):
        Image.fromarray(np.full((6, 8), number, np.uint8)).save(folder / names[0] / f"{number}.bmp")
        picture = Image.fromarray(mask) if isinstance(mask, np.ndarray) else mask
        picture.save(folder / names[1] / f"{number}{ending}")
    return folder


@pytest.mark.parametrize(
    ("masks", "classes"),
    [
        (IDS, ("0", "1", "2")),
        (IDS * 127, ("0", "127", "254")),
        (IDS.astype(np.uint16) * 1000, ("0", "1000", "2000")),
        (list(map(with_palette, IDS)), ("0", "1", "2")),
        (COLOURS[IDS], ("0", "#00c800", "#ff0000")),
    ],
    ids=["ids", "greys", "16 bits", "palette", "colours"],
)
def test_masks_as_people_save_them_give_the_same_classes(tmp_path, masks, classes):
    clients = fl.from_mask_folder(write(tmp_path, masks, ("Image", "label"), "_mask.png"))
    assert clients.classes == classes and clients["all"]["x"][:, 0, 0, 0].tolist() == [0, 1, 2, 3]
    np.testing.assert_array_equal(clients["all"]["y"], IDS)


def test_clients_names_sizes_and_an_ignored_value(tmp_path):
    masks = np.where(IDS == 2, 255, IDS).astype(np.uint8)
    write(tmp_path / "all" / "north", masks[:1]), write(tmp_path / "all" / "south", masks[1:])
    with pytest.raises(fl.FedloomError, match="pass ignore=255"):
        fl.from_mask_folder(tmp_path / "all")
    clients = fl.from_mask_folder(
        tmp_path / "all", size=(12, 16), classes={1: "cell", "0": "wall"}, ignore=255
    )
    assert clients.sizes() == {"north": 1, "south": 3} and clients.classes == ("cell", "wall")
    expected = np.array([1, 0, 255])[IDS].repeat(2, 1).repeat(2, 2)
    np.testing.assert_array_equal(clients.pooled()["y"], expected)
    np.testing.assert_array_equal(
        fl.from_mask_folder(tmp_path / "all/north", like=clients)["all"]["y"], expected[:1]
    )
    with pytest.raises(fl.FedloomError, match=r"client \"all\".*has the value 2, which is no class"):
        fl.from_mask_folder(write(tmp_path / "other", IDS), like=clients)["all"]


def test_jpeg_masks_need_a_threshold(tmp_path):
    halves = np.tile(np.arange(8) > 3, (2, 6, 1))
    write(tmp_path, (255 * halves).astype(np.uint8), ending=".jpg")
    with pytest.raises(fl.FedloomError, match="threshold=127"):
        fl.from_mask_folder(tmp_path)
    np.testing.assert_array_equal(fl.from_mask_folder(tmp_path, threshold=127)["all"]["y"], halves)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda root: (root / "masks/2.png").unlink(), r'2\.bmp" has no mask'),
        (lambda root: (root / "images/2.bmp").unlink(), r'2\.png" has no image'),
        (lambda root: Image.new("L", (3, 3)).save(root / "masks/2.png"), r"size \(3, 3\), but its image"),
        (lambda root: with_palette(IDS[0], COLOURS[::-1]).save(root / "masks/2.png"), "different palettes"),
        (lambda root: (root / "masks").rename(root / "truth"), r'"truth"\. Name it with masks='),
    ],
)
def test_a_mistake_names_its_file(tmp_path, change, words):
    change(write(tmp_path, map(with_palette, IDS)))
    with pytest.raises(fl.FedloomError, match=words):
        fl.from_mask_folder(tmp_path)


def test_splits_are_no_clients_and_masks_no_class(tmp_path):
    write(tmp_path / "train", IDS), write(tmp_path / "test", IDS)
    with pytest.raises(fl.FedloomError, match="are splits"):
        fl.from_mask_folder(tmp_path)
    with pytest.raises(fl.FedloomError, match="Use from_mask_folder"):
        fl.from_image_folder(tmp_path / "train")


@pytest.mark.parametrize("ink", [(0, 0, 0), (255, 255, 255), (255, 0, 0)])
def test_what_is_transparent_is_the_background(tmp_path, ink):
    drawn = np.where((IDS == 1)[..., None], [*ink, 255], [9, 9, 9, 0]).astype(np.uint8)
    np.testing.assert_array_equal(fl.from_mask_folder(write(tmp_path, drawn))["all"]["y"], IDS == 1)


def test_a_threshold_does_not_blank_masks_of_zeros_and_ones(tmp_path):
    write(tmp_path, ((IDS == 1) * np.array([1, 255, 1, 255])[:, None, None]).astype(np.uint8))
    with pytest.raises(fl.FedloomError, match="only 0 and 1"):
        fl.from_mask_folder(tmp_path, threshold=127)
    clients = fl.from_mask_folder(tmp_path, classes={0: "0", 1: "1", 255: "1"})
    np.testing.assert_array_equal(clients["all"]["y"], IDS == 1)


@pytest.mark.slow
def test_an_automatic_model_ignores_what_the_masks_do(tmp_path):
    import keras

    def net(input_shape, outputs):
        return keras.Sequential([keras.Input(input_shape), keras.layers.Conv2D(outputs, 1)])

    clients = fl.from_mask_folder(write(tmp_path, np.where(IDS == 2, 255, IDS).astype(np.uint8)), ignore=255)
    algorithm, model = fl.algorithms.fedavg(fl.optim.SGD(0.1)), fl.experiments.AutoModel(net)
    outcome = fl.experiments.Experiment(clients, model, algorithm, 1, test=clients.pooled()).run(
        tmp_path / "run"
    )
    assert {"dice", "iou"} <= outcome.test.keys()
    assert np.sum(outcome.confusion_matrix) == (IDS < 2).sum()
