"""Time `from_table` against pyarrow's own reader, on a CSV shaped like the ULB credit-card table.

    python benchmarks/read_csv.py

The two take turns on one file in the page cache, and each is given its median.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

import fedloom as fl

TARGET = 2.0


def write_table(path: Path, rows: int) -> None:
    rng = np.random.default_rng(0)
    columns = {
        "Time": np.sort(rng.integers(0, 172_800, rows)),
        **{f"V{i}": rng.normal(size=rows).round(15) for i in range(1, 29)},
        "Amount": rng.lognormal(3, 1.5, rows).round(2),
        # The published file has its labels in quotes.
        "Class": np.where(rng.random(rows) < 0.00172, "1", "0"),
    }
    pyarrow.csv.write_csv(pa.table(columns), path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, default=285_000)
    parser.add_argument("--repeats", type=int, default=7)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "cards.csv"
        write_table(path, options.rows)
        readers = {
            "pyarrow.csv.read_csv": lambda: pyarrow.csv.read_csv(path),
            "from_table": lambda: fl.from_table(path, label="Class"),
            "from_table, 100 clients": lambda: fl.from_table(path, "Class", partition=fl.partition.IID(100)),
        }
        table, rows = pyarrow.csv.read_csv(path), readers["from_table"]()["all"]
        np.testing.assert_array_equal(np.column_stack([rows["x"], rows["y"]]), np.column_stack(table.columns))
        megabytes = path.stat().st_size / 1e6
        print(f"{options.rows:,} x {table.num_columns}, {megabytes:.0f} MB, {pa.cpu_count()} threads")
        del table, rows

        seconds = {name: [] for name in readers}
        for _ in range(options.repeats):
            for name, read in readers.items():
                start = time.perf_counter()
                read()
                seconds[name].append(time.perf_counter() - start)

    peer = statistics.median(seconds["pyarrow.csv.read_csv"])
    for name, times in seconds.items():
        median = statistics.median(times)
        print(f"{name:<26}{median:6.3f} s  ({min(times):.3f} to {max(times):.3f})  {median / peer:.2f}x")
    print(f"The target is at most {TARGET:g}x.")


if __name__ == "__main__":
    main()
