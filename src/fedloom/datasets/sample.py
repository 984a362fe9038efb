"""The sample of real images that ships with the package."""

from importlib.resources import files

import numpy as np

from fedloom.data.examples import Examples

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


def fashion_mnist_sample() -> tuple[Examples, Examples]:
    """8,000 training and 2,000 test images of Fashion-MNIST, balanced over its ten classes. Works offline.

    `x` is float32 `(n, 28, 28, 1)` in 0..1 and `y` is int32 `(n,)`. The images are Zalando SE's, under the
    MIT licence (Xiao, Rasul and Vollgraf, 2017).
    """
    path = files("fedloom.datasets") / "fashion_mnist_sample.npz"
    with path.open("rb") as file, np.load(file, allow_pickle=False) as stored:
        train, test = (
            {
                "x": stored[f"{split}_x"][..., None] / np.float32(255),
                "y": stored[f"{split}_y"].astype(np.int32),
            }
            for split in ("train", "test")
        )
    return train, test
