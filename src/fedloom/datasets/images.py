"""MNIST, Fashion-MNIST and CIFAR-10 as arrays: from a copy that Keras or torchvision holds, or downloaded once."""

import gzip
import hashlib
import os
import pickletools
import tarfile
import zlib
from collections.abc import Iterable
from importlib.resources import files
from itertools import islice
from pathlib import Path
from typing import IO

import numpy as np

from fedloom.caches import cache_folder
from fedloom.data.examples import Examples
from fedloom.datasets.downloads import Digest, Folder, download, writing
from fedloom.errors import DataError, quoted
from fedloom.formats import cache

KERAS_URL = "https://storage.googleapis.com/tensorflow/tf-keras-datasets"

_CIFAR10 = "6d958be074577803d12ecdefd02955f39262c83c16fe9348329d7fe0b5c001ce"
_MNIST_NPZ = "731c5ac602752760c8e48fbffcf8c3b850d9dc2a2aedcf2cc48468fc17b673d1"
# Of the files once unpacked, since copies such as Debian's have other gzip headers.
_MNIST = {
    "train-images-idx3-ubyte.gz": "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
    "train-labels-idx1-ubyte.gz": "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
    "t10k-images-idx3-ubyte.gz": "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
    "t10k-labels-idx1-ubyte.gz": "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
}
_FASHION_MNIST = {
    "train-images-idx3-ubyte.gz": "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    "train-labels-idx1-ubyte.gz": "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
    "t10k-images-idx3-ubyte.gz": "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
    "t10k-labels-idx1-ubyte.gz": "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
}
FASHION_MNIST_CLASSES = (
    "T-shirt/top",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Ankle boot",
)
"""What Fashion-MNIST's labels 0 to 9 stand for. Give it to `from_arrays` as `classes`."""
CIFAR10_CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
"""What CIFAR-10's labels 0 to 9 stand for. Give it to `from_arrays` as `classes`."""


def mnist(cache_dir: Folder = None) -> tuple[Examples, Examples]:
    """MNIST (LeCun, Cortes and Burges), to partition with `from_arrays`. `cache_dir` may be torchvision's root.

    `x` is uint8 `(n, 28, 28)` in 0..255, as published, and `y` is int32.
    """
    home = _home(cache_dir, "mnist")
    copies = [
        _copy(sha256, home, name, f"MNIST/raw/{name}", digest=_unpacked) for name, sha256 in _MNIST.items()
    ]
    if all(copies):
        return _splits(map(_idx, filter(None, copies)))
    with np.load(_file("mnist.npz", _MNIST_NPZ, home, "mnist.npz")) as stored:
        return _splits(stored[name] for name in ("x_train", "y_train", "x_test", "y_test"))


def fashion_mnist(cache_dir: Folder = None) -> tuple[Examples, Examples]:
    """All of Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017), to partition with `from_arrays`.

    `x` is uint8 `(n, 28, 28)` in 0..255, as published, and `y` is int32. `FASHION_MNIST_CLASSES` names it.
    """
    home = _home(cache_dir, "fashion-mnist")
    return _splits(
        _idx(_file(name, sha256, home, f"fashion-mnist/{name}", f"FashionMNIST/raw/{name}", digest=_unpacked))
        for name, sha256 in _FASHION_MNIST.items()
    )


def cifar10(cache_dir: Folder = None) -> tuple[Examples, Examples]:
    """CIFAR-10 (Krizhevsky, 2009), to partition with `from_arrays`. `cache_dir` may be torchvision's root.

    `x` is uint8 `(n, 32, 32, 3)` in 0..255, and `y` is int32. `CIFAR10_CLASSES` names it.
    """
    # Keras has given the archive several names.
    path = _file("cifar-10-python.tar.gz", _CIFAR10, _home(cache_dir, "cifar-10"), "cifar-10*")
    with tarfile.open(path) as archive:
        batches = {
            member.name: _cifar_batch(file)
            for member in archive
            if "_batch" in member.name and (file := archive.extractfile(member))
        }
    *train, test = (batches[name] for name in sorted(batches))
    return _splits([*map(np.concatenate, zip(*train, strict=True)), *test])


def fashion_mnist_sample() -> tuple[Examples, Examples]:
    """8,000 training and 2,000 test images of Fashion-MNIST, balanced over its ten classes. Works offline.

    `x` is float32 `(n, 28, 28, 1)` in 0..1 and `y` is int32 `(n,)`. The images are Zalando SE's, under the
    MIT licence (Xiao, Rasul and Vollgraf, 2017).
    """
    with (files("fedloom.datasets") / "fashion_mnist_sample.npz").open("rb") as file, np.load(file) as stored:
        train, test = (
            {
                "x": stored[f"{split}_x"][..., None] / np.float32(255),
                "y": stored[f"{split}_y"].astype(np.int32),
            }
            for split in ("train", "test")
        )
    return train, test


def _home(cache_dir: Folder, name: str) -> Path:
    return cache_folder() / name if cache_dir is None else Path(cache_dir).expanduser()


def _file(name: str, sha256: str, home: Path, *patterns: str, digest: Digest = cache.sha256) -> Path:
    """The published file: the one in `home`, or else a copy, or else a download into `home`."""
    path = home / name
    if not path.is_file():
        if copy := _copy(sha256, home, *patterns, digest=digest):
            return copy
        with writing(path) as pending:
            download(f"{KERAS_URL}/{name}", pending, sha256, home, digest)
    elif digest(path) != sha256:
        raise DataError(
            f"{quoted(path)} does not have the SHA-256 of the published file: it is damaged, or is another "
            "file of the same name. Move it away, or choose another cache_dir."
        )
    return path


def _copy(sha256: str, home: Path, *patterns: str, digest: Digest) -> Path | None:
    """torchvision has no folder of its own, and PyTorch's tutorials give it ./data."""
    keras = Path(os.environ.get("KERAS_HOME") or "~/.keras").expanduser() / "datasets"
    paths = (
        path for folder in (home, keras, Path("data")) for each in patterns for path in folder.glob(each)
    )
    return next((path for path in paths if path.is_file() and digest(path) == sha256), None)


def _unpacked(path: Path) -> str | None:
    """The SHA-256 of what a gzip file holds, unless it is damaged."""
    try:
        with gzip.GzipFile(path) as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except (gzip.BadGzipFile, EOFError, zlib.error):
        return None


def _splits(arrays: Iterable[np.ndarray]) -> tuple[Examples, Examples]:
    train_x, train_y, test_x, test_y = arrays
    return {"x": train_x, "y": train_y.astype(np.int32)}, {"x": test_x, "y": test_y.astype(np.int32)}


def _idx(path: Path) -> np.ndarray:
    """An IDX file has four bytes for its type and rank, four for each dimension, and then the values."""
    data = gzip.decompress(path.read_bytes())
    shape = np.frombuffer(data, ">u4", count=data[3], offset=4)
    return np.frombuffer(data, np.uint8, offset=4 + shape.nbytes).reshape(shape).copy()


def _cifar_batch(file: IO[bytes]) -> tuple[np.ndarray, np.ndarray]:
    """A batch is Python 2's pickle of a dict. Its constants are listed here, and nothing in it is run.

    The pixels are the longest string, and the labels are the small integers after the key "labels".
    """
    found = [value for code, value, _ in pickletools.genops(file) if code.name.endswith(("STRING", "INT1"))]
    pixels = max((value for value in found if isinstance(value, str)), key=len).encode("latin-1")
    images = np.frombuffer(pixels, np.uint8).reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1).copy()
    return images, np.fromiter(islice(found, found.index("labels") + 1, None), np.uint8, len(images))
