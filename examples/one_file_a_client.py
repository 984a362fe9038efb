"""Train on data too large for memory: each client is one .npy file, whose name ends in its label.

python examples/one_file_a_client.py                    # on files that it makes up
python examples/one_file_a_client.py --folder sensors   # files such as sensors/kitchen_3.npy
"""

import argparse
import sys
import tempfile
from pathlib import Path

import fedloom as fl  # isort: skip  (before Keras, so that Keras starts on JAX)

import keras
import numpy as np


def make_up_files(folder, count=60):
    rng = np.random.default_rng(0)
    centres = rng.normal(size=(4, 16))
    for number in range(count):
        rows = centres[number % 4] + rng.normal(scale=2, size=(rng.integers(20, 60), 16))
        np.save(folder / f"device{number}_{number % 4}.npy", rows.astype(np.float32))
    return folder


def label_of(path):
    return path.removesuffix(".npy").split("_")[-1]


def load(path):
    # `path` is an ordinary str. The one label stands for every row.
    return np.load(path), label_of(path)


def train(folder, rounds):
    classes = sorted({label_of(path.name) for path in folder.glob("[!.]*.npy")})
    clients = fl.from_files(folder / "*.npy", load, classes=classes or None)
    training, held_out = clients.split_clients([0.8, 0.2])

    def network():
        shape = training[training.client_ids[0]]["x"].shape[1:]
        return keras.Sequential(
            [keras.Input(shape), keras.layers.Flatten(), keras.layers.Dense(len(classes))]
        )

    model = fl.Model(network, keras.losses.SparseCategoricalCrossentropy(from_logits=True), ["accuracy"])
    algorithm = fl.algorithms.fedavg(fl.optim.SGD(0.2))
    sim = fl.Simulation(model, training, algorithm, clients_per_round=min(8, len(training)))

    state = sim.init()
    for _ in range(rounds):
        state, scores = sim.step(state)  # Only this round's files are read.
        print(f"round {state.round}: loss {scores['loss']:.3f}")
    print(f"accuracy on {len(held_out)} held-out clients: {sim.evaluate(state, held_out)['accuracy']:.3f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--folder", type=Path, help="a folder of NAME_LABEL.npy files")
    parser.add_argument("--rounds", type=int, default=50, help="default: %(default)s")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        train(args.folder or make_up_files(Path(scratch)), args.rounds)


if __name__ == "__main__":
    try:
        main()
    except fl.FedloomError as error:
        sys.exit(str(error))
