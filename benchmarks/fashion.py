"""Fashion-MNIST for the benchmarks that tune on validation rows."""

import numpy as np

import fedloom as fl


def fashion_mnist(folder, validation_rows):
    """`(train, validation, test)`, scaled by fixed numbers, which cost no privacy."""
    train, test = (
        rows | {"x": rows["x"] / np.float32(255) - 0.3} for rows in fl.datasets.fashion_mnist(folder)
    )
    validation = {name: column[:validation_rows] for name, column in train.items()}
    return {name: column[validation_rows:] for name, column in train.items()}, validation, test
