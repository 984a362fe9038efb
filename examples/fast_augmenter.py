"""One augmenter, built once, feeds Keras's `fit` from several threads. There is no simulation around it.

python examples/fast_augmenter.py [FOLDER]

FOLDER holds a folder of pictures for each class. Without it, the program makes up coloured pictures.
"""

import argparse
import math
import threading

import fedloom as fl  # isort: skip  (before Keras, so that Keras finds a back end)
import keras
import numpy as np


class Feeder(keras.utils.PyDataset):
    """Batches of pictures, each with a saturation drawn afresh."""

    def __init__(self, images, labels, augment, batch_size=32):
        super().__init__(workers=4)
        self.images, self.labels, self.augment, self.batch_size = images, labels, augment, batch_size
        self.threads = set()

    def __len__(self):
        return math.ceil(len(self.images) / self.batch_size)

    def __getitem__(self, index):
        self.threads.add(threading.get_ident())
        rows = slice(index * self.batch_size, (index + 1) * self.batch_size)
        # One picture at a time works as well: self.augment(self.images[0]).
        return self.augment(self.images[rows]), self.labels[rows]


def made_up_pictures(count=400):
    """Speckled pictures that lean to red, green or blue."""
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=count)
    tints = np.eye(3, dtype=np.uint8)[labels, None, None] * 100
    return {"x": rng.integers(156, size=(count, 96, 96, 3), dtype=np.uint8) + tints, "y": labels}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", nargs="?")
    parser.add_argument("--saturation", nargs=2, type=float, default=(0.5, 1.5), metavar=("LOW", "HIGH"))
    arguments = parser.parse_args()

    if arguments.folder:
        pictures = fl.from_image_folder(arguments.folder, size=(96, 96)).pooled()
    else:
        pictures = made_up_pictures()
    images, labels = pictures["x"], pictures["y"]
    order = np.random.default_rng(0).permutation(len(labels))
    test, train = np.split(order, [len(order) // 5])

    augment = fl.augment.Augmenter([fl.augment.Saturation(*arguments.saturation)], seed=0)
    feeder = Feeder(images[train], labels[train], augment)

    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input(images.shape[1:]),
            keras.layers.Rescaling(1 / 127.5, offset=-1),
            keras.layers.Conv2D(16, 8, strides=8, activation="relu"),
            keras.layers.GlobalAveragePooling2D(),
            keras.layers.Dense(int(labels.max()) + 1, activation="softmax"),
        ]
    )
    model.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy")
    model.fit(feeder, epochs=3, verbose=2)

    guesses = model.predict(images[test], verbose=0).argmax(axis=1)
    print(f"Accuracy on held-out pictures: {np.mean(guesses == labels[test]):.3f}")
    print(f"Threads that called the augmenter: {len(feeder.threads)}")


if __name__ == "__main__":
    try:
        main()
    except fl.FedloomError as error:
        raise SystemExit(str(error)) from None
