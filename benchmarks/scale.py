"""A million stored clients: the time and peak memory of a round, each case in a fresh process.

python benchmarks/scale.py FOLDER [stores] [population] [rounds] [long] [capped] [large]

FOLDER keeps the stores, 5 GB in all, from one call to the next; `stores` only makes them. Only `population` and
`rounds` are about time. Memory is Linux's count of resident pages, so it includes those of a store
that are mapped at the time.
"""

import argparse
import hashlib
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from peers.on_fedloom import rounds_of
from workloads import LEARNING_RATE, WORKLOADS, in_turns

import fedloom as fl

POPULATIONS = (10_000, 100_000, 1_000_000)
COHORTS = {100: 15, 1_000: 3, 10_000: 1}
"""With the rounds that are timed."""
STORES = {f"{count}x2": (count, 2) for count in POPULATIONS} | {
    "3000x1000": (3_000, 1_000),
    "1x1000000": (1, 1_000_000),
}
CAP = 1_500_000_000


def make_store(path, clients, rows):
    """Fashion-MNIST images as 784 bytes, taken round and round."""
    x, y = (np.concatenate(column) for column in zip(*WORKLOADS["linear"].clients(), strict=True))
    x = np.rint(255 * x).astype(np.uint8)

    def load(number):
        picked = np.arange(number * rows, (number + 1) * rows) % len(y)
        return x[picked], y[picked]

    fl.from_function(range(clients), load).save(path)


def simulation(path, workload="mlp", batch_size=20, cohort=None):
    import keras

    def scaled(batch):
        return batch | {"x": batch["x"] / np.float32(255)}

    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model = fl.Model(WORKLOADS[workload].keras_net(keras), loss, preprocess=scaled)
    algorithm = fl.algorithms.fedavg(fl.optim.SGD(LEARNING_RATE))
    return fl.Simulation(model, fl.load(path), algorithm, clients_per_round=cohort, batch_size=batch_size)


def timed_rounds(path, cohort):
    sim, seconds = simulation(path, cohort=cohort), []
    state, _ = sim.step(sim.init(), sim.cohort(0)[:100])
    for _ in range(COHORTS[cohort]):
        start = time.perf_counter()
        state, metrics = sim.step(state)
        seconds.append(time.perf_counter() - start)
        assert metrics["clients"] == cohort
    return f"{1000 * statistics.median(seconds):,.0f} ms a round"


def population(folder):
    """A round of 100 out of 1,000,000 clients against one out of 10,000, with the stores in the system's cache."""
    paths = [folder / f"{count}x2" for count in (POPULATIONS[0], POPULATIONS[-1])]
    rounds = {path: rounds_of(simulation(path, cohort=100)) for path in paths}
    for file in (file for path in paths for file in path.iterdir()):
        with file.open("rb") as opened:
            hashlib.file_digest(opened, "sha1")
    (ms, _, _), (_, ratio, _) = in_turns(rounds, 41).values()
    print(f"mlp, 100 of 10,000 clients: {ms:.0f} ms a round; of 1,000,000: {ratio:.2f} times that")


def long_run(path):
    with tempfile.TemporaryDirectory() as out:
        run = simulation(path, cohort=50).run(1_000, out=out, progress=False)
        manifest = Path(out, "manifest.json").stat().st_size
    first, last = (np.mean([each["loss"] for each in part]) for part in (run.history[:20], run.history[-20:]))
    return f"loss {first:.2f} to {last:.2f}, manifest {manifest:,} bytes"


def capped_round(path):
    import resource

    resource.setrlimit(resource.RLIMIT_DATA, (CAP, CAP))
    sim = simulation(path, "linear", batch_size=250)
    rows = sim.run(1, progress=False).history[0]["processed"]
    try:
        np.empty((rows, 784), np.uint8)
    except MemoryError:
        return f"trained on {rows * 784 / 1e9:.2f} GB, which the process was not allowed to allocate"
    return "THE CAP DID NOT HOLD"


def large_client(path):
    metrics = simulation(path).run(1, progress=False).history[0]
    return f"{metrics['steps']:,} steps, loss {metrics['loss']:.2f}"


def measure(case, *arguments):
    """In the fresh process."""
    words = globals()[case](*arguments)
    status = Path("/proc/self/status").read_text(encoding="utf-8")
    peak, mapped = (
        int(re.search(rf"{key}:\s*(\d+)", status)[1]) * 1024 / 1e6 for key in ("VmHWM", "RssFile")
    )
    print(f"{words}; peak {peak:,.0f} MB (at the end, {mapped:,.0f} MB were mapped files and libraries)")


def show(title, case, store, *arguments):
    print(f"{title}: ", end="", flush=True)
    call = json.dumps([case.__name__, str(store), *arguments])
    subprocess.run([sys.executable, __file__, "--measure", call], check=True)


def main(folder, figures):
    for name, shape in STORES.items():
        is_needed = figures != ["population"] or shape in [(POPULATIONS[0], 2), (POPULATIONS[-1], 2)]
        if is_needed and not (folder / name / "manifest.json").exists():
            make_store(folder / name, *shape)
    if "population" in figures:
        population(folder)
    for cohort in COHORTS if "rounds" in figures else ():
        for count in POPULATIONS:
            show(f"mlp, {cohort:>6,} of {count:>9,} clients", timed_rounds, folder / f"{count}x2", cohort)
    if "long" in figures:
        show(
            "mlp, 1,000 rounds of 50 of 1,000,000 clients (target: 1,500 MB)", long_run, folder / "1000000x2"
        )
    if "capped" in figures:
        show(f"linear, 3,000 clients, RLIMIT_DATA of {CAP / 1e9} GB", capped_round, folder / "3000x1000")
    if "large" in figures:
        show("mlp, one client of 1,000,000 rows", large_client, folder / "1x1000000")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        measure(*json.loads(sys.argv[2]))
    else:
        parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
        parser.add_argument("folder", type=Path)
        parser.add_argument("figures", nargs="*", help="default: all")
        given = parser.parse_args()
        main(given.folder, given.figures or ["population", "rounds", "long", "capped", "large"])
