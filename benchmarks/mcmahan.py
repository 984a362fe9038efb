"""Rounds to 97% on MNIST, against McMahan et al. (2017): 87 with IID clients, 664 with two shards each.

python benchmarks/mcmahan.py FOLDER

FOLDER holds train.npz and test.npz, each with `pixels` (uint8, 28x28) and `label`.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
from workloads import WORKLOADS

import fedloom as fl

TARGET = 0.97
SPLITS = {"IID": (fl.partition.IID(100), 87), "two shards": (fl.partition.Shards(100, 2), 664)}


def read(path):
    with np.load(path) as file:
        return {"x": file["pixels"].reshape(-1, 784) / np.float32(255), "y": file["label"]}


def rounds_to_target(clients, test, limit, seed):
    import keras

    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model = fl.Model(lambda: WORKLOADS["mlp"].keras_net(keras), loss, ["accuracy"])
    algorithm = fl.algorithms.fedavg(fl.optim.SGD(0.1))
    sim = fl.Simulation(model, clients, algorithm, clients_per_round=10, batch_size=10, seed=seed)
    state = sim.init()
    while state.round < limit:
        state, _ = sim.step(state)
        if sim.evaluate(state, test)["accuracy"] >= TARGET:
            return state.round
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    train, test = (read(arguments.folder / f"{split}.npz") for split in ("train", "test"))
    missed = False
    for name, (partition, paper) in SPLITS.items():
        clients = fl.from_arrays(train, partition=partition, seed=arguments.seed)
        rounds = rounds_to_target(clients, test, paper, arguments.seed)
        print(f"{name}: {f'{rounds} rounds' if rounds else 'NOT reached'} (the paper: {paper})", flush=True)
        missed |= rounds is None
    sys.exit(missed)


if __name__ == "__main__":
    main()
