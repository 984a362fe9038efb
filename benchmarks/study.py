"""Time a whole study, from starting Python to its last result, against the same runs in pfl.

python benchmarks/study.py

FedAvg, FedProx and SCAFFOLD under four seeds: 60 rounds of `mlp`, with 10 of its 50 clients in each, and then a test.
fedloom also checks each arm, keeps checkpoints, and writes the results and the figure. Its cache of programs is empty.
"""

import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from environments import python_of, run_offline
from workloads import WORKLOADS

ARMS, SEEDS, ROUNDS, COHORT, TEST_ROWS = ("fedavg", "fedprox", "scaffold"), range(4), 60, 10, 1000
MLP = WORKLOADS["mlp"]


def rows():
    """The clients, and test rows that none of them has."""
    x, y = MLP.rows(np.random.default_rng(0), sum(MLP.sizes) + TEST_ROWS)
    return MLP.torch_clients(), {"x": x[-TEST_ROWS:], "y": y[-TEST_ROWS:].astype(np.int64)}


def in_fedloom(framework, workers, out):
    from peers.on_fedloom import algorithm_named

    import fedloom as fl

    if framework == "torch":
        from torch import nn

        model = fl.Model(lambda: MLP.torch_net(nn), nn.CrossEntropyLoss(), ["accuracy"])
    else:
        import keras

        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model = fl.Model(lambda: MLP.keras_net(keras), loss, ["accuracy"])
    clients, test = rows()
    training = {"clients_per_round": COHORT, "batch_size": MLP.batch_size, "evaluate_every": ROUNDS}
    arms = {name: {"algorithm": algorithm_named(name)} for name in ARMS}
    clients = fl.from_clients(dict(enumerate(clients)))
    base = fl.experiments.Experiment(
        clients, model, algorithm_named("fedavg"), ROUNDS, test=test, training=training
    )
    result = fl.experiments.Study.vary(base, arms, seeds=SEEDS, workers=int(workers)).run(out)
    assert not result.failed, result.failed
    print(*(f"{gain.arm} {gain.mean:.6f}" for gain in result.gains))


def in_pfl(*seeds):
    import torch
    from peers.on_pfl import train

    clients, test = rows()
    found = {name: [] for name in ARMS}
    for seed in seeds:
        for name in ARMS:
            torch.manual_seed(int(seed))
            net = train(MLP, clients, name, ROUNDS, COHORT).net.layers
            found[name].append((net(torch.from_numpy(test["x"])).argmax(1).numpy() == test["y"]).mean())
    print(*(f"{name} {np.mean(each):.6f}" for name, each in found.items()))


def timed(*commands):
    """The seconds until all have ended, side by side; and the first one's mean accuracies."""
    began = time.perf_counter()
    with ThreadPoolExecutor() as threads:
        done = list(threads.map(run_offline, commands))
    return time.perf_counter() - began, done[0].stdout.splitlines()[-1]


def main():
    pfl, script = python_of("pfl"), Path(__file__).resolve()
    found = {"pfl": timed([pfl, script, "in_pfl", *SEEDS])}
    halves = (["env", "OMP_NUM_THREADS=1", pfl, script, "in_pfl", *SEEDS[at::2]] for at in (0, 1))
    found["pfl, two processes"] = timed(*halves)
    best = min(seconds for seconds, _ in found.values())
    for framework in "keras", "torch":
        for workers in 1, 2:
            with tempfile.TemporaryDirectory() as folder:
                os.environ["FEDLOOM_CACHE"] = f"{folder}/cache"
                command = [sys.executable, script, "in_fedloom", framework, workers, f"{folder}/study"]
                found[f"fedloom, {framework}, workers={workers}"] = timed(command)
    for name, (seconds, accuracies) in found.items():
        print(f"{name:<28}{seconds:>6.1f} s {best / seconds:>5.2f}x   {accuracies}")


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:]) if sys.argv[1:] else main()
