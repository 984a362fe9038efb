"""Cut the sample that ships in the package: the first 800 training and 200 test images of each class.

The four source files come from Debian's package dataset-fashion-mnist, or from Zalando's own download.
"""

import argparse
import gzip
from pathlib import Path

import numpy as np

SAMPLE = Path(__file__).resolve().parent.parent / "src" / "fedloom" / "datasets" / "fashion_mnist_sample.npz"


def read_bytes(path: Path, header: int) -> np.ndarray:
    return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header)


def cut(folder: Path, prefix: str, per_class: int) -> tuple[np.ndarray, np.ndarray]:
    images = read_bytes(folder / f"{prefix}-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28)
    labels = read_bytes(folder / f"{prefix}-labels-idx1-ubyte.gz", 8)
    rows = np.sort(np.concatenate([np.flatnonzero(labels == label)[:per_class] for label in range(10)]))
    return images[rows], labels[rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the folder that holds train-images-idx3-ubyte.gz")
    parser.add_argument("--out", type=Path, default=SAMPLE)
    arguments = parser.parse_args()
    train_x, train_y = cut(arguments.folder, "train", 800)
    test_x, test_y = cut(arguments.folder, "t10k", 200)
    np.savez_compressed(arguments.out, train_x=train_x, train_y=train_y, test_x=test_x, test_y=test_y)
    print(f"{arguments.out}: {arguments.out.stat().st_size:,} bytes")


if __name__ == "__main__":
    main()
