"""Time a round under other algorithms, as a multiple of FedAvg's.

python benchmarks/algorithms.py [NAME ...] [--workload mlp] [--framework jax] [--rounds N]
"""

import argparse

from peers.on_fedloom import algorithm_named, rounds_of, simulation
from workloads import LEARNING_RATE, WORKLOADS, in_turns

import fedloom as fl

USUAL = "fedprox", "dp", "scaffold", "median"
WITH_OBJECTIVES = "objective", "moon", "fedsam", "feddyn", "fedlc", "fedntd", "mimelite", "ditto", "fedproto"


def default(net, batch, local):
    """FedAvg's own loss, as an objective."""
    return net.loss(net(*batch.inputs), batch.labels)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help=f"any of {', '.join(USUAL + WITH_OBJECTIVES)}"
    )
    parser.add_argument("--workload", default="mlp", choices=WORKLOADS)
    parser.add_argument("--framework", default="jax", help="torch, or a back end of Keras")
    parser.add_argument("--rounds", type=int, default=21)
    given = parser.parse_args()

    def rounds(name):
        own = name == "objective" and fl.algorithms.fedavg(fl.optim.SGD(LEARNING_RATE), objective=default)
        return rounds_of(simulation(WORKLOADS[given.workload], given.framework, own or algorithm_named(name)))

    found = in_turns({name: rounds(name) for name in ("fedavg", *(given.names or USUAL))}, given.rounds)
    for name, (ms, ratio, _) in found.items():
        print(f"{name:<12}{ms:>8.0f} ms{ratio:>8.2f}x")


if __name__ == "__main__":
    main()
