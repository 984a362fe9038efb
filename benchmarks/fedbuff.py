"""Simulated time to a target accuracy on Fashion-MNIST with slow clients. Each method's two rates are tuned for it.

python benchmarks/fedbuff.py [--data FOLDER] [--seeds N]
"""

import argparse
import math
import statistics
from functools import cache, partial
from itertools import product

from fashion import fashion_mnist

import fedloom as fl

CLIENTS, AT_ONCE, TARGET, MOST_UPDATES, VALIDATION = 1000, 50, 0.80, 6000, 5000
CLIENT_RATES, SERVER_RATES, TUNING_SEEDS = (0.1, 0.3, 1.0, 3.0), (0.5, 1.0, 2.0, 4.0), (100, 101)
SPEED = fl.conditions.LogNormal(10.0, sigma=1.0)
ARMS = {
    "FedAvg": (fl.algorithms.fedavg, fl.Clock(SPEED), AT_ONCE),
    "FedAvg, over-selecting": (
        fl.algorithms.fedavg,
        fl.Clock(SPEED, over_select=1.25),
        round(AT_ONCE / 1.25),
    ),
    "FedBuff": (partial(fl.algorithms.fedbuff, buffer=10), fl.Clock(SPEED), AT_ONCE),
}


def main():
    import keras  # After fedloom, which chooses its back end.

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data")
    parser.add_argument("--seeds", type=int, default=5)
    given = parser.parse_args()
    train, validation, test = fashion_mnist(given.data, VALIDATION)
    model = fl.Model(
        lambda: keras.Sequential([keras.Input((28, 28)), keras.layers.Flatten(), keras.layers.Dense(10)]),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        ["accuracy"],
    )

    @cache
    def clients(seed):
        return fl.from_arrays(train, fl.partition.Dirichlet(CLIENTS, 0.5), seed)

    def reached(arm, rates, seed, rows, limit=math.inf):
        """Seconds and client updates. Every arm is evaluated once in about `AT_ONCE` updates."""
        make, clock, count = ARMS[arm]
        algorithm = make(*map(fl.optim.SGD, rates))
        sim = fl.Simulation(
            model,
            clients(seed),
            algorithm,
            clients_per_round=count,
            batch_size=20,
            clock=clock,
            seed=seed,
            workers=1,
        )
        state, updates, metrics = sim.init(), 0, {"time": 0}
        while updates < MOST_UPDATES and metrics["time"] < limit:
            state, metrics = sim.step(state)
            updates += metrics["clients"] + metrics["late"]
            if updates % AT_ONCE == 0 and sim.evaluate(state, rows)["accuracy"] >= TARGET:
                return metrics["time"], updates
        return math.inf, math.inf

    for arm in ARMS:
        best, least = None, math.inf
        # The likely ones first, since a run stops once it cannot win.
        for rates in sorted(
            product(CLIENT_RATES, SERVER_RATES), key=lambda pair: abs(math.log(math.prod(pair) / 0.3))
        ):
            total = 0
            for seed in TUNING_SEEDS:
                total += reached(arm, rates, seed, validation, least - total)[0] if total < least else 0
            best, least = (rates, total) if total < least else (best, least)
        seconds, updates = zip(*(reached(arm, best, seed, test) for seed in range(given.seeds)), strict=True)
        is_inside = best[0] in CLIENT_RATES[1:-1] and best[1] in SERVER_RATES[1:-1]
        print(
            f"{arm:<24}{statistics.median(seconds):>8,.0f} s ({min(seconds):,.0f} to {max(seconds):,.0f})"
            f"{statistics.median(updates):>8,.0f} updates   rates {best}{' (edge)' * (not is_inside)}",
            flush=True,
        )


if __name__ == "__main__":
    main()
