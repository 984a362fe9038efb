"""Write a database with TFF's own writer, and time reading clients from it. Prints JSON."""

import json
import os
import shutil
import sqlite3
import sys
import time

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

ROWS = 100
FEATURES = {
    "pixels": tf.io.FixedLenFeature((28, 28), tf.float32),
    "label": tf.io.FixedLenFeature((), tf.int64),
}


def writer(client_id):
    rng = np.random.default_rng(int(client_id))
    rows = {"pixels": rng.random((ROWS, 28, 28), np.float32), "label": rng.integers(0, 10, ROWS)}
    return tf.data.Dataset.from_tensor_slices(rows)


def timed_reads(path, order):
    clients, seconds, sums = tff.simulation.datasets.SqlClientData(path, "default_split"), [], []
    for client_id in order:
        start = time.perf_counter()
        # One batch, parsed at once: quicker than the parsing map that TFF's own loaders add.
        records = clients.create_tf_dataset_for_client(client_id).batch(ROWS).get_single_element()
        rows = {name: value.numpy() for name, value in tf.io.parse_example(records, FEATURES).items()}
        seconds.append(time.perf_counter() - start)
        sums.append(float(rows["pixels"].sum(dtype=np.float64) + rows["label"].sum()))
    return {"seconds": seconds, "sums": sums}


path, count, *order = sys.argv[1:]
tff.simulation.datasets.save_to_sql_client_data([str(n) for n in range(int(count))], writer, path)
indexed = shutil.copyfile(path, f"{path}.indexed")
with sqlite3.connect(indexed) as connection:
    connection.execute("CREATE INDEX by_client ON examples (client_id, split_name)")
print(
    json.dumps({"as written": timed_reads(path, order), "indexed": timed_reads(indexed, order)}), flush=True
)
os._exit(0)  # TFF hangs at exit.
