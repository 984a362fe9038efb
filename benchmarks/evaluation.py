"""Evaluating 3,400 small clients, as a ratio to evaluating their pooled rows.

python benchmarks/evaluation.py

The clients have the shape of federated EMNIST's test writers: about 12 images each. The model is an MLP with
two layers of 200. Each time is the median of five, taken in turns after one call that compiles.
"""

import statistics
import time

import numpy as np

import fedloom as fl

METRICS = (["accuracy"], ["accuracy", "f1_macro", "roc_auc_macro"])


def network():
    import keras

    hidden = [keras.layers.Dense(200, "relu") for _ in range(2)]
    return keras.Sequential([keras.Input((784,)), *hidden, keras.layers.Dense(10, "softmax")])


def compare(clients, metrics):
    model = fl.Model(network, "sparse_categorical_crossentropy", metrics)
    sim = fl.Simulation(model, clients, fl.algorithms.fedavg(fl.optim.SGD(0.1)))
    state, pooled = sim.init(), clients.pooled()
    calls = {
        "pooled rows": lambda: sim.evaluate(state, pooled),
        "federation": lambda: sim.evaluate(state, clients),
        "table": lambda: sim.evaluate_clients(state, clients),
    }
    times = {name: [] for name in calls}
    for _ in range(6):
        for name, call in calls.items():
            start = time.perf_counter()
            call()
            times[name].append(time.perf_counter() - start)
    medians = {name: statistics.median(seconds[1:]) for name, seconds in times.items()}
    print(f"{len(clients):,} clients, {len(pooled['y']):,} rows, {sim.workers} workers: {', '.join(metrics)}")
    for name, seconds in medians.items():
        print(f"  {name:<12}{seconds * 1e3:7.0f} ms{seconds / medians['pooled rows']:7.2f} x")


def main():
    rng = np.random.default_rng(0)
    sizes = rng.integers(9, 16, 3400)
    clients = fl.from_clients(
        {f"f{i:04}": (rng.random((n, 784), np.float32), rng.integers(0, 10, n)) for i, n in enumerate(sizes)}
    )
    for metrics in METRICS:
        compare(clients, metrics)


if __name__ == "__main__":
    main()
