"""Seconds from starting Python to the end of the first `mlp` round, with the compilation cache empty and filled.

python benchmarks/first_round.py
"""

import compileall
import os
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path


def first_round():
    """Prints when it ended, and the seconds that were not Keras's import, building the network or making the rows."""
    from workloads import LEARNING_RATE, WORKLOADS

    began = time.time()
    import fedloom as fl

    imported = time.time()
    import keras

    workload = WORKLOADS["mlp"]
    net, rows = workload.keras_net(keras), workload.clients()
    built = time.time()
    model = fl.Model(net, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    algorithm = fl.algorithms.fedavg(fl.optim.SGD(LEARNING_RATE))
    sim = fl.Simulation(
        model, fl.from_clients(dict(enumerate(rows))), algorithm, batch_size=workload.batch_size
    )
    sim.step(sim.init())
    print(time.time(), time.time() - built + imported - began)


def main():
    # An installed package has its bytecode.
    compileall.compile_dir(Path(find_spec("fedloom").origin).parent, quiet=1)
    for _ in range(3):
        with tempfile.TemporaryDirectory() as cache:
            for state in ("empty", "filled"):
                began, command = time.time(), [sys.executable, __file__, "--child"]
                printed = subprocess.check_output(command, env=os.environ | {"FEDLOOM_CACHE": cache})
                ended, ours = map(float, printed.split())
                print(f"cache {state}: {ended - began:.1f} s, of which fedloom takes {ours:.1f}", flush=True)


if __name__ == "__main__":
    first_round() if "--child" in sys.argv else main()
