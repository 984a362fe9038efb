"""Seconds from starting Python to the end of the first `mlp` round, with the compilation cache empty and filled.

python benchmarks/first_round.py
"""

import os
import subprocess
import sys
import tempfile
import time


def first_round():
    from workloads import LEARNING_RATE, WORKLOADS

    import fedloom as fl

    # isort: split
    import keras

    workload = WORKLOADS["mlp"]
    model = fl.Model(workload.keras_net(keras), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    clients = fl.from_clients(dict(enumerate(workload.clients())))
    algorithm = fl.algorithms.fedavg(fl.optim.SGD(LEARNING_RATE))
    sim = fl.Simulation(model, clients, algorithm, batch_size=workload.batch_size)
    sim.step(sim.init())
    print(time.time())


def main():
    with tempfile.TemporaryDirectory() as cache:
        for state in ("empty", "filled", "filled"):
            began, command = time.time(), [sys.executable, __file__, "--child"]
            ended = subprocess.check_output(command, env=os.environ | {"FEDLOOM_CACHE": cache})
            print(f"cache {state}: {float(ended) - began:.1f} s", flush=True)


if __name__ == "__main__":
    first_round() if "--child" in sys.argv else main()
