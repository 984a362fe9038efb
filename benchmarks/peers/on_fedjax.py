"""A workload on FedJAX's own FedAvg, which reports no training loss: one is taken after the clock stops."""

import sys
import time

import jax

jax.tree_map = jax.tree.map  # FedJAX still calls the old name.

import fedjax  # noqa: E402
import haiku as hk  # noqa: E402
import numpy as np  # noqa: E402
import optax  # noqa: E402
from workloads import LEARNING_RATE, TIMED_ROUNDS, WORKLOADS, report  # noqa: E402

workload = WORKLOADS[sys.argv[1]]


@hk.transform
def net(x):
    for filters in workload.filters:
        x = hk.max_pool(jax.nn.relu(hk.Conv2D(filters, 5)(x)), (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
    x = x.reshape(len(x), -1)
    for units in workload.units[:-1]:
        x = jax.nn.relu(hk.Linear(units)(x))
        x = hk.dropout(hk.next_rng_key(), workload.dropout, x) if workload.dropout else x
    return hk.Linear(workload.units[-1])(x)


def losses(parameters, batch, key):
    return optax.softmax_cross_entropy_with_integer_labels(net.apply(parameters, key, batch["x"]), batch["y"])


clients = [fedjax.ClientDataset({"x": x, "y": y}) for x, y in workload.clients()]
algorithm = fedjax.algorithms.fed_avg.federated_averaging(
    fedjax.grad(losses),
    fedjax.optimizers.sgd(LEARNING_RATE),
    fedjax.optimizers.sgd(1.0),
    fedjax.ShuffleRepeatBatchHParams(batch_size=workload.batch_size, num_epochs=workload.epochs),
)
keys = [list(jax.random.split(jax.random.PRNGKey(r), len(clients))) for r in range(1 + TIMED_ROUNDS)]
state = algorithm.init(net.init(keys[0][0], clients[0].all_examples()["x"]))
marks = [time.perf_counter()]
for round_keys in keys:
    state, _ = algorithm.apply(state, list(zip(range(len(clients)), clients, round_keys, strict=True)))
    jax.block_until_ready(state.params)
    marks.append(time.perf_counter())
report(marks, np.mean(losses(state.params, clients[-1].all_examples(), keys[0][0])))
