"""Detect fraud in a table that is cut into equal consecutive slices, one a client.

python examples/fraud_table.py                          # on transactions that it makes up
python examples/fraud_table.py --table creditcard.csv   # the ULB table: Time, V1 to V28, Amount, Class
"""

import argparse
import sys
import tempfile
from pathlib import Path

import fedloom as fl  # isort: skip  (before Keras, so that Keras starts on JAX)

import keras
import numpy as np

FEATURES = [*(f"V{i}" for i in range(1, 29)), "Amount"]


def make_up_table(path, rows=3000):
    rng = np.random.default_rng(0)
    fraud = rng.random(rows) < 0.05
    components = rng.normal(size=(rows, 28)) + np.outer(fraud, rng.normal(size=28))
    table = np.column_stack([np.arange(rows), components, rng.lognormal(3, 1, rows), fraud])
    np.savetxt(path, table, "%.6g", ",", header=",".join(["Time", *FEATURES, "Class"]), comments="")
    return path


def network():
    layers = [keras.Input((len(FEATURES),))]
    for _ in range(3):
        layers += [keras.layers.Dense(256, activation="relu"), keras.layers.Dropout(0.5)]
    return keras.Sequential([*layers, keras.layers.Dense(1, activation="sigmoid")])


def metrics():
    return [
        keras.metrics.F1Score(average="micro", threshold=0.5, name="f1"),
        keras.metrics.Precision(name="precision"),
        keras.metrics.Recall(name="recall"),
    ]


def show(title, scores):
    print(title, *(f"{name} {float(scores[name]):.4f}" for name in ("loss", "f1", "precision", "recall")))


def as_pipelines(clients):
    """The same batches from tf.data, for those who have such a pipeline already. `epochs` does the repeating."""
    import tensorflow as tf

    slices = {key: tf.data.Dataset.from_tensor_slices(rows) for key, rows in clients.items()}
    return {key: rows.shuffle(len(rows), seed=0).batch(2048).prefetch(1) for key, rows in slices.items()}


def train(table, num_clients, rounds, tf_data=False):
    rows = fl.from_table(table, label="Class", features=FEATURES)
    rest, test = rows.split_examples(0.2, stratify="y")
    rest, validation = rest.split_examples(0.2, stratify="y")
    # Shuffled first, since a file may have all its frauds at the top.
    pooled = rest.pooled()
    order = np.random.default_rng(0).permutation(len(pooled["y"]))
    clients = fl.from_arrays((pooled["x"][order], pooled["y"][order]), fl.partition.Contiguous(num_clients))
    standardize = fl.Standardize.fit(clients)

    model = fl.Model(network, keras.losses.BinaryCrossentropy(), metrics(), preprocess=standardize)
    algorithm = fl.algorithms.fedavg(fl.optim.Adam(0.001), fl.optim.SGD(0.1))
    sim = fl.Simulation(model, clients, algorithm, epochs=5, batch_size=2048)

    fresh = network()
    fresh.compile(loss="binary_crossentropy", metrics=metrics())

    def evaluate(state, data):
        fresh.set_weights(list(state.weights.values()))
        held_out = standardize(data.pooled())
        labels = held_out["y"].astype("float32")[:, None]  # As Keras's F1Score needs them.
        return fresh.evaluate(held_out["x"], labels, batch_size=2048, verbose=0, return_dict=True)

    pipelines = as_pipelines(clients) if tf_data else None
    state = sim.init()
    for _ in range(rounds):
        state, scores = sim.step(state, clients=pipelines)
        show(f"round {state.round}: train", scores)
        show(f"round {state.round}: validation", evaluate(state, validation))
    show("test:", evaluate(state, test))
    return sim, state, test


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--table", type=Path, help="a CSV, Parquet or xlsx file")
    parser.add_argument("--clients", type=int, default=4, help="how many slices (default: %(default)s)")
    parser.add_argument("--rounds", type=int, default=200, help="default: %(default)s")
    parser.add_argument(
        "--tf-data", action="store_true", help="feed the clients from tf.data, which needs TensorFlow"
    )
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        table = args.table or make_up_table(Path(scratch) / "transactions.csv")
        train(table, args.clients, args.rounds, args.tf_data)


if __name__ == "__main__":
    try:
        main()
    except fl.FedloomError as error:
        sys.exit(str(error))
