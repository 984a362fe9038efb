"""The store: opening a million clients, reading one at random against TFF, and how conversion scales.

python benchmarks/store.py [open] [read] [convert]

Files are read from the page cache. Time and memory to open and to convert are those of a fresh process.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from environments import python_of, run_offline

import fedloom as fl

MEASURED = """
import json, pathlib, re, sys, time
import psutil
start = time.perf_counter()
import fedloom as fl
{statement}
seconds, status = time.perf_counter() - start, pathlib.Path("/proc/self/status")
if status.exists():
    peak = int(re.search(r"VmHWM:\\s*(\\d+)", status.read_text())[1]) * 1024
else:
    memory = psutil.Process().memory_info()
    peak = getattr(memory, "peak_wset", memory.rss)
print(json.dumps([seconds, peak / 1e6]))
"""


def in_a_fresh_process(statement, *arguments):
    """The median seconds, with imports, and the highest peak of resident megabytes, in three runs."""
    command = [sys.executable, "-c", MEASURED.format(statement=statement), *arguments]
    seconds, peaks = zip(*(json.loads(subprocess.check_output(command)) for _ in range(3)), strict=True)
    return statistics.median(seconds), max(peaks)


def opening(folder, count=1_000_000):
    rows = {"x": np.zeros((2, 8), np.float32), "y": np.zeros(2, np.int32)}
    clients = fl.from_function([f"client_{n:07}" for n in range(count)], lambda _: rows)
    start = time.perf_counter()
    clients.save(folder)
    print(f"save {count:,} clients of 2 rows: {time.perf_counter() - start:.0f} s")
    seconds, peak = in_a_fresh_process("fl.load(sys.argv[1])['client_0765432']", folder)
    print(f"import, open them and read one: {seconds:.2f} s, {peak:.0f} MB (targets: 2 s, 300 MB)")


def reading(folder, count=200):
    # Each client once, so that every read is the first of its rows in that process.
    order = [str(n) for n in np.random.default_rng(0).permutation(count)[:100]]
    database, peer = folder / "writers.sqlite", Path(__file__).parent / "peers" / "tff_sql_read.py"
    tff = json.loads(run_offline([python_of("tff"), peer, database, count, *order]).stdout.splitlines()[-1])
    fl.load(database).save(folder / "store")

    seconds = {f"TFF, {name}": statistics.median(result["seconds"]) for name, result in tff.items()}
    for name, path in (("fedloom, the same SQLite file", database), ("fedloom, store", folder / "store")):
        clients, times, sums = fl.load(path), [], []
        for client_id in order:
            start = time.perf_counter()
            rows = clients[client_id]
            times.append(time.perf_counter() - start)
            sums.append(rows["pixels"].sum(dtype=np.float64) + rows["label"].sum())
        np.testing.assert_allclose(sums, tff["as written"]["sums"], rtol=1e-12)
        seconds[name] = statistics.median(times)
    print(f"read one of {count} clients of 100 x 28 x 28 floats, as arrays of the caller's own (target: 20)")
    for name, value in seconds.items():
        print(f"  {name:<30}{value * 1e3:8.3f} ms{value / seconds['fedloom, store']:8.1f} times the store")


def converting(folder, count=300):
    rng = np.random.default_rng(0)
    statement = "fl.from_files(sys.argv[1]).save(sys.argv[2])"
    (folder / "files").mkdir()
    for clients in (1, count, 10 * count):
        for n in range(clients):
            x, y = rng.random((100, 28, 28), np.float32), rng.integers(0, 10, 100)
            np.savez(folder / "files" / f"{n}.npz", x=x, y=y)
        seconds, peak = in_a_fresh_process(statement, folder / "files", folder / f"store{clients}")
        size = clients * (x.nbytes + y.nbytes) / 1e6
        print(f"convert {clients:>5,} npz files, {size:4.0f} MB: {seconds:5.2f} s, {peak:.0f} MB")


if __name__ == "__main__":
    figures = {"open": opening, "read": reading, "convert": converting}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("figures", nargs="*", help=f"any of {', '.join(figures)} (default: all)")
    for name in parser.parse_args().figures or figures:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            figures[name](Path(scratch))
