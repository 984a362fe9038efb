"""Named data sets. Each function gives `(train, test)`."""

from fedloom.datasets.sample import fashion_mnist_sample
from fedloom.datasets.synthetic import synthetic

__all__ = ["fashion_mnist_sample", "synthetic"]
