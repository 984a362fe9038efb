"""Run one program under TensorFlow Federated 0.87 and under fedloom.tff; compare their times and weights.

python benchmarks/tff_layer.py [WORKLOAD ...] [--only time | weights]
"""

import argparse
import json
import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from environments import python_of, run_offline
from workloads import WORKLOADS

NAMES = [name for name, workload in WORKLOADS.items() if "tff" in workload.peers]
HERE = Path(__file__).resolve().parent
MODULES = ("tensorflow_federated", "fedloom.tff")
TOLERANCE = 1e-4


def run(module, workload, mode, out=""):
    python = sys.executable if module == "fedloom.tff" else python_of("tff")
    return run_offline([python, HERE / "peers/tff_program.py", module, workload, mode, out]).stdout


def milliseconds(module, workload):
    return json.loads(run(module, workload, "time").rpartition("RESULT")[2].splitlines()[0])["ms"]


def weights(module, workload):
    with TemporaryDirectory() as folder:
        run(module, workload, "weights", path := Path(folder, "weights.npz"))
        with np.load(path) as file:
            return np.concatenate([array.ravel() for array in file.values()])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"any of {', '.join(NAMES)}")
    parser.add_argument("--only", choices=["time", "weights"])
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(NAMES):
        parser.error(f"there is no workload {unknown.pop()}")
    os.environ["PYTHONPATH"] = str(HERE)

    apart = []
    for workload in arguments.workloads or NAMES:
        if arguments.only != "weights":
            theirs, ours = (milliseconds(module, workload) for module in MODULES)
            print(
                f"{workload:<8}a round: TFF {theirs:,.0f} ms, fedloom.tff {ours:,.0f} ms, {theirs / ours:.2f}x"
            )
        if arguments.only != "time":
            theirs, ours = (weights(module, workload) for module in MODULES)
            gap = np.abs(theirs - ours).max()
            print(f"{workload:<8}largest difference in a weight after 10 rounds: {gap:.1e}")
            apart += [] if gap <= TOLERANCE else [workload]
    if apart:
        sys.exit(f"The weights differ by more than {TOLERANCE:g} on {', '.join(apart)}.")


if __name__ == "__main__":
    main()
