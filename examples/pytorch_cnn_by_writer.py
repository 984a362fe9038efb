"""A PyTorch CNN on handwriting, with one client for each writer.

python examples/pytorch_cnn_by_writer.py                    # the shipped images, partitioned over made-up writers
python examples/pytorch_cnn_by_writer.py --data train.npz   # pixels (uint8, 28 x 28), label and writer
"""

import argparse
import sys

import numpy as np
import torch
from torch import nn

import fedloom as fl


def writers(path):
    if path is None:
        images, _ = fl.datasets.fashion_mnist_sample()
        examples = {"x": images["x"].reshape(-1, 1, 28, 28), "y": images["y"]}
        return fl.from_arrays(examples, partition=fl.partition.Dirichlet(num_clients=100, alpha=1.0))
    with np.load(path) as file:
        pixels = file["pixels"].reshape(-1, 1, 28, 28) / np.float32(255)
        examples = {"x": pixels, "y": file["label"], "writer": file["writer"]}
    return fl.from_arrays(examples, partition=fl.partition.ByColumn("writer"))


def network():
    return nn.Sequential(
        *(nn.Conv2d(1, 8, 5), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 16, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Dropout(0.2), nn.Linear(256, 10)),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", help="an .npz file with the arrays pixels, label and writer")
    parser.add_argument("--rounds", type=int, default=20, help="default: %(default)s")
    parser.add_argument("--save", help="where to write the trained state_dict")
    arguments = parser.parse_args()

    train, test = writers(arguments.data).split_clients([0.9, 0.1])
    model = fl.Model(network, nn.CrossEntropyLoss(), ["accuracy"])
    algorithm = fl.algorithms.fedavg(fl.optim.SGD(0.1))
    sim = fl.Simulation(model, train, algorithm, clients_per_round=min(10, len(train)), batch_size=20)
    run = sim.run(arguments.rounds)
    print(f"Accuracy on writers it never met: {sim.evaluate(run.state, test)['accuracy']:.3f}")
    if arguments.save:
        torch.save(sim.export(run.state).state_dict(), arguments.save)


if __name__ == "__main__":
    try:
        main()
    except fl.FedloomError as error:
        sys.exit(str(error))
