"""Accuracy against epsilon on Fashion-MNIST, for DP-FedAvg and DP-FTRL. The server's rate is tuned for each.

python benchmarks/dp_clients.py [--data FOLDER] [--seeds N]
"""

import argparse
import statistics
from functools import cache

from fashion import fashion_mnist
from torch import nn

import fedloom as fl

CLIENTS, COHORT, ROUNDS, NORM, VALIDATION = 3000, 60, 100, 0.2, 6000
EPSILONS, RATES = (1, 3, 10), (1.0, 2.0, 4.0, 8.0, 16.0)
TUNING_SEED = 100


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data")
    parser.add_argument("--seeds", type=int, default=5)
    given = parser.parse_args()
    train, validation, test = fashion_mnist(given.data, VALIDATION)
    model = fl.Model(lambda: nn.Sequential(nn.Flatten(), nn.Linear(784, 10)), "cross_entropy", ["accuracy"])

    @cache
    def clients(seed):
        return fl.from_arrays(train, fl.partition.IID(CLIENTS), seed)

    def accuracy(aggregator, rate, seed, rows):
        algorithm = fl.algorithms.fedavg(
            fl.optim.SGD(0.1), fl.optim.SGD(rate), aggregator=aggregator, weighting="uniform"
        )
        sim = fl.Simulation(
            model, clients(seed), algorithm, clients_per_round=COHORT, batch_size=None, seed=seed
        )
        return 100 * sim.evaluate(sim.run(ROUNDS, progress=False).state, rows)["accuracy"]

    arms = {"no privacy": None} | {
        f"{kind.__name__}, epsilon {epsilon}": kind(NORM, epsilon=epsilon, rounds=ROUNDS, noise_seed=0)
        for kind in (fl.aggregate.DifferentialPrivacy, fl.aggregate.DPFTRL)
        for epsilon in EPSILONS
    }
    for name, aggregator in arms.items():
        rates = [rate / (4 if name.endswith(" 1") else 1) for rate in RATES]
        rate = max(rates, key=lambda rate: accuracy(aggregator, rate, TUNING_SEED, validation))
        found = [accuracy(aggregator, rate, seed, test) for seed in range(given.seeds)]
        edge = " (edge)" * (rate in (rates[0], rates[-1]))
        print(
            f"{name:<34}{statistics.fmean(found):.1f} ± {statistics.stdev(found):.1f}%   rate {rate:g}{edge}",
            flush=True,
        )


if __name__ == "__main__":
    main()
