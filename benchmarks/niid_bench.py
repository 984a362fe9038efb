"""FedAvg on Fashion-MNIST as NIID-Bench (Li et al., 2022) runs it, against the accuracy that Flower's baseline got.

python benchmarks/niid_bench.py [SPLIT ...] [--data FOLDER] [--out FOLDER]

It is a long run. With --out it can be stopped, and resumes.
"""

import argparse
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import fedloom as fl

CLIENTS, ROUNDS = 10, 50
POINTS = 1.0


@dataclass(frozen=True)
class CappedDirichlet:
    """Each class is shared out by a Dirichlet draw, among the clients that are still under an even share."""

    alpha: float

    def split(self, examples, seed):
        rng, labels = np.random.default_rng(seed), examples["y"]
        owners = np.full(len(labels), -1)
        for label in np.unique(labels):
            held = np.bincount(owners[owners >= 0], minlength=CLIENTS)
            shares = rng.dirichlet([self.alpha] * CLIENTS) * (held < len(labels) / CLIENTS)
            rows = rng.permutation(np.flatnonzero(labels == label))
            cuts = (shares.cumsum() / shares.sum() * len(rows)).astype(int)[:-1]
            for client, part in enumerate(np.split(rows, cuts)):
                owners[part] = client
        return {str(client): np.flatnonzero(owners == client) for client in range(CLIENTS)}


SPLITS = {"iid": (fl.partition.IID(CLIENTS), 89.23), "dirichlet": (CappedDirichlet(0.5), 88.09)}


def network():
    import keras
    from keras import layers

    # The published runs start from PyTorch's default kernels.
    def start():
        return keras.initializers.VarianceScaling(1 / 3, "fan_in", "uniform")

    stack = [keras.Input((28, 28, 1))]
    for filters in (6, 16):
        stack += [
            layers.Conv2D(filters, 5, activation="relu", kernel_initializer=start()),
            layers.MaxPooling2D(),
        ]
    stack += [
        layers.Flatten(),
        *(layers.Dense(units, "relu", kernel_initializer=start()) for units in (120, 84)),
    ]
    return keras.Sequential([*stack, layers.Dense(10, kernel_initializer=start())])


def best_accuracy(clients, test, out, seed):
    import keras

    model = fl.Model(network, keras.losses.SparseCategoricalCrossentropy(from_logits=True), ["accuracy"])
    algorithm = fl.algorithms.fedavg(fl.optim.WeightDecay(fl.optim.SGD(0.01, momentum=0.9), 1e-5))
    sim = fl.Simulation(model, clients, algorithm, batch_size=64, epochs=10, seed=seed)
    # The paper reports the best round on the test set, so here that set is what picks the round.
    history = sim.run(ROUNDS, validation=test, out=out).history
    return 100 * max(row["validation_accuracy"] for row in history)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("splits", nargs="*", metavar="SPLIT", help=" or ".join(SPLITS))
    parser.add_argument("--data", type=Path, help="holds the four idx files; by default they are downloaded")
    parser.add_argument("--out", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if unknown := set(arguments.splits) - set(SPLITS):
        parser.error(f"there is no split {unknown.pop()}")
    train, test = (
        {"x": rows["x"][..., None] / np.float32(255), "y": rows["y"]}
        for rows in fl.datasets.fashion_mnist(arguments.data)
    )
    missed = False
    for name in arguments.splits or SPLITS:
        partition, published = SPLITS[name]
        clients = fl.from_arrays(train, partition=partition, seed=arguments.seed)
        accuracy = best_accuracy(clients, test, arguments.out and arguments.out / name, arguments.seed)
        print(f"{name}: {accuracy:.2f}% (published: {published}%)", flush=True)
        missed |= abs(accuracy - published) > POINTS
    sys.exit(missed)


if __name__ == "__main__":
    main()
