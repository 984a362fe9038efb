"""Time a round of each workload on fedloom and its peers, one after another, and print the ratios.

python benchmarks/rounds.py [WORKLOAD ...] [--only CONTENDER ...]
"""

import argparse
import json
import os
import sys
from pathlib import Path

from environments import python_of, run_offline
from workloads import WORKLOADS

HERE = Path(__file__).resolve().parent
OURS = {"fedloom": "jax", "fedloom-torch": "torch", "fedloom-tensorflow": "tensorflow"}
PEERS = ("tff", "flower", "pfl", "fedjax")


def measure(contender, workload):
    if contender in OURS:
        command = [sys.executable, HERE / "peers/on_fedloom.py", workload, OURS[contender]]
    else:
        command = [python_of(contender), HERE / f"peers/on_{contender}.py", workload]
    lines = run_offline(command).stdout.splitlines()
    return json.loads(next(line for line in lines if line.startswith("RESULT")).removeprefix("RESULT"))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"any of {', '.join(WORKLOADS)}")
    parser.add_argument(
        "--only", nargs="+", choices=[*OURS, *PEERS], default=["fedloom", "fedloom-torch", *PEERS]
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(WORKLOADS):
        parser.error(f"there is no workload {unknown.pop()}")
    os.environ["PYTHONPATH"] = str(HERE)

    for workload in arguments.workloads or WORKLOADS:
        print(f"\n{workload:<20}{'ms a round':>12}{'first round':>13}{'last loss':>11}", flush=True)
        times = {}
        for contender in (name for name in arguments.only if name in (*OURS, *WORKLOADS[workload].peers)):
            result = measure(contender, workload)
            times[contender] = result["ms"]
            print(
                f"  {contender:<18}{result['ms']:>12,.0f}{result['first_ms']:>13,.0f}{result['loss']:>11.3f}",
                flush=True,
            )
        peers = sorted(times.keys() & set(PEERS), key=times.get)
        for ours in (name for name in OURS if name in times and peers):
            print(f"  {ours} is", ", ".join(f"{times[peer] / times[ours]:.2f}x {peer}" for peer in peers))


if __name__ == "__main__":
    main()
