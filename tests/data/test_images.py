import json
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

import fedloom as fl


@pytest.fixture
def put(tmp_path):
    def put(name, image=None, **options):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(image, bytes):
            path.write_bytes(image)
        else:
            (image or Image.new("L", (3, 2), 9)).save(path, **options)
        return path

    return put


def png(width, height, bits, colour, pixels=b""):
    header = struct.pack(">IIBBBBB", width, height, bits, colour, 0, 0, 0)
    chunks = [b"IHDR" + header, b"IDAT" + zlib.compress(pixels), b"IEND"]
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


@pytest.mark.filterwarnings("error")
def test_clients_share_one_numbering_and_clutter_is_skipped(put, tmp_path):
    for name in ("007/dog/a.png", "7/cat/a.PNG", "7/dog/notice.bmp"):
        put(name)
    for name in ("__MACOSX/7/cat/._a.png", "7/cat/Thumbs.db", "7/cat/.a.png", ".git/x/y.png", "README.md"):
        put(name, b"\0")
    clients = fl.from_image_folder(tmp_path)
    assert clients.classes == ("cat", "dog")
    assert {key: rows["y"].tolist() for key, rows in clients.items()} == {"007": [1], "7": [0, 1]}
    np.testing.assert_array_equal(clients["7"]["x"], np.full((2, 2, 3, 1), 9, np.uint8), strict=True)


def test_mixed_modes_and_sizes(put, tmp_path):
    palette = Image.new("P", (5, 5), 1)
    palette.putpalette([0, 0, 0, 10, 20, 30])
    put("c/0.png", Image.new("L", (8, 2), 50))
    put("c/1.png", palette)
    put("c/2.png", palette, transparency=1)
    put("c/3.png", Image.new("RGBA", (4, 4), (0, 0, 0, 51)))
    put("c/4.tif", Image.new("CMYK", (4, 9), (0, 255, 255, 0)))
    put("c/5.png", Image.new("1", (4, 4), 1))
    with pytest.raises(fl.FedloomError, match=r"0\.png.*\(2, 8\).*size="):
        fl.from_image_folder(tmp_path)
    x = fl.from_image_folder(tmp_path, size=(2, 3))["all"]["x"]
    assert x.shape == (6, 2, 3, 3)
    assert x[:, 1, 1].tolist() == [[50] * 3, [10, 20, 30], [255] * 3, [204] * 3, [255, 0, 0], [255] * 3]


@pytest.mark.parametrize("suffix", ["png", "tif", "pgm"])
def test_sixteen_bits_are_kept(put, tmp_path, suffix):
    put(f"c/0.{suffix}", Image.fromarray(np.full((4, 4), 40_001, np.uint16)))
    put("c/1.png", Image.new("L", (2, 2), 255))
    x = fl.from_image_folder(tmp_path, size=2)["all"]["x"]
    assert (x.dtype, x[:, 0, 0, 0].tolist()) == (np.uint16, [40_001, 65_535])


def test_sixteen_bit_colour_is_not_narrowed_in_silence(put, tmp_path):
    put("c/0.png", png(1, 1, 16, 2, b"\0" + b"\x12\x34" * 3))
    with pytest.warns(fl.FedloomWarning, match="Only 8"):
        assert fl.from_image_folder(tmp_path)["all"]["x"].ravel().tolist() == [0x12] * 3


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
def test_exif_rotation(put, tmp_path, suffix):
    pixels = np.zeros((16, 32), np.uint8)
    pixels[:, :16] = 255
    exif = Image.Exif()
    exif[0x0112] = 6  # To be shown turned clockwise, which brings the white left half to the top.
    put(f"c/0.{suffix}", Image.fromarray(pixels), exif=exif)
    x = fl.from_image_folder(tmp_path)["all"]["x"][0, :, :, 0]
    np.testing.assert_array_equal(x > 128, np.rot90(pixels, -1) > 128)


def test_like_and_new_images(put, tmp_path):
    for name in ("train/cat/a.png", "train/dog/a.png"):
        put(name)
    put("test/dog/a.png", Image.new("RGB", (9, 9), (70, 70, 70)))
    train = fl.from_image_folder(tmp_path / "train")
    assert json.loads(json.dumps(train.encoding)) == train.encoding
    test = fl.from_image_folder(tmp_path / "test", like=train)["all"]
    assert (test["y"].tolist(), test["x"].tolist()) == ([1], np.full((1, 2, 3, 1), 70).tolist())
    assert list(fl.from_image_folder(tmp_path / "test" / "dog", like=train)["all"]) == ["x"]
    with pytest.raises(fl.FedloomError, match="splits, not clients"):
        fl.from_image_folder(tmp_path, size=2)
    put("test/fox/a.png")
    with pytest.raises(fl.FedloomError, match='"fox" is not one of the classes'):
        fl.from_image_folder(tmp_path / "test", like=train)


def test_a_cut_image_is_named_only_when_its_client_is_read(put, tmp_path):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64), np.uint8))
    put("a/c/0.jpg", noise)
    path = put("b/c/cut.jpg", noise)
    path.write_bytes(path.read_bytes()[:1000])
    put("d/c/page.jpg", b"<html>")
    with pytest.warns(fl.FedloomWarning, match=r"page\.jpg"):
        clients = fl.from_image_folder(tmp_path)
    assert dict(clients.sizes()) == {"a": 1, "b": 1, "d": 1}
    assert clients["a"]["x"].shape == (1, 64, 64, 1)
    with pytest.raises(fl.FedloomError, match=r'client "b".*cut\.jpg'):
        clients["b"]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [13_000, 100_000])
def test_too_many_pixels(put, tmp_path, side):
    put("c/huge.png", png(side, side, 8, 0))
    with pytest.raises(fl.FedloomError, match=r"huge\.png.*150,000,000 pixels"):
        fl.from_image_folder(tmp_path, size=8)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["a.png"], "no class's folder"),
        (["cat/a.png", "x/dog/a.png"], "different depths"),
        (["a/b/c/d.png"], "third level"),
        (["a/cat/a.png", "b/Cat/a.png"], '"Cat" and "cat"'),
        ([], "holds no file"),
    ],
)
def test_bad_layouts(put, tmp_path, names, message):
    for name in names:
        put(name)
    with pytest.raises(fl.FedloomError, match=message):
        fl.from_image_folder(tmp_path)


def test_a_partition_keeps_images_with_their_labels(put, tmp_path):
    for value in range(12):
        put(f"{value % 3}/{value}.png", Image.new("L", (1, 1), value))
    clients = fl.from_image_folder(tmp_path, fl.partition.IID(4), seed=1)
    rows = clients.pooled()
    assert (len(clients), sorted(rows["x"].ravel())) == (4, list(range(12)))
    np.testing.assert_array_equal(rows["x"].ravel() % 3, rows["y"])


def test_cifar(real_data):
    clients = fl.from_image_folder(real_data / "cifar10_folders", fl.partition.Dirichlet(5, 0.5))
    rows = clients.pooled()
    assert (rows["x"].shape, rows["x"].dtype) == ((500, 32, 32, 3), np.uint8)
    assert (np.bincount(rows["y"]).tolist(), clients.classes[3]) == ([50] * 10, "cat")
