"""Time a round of each workload on fedloom and its peers, one after another, and print the ratios.

python benchmarks/rounds.py [WORKLOAD ...] [--only CONTENDER ...] [--algorithm NAME] [--repeats N] [--results FILE]
"""

import argparse
import json
import os
import statistics
import sys
from pathlib import Path

from environments import python_of, run_offline
from workloads import WORKLOADS

HERE = Path(__file__).resolve().parent
OURS = {"fedloom": "jax", "fedloom-torch": "torch", "fedloom-tensorflow": "tensorflow"}
PEERS = ("fedjax", "pfl", "flower", "tff")
# Many times slower than the rest, so a repeat could not change which peer is the fastest.
TIMED_ONCE = ("flower", "tff")


def measure(contender, workload, algorithm):
    if contender in OURS:
        command = [sys.executable, HERE / "peers/on_fedloom.py", workload, OURS[contender], algorithm]
    else:
        command = [python_of(contender), HERE / f"peers/on_{contender}.py", workload, algorithm]
    lines = run_offline(command).stdout.splitlines()
    return json.loads(next(line for line in lines if line.startswith("RESULT")).removeprefix("RESULT"))


def compare(workload, algorithm, contenders, repeats):
    """Each contender's median milliseconds. They take turns, so that a slow spell of the machine hits them all."""
    results = {name: [] for name in contenders}
    for repeat in range(repeats):
        for name in (name for name in contenders if not (repeat and name in TIMED_ONCE)):
            results[name].append(measure(name, workload, algorithm))
    times = {name: statistics.median(each["ms"] for each in found) for name, found in results.items()}
    print(f"\n{workload:<20}{'ms a round':>12}{'first round':>13}{'last loss':>11}  each repeat")
    for name, found in results.items():
        first, each = found[0], " ".join(f"{result['ms']:,.0f}" for result in found)
        print(f"  {name:<18}{times[name]:>12,.0f}{first['first_ms']:>13,.0f}{first['loss']:>11.3f}  {each}")
    peers = sorted(times.keys() & set(PEERS), key=times.get)
    for ours in (name for name in OURS if name in times and peers):
        print(
            f"  {ours} is",
            ", ".join(f"{times[peer] / times[ours]:.2f}x {peer}" for peer in peers),
            flush=True,
        )
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"any of {', '.join(WORKLOADS)}")
    parser.add_argument(
        "--only", nargs="+", choices=[*OURS, *PEERS], default=["fedloom", "fedloom-torch", *PEERS]
    )
    parser.add_argument("--algorithm", choices=["fedavg", "fedprox", "scaffold", "dp"], default="fedavg")
    parser.add_argument("--repeats", type=int, default=1, help="processes for each contender")
    parser.add_argument("--results", type=Path, help="a JSON file to keep the times in, for chart.py")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(WORKLOADS):
        parser.error(f"there is no workload {unknown.pop()}")
    os.environ["PYTHONPATH"] = str(HERE)

    for workload in arguments.workloads or WORKLOADS:
        peers = WORKLOADS[workload].peers if arguments.algorithm == "fedavg" else ["pfl"]
        contenders = [name for name in arguments.only if name in (*OURS, *peers)]
        times = compare(workload, arguments.algorithm, contenders, arguments.repeats)
        if path := arguments.results:
            kept = json.loads(path.read_bytes()) if path.exists() else {}
            path.write_text(json.dumps(kept | {workload: times}, indent=1), encoding="utf-8")


if __name__ == "__main__":
    main()
