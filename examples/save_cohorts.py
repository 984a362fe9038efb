"""Draw two cohorts of distinct writers, keep them, and open them again in a new process.

python examples/save_cohorts.py                     # on writers that it makes up
python examples/save_cohorts.py --source ~/.tff/emnist_all.sqlite --split digits_only_train --out cohorts
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import fedloom as fl


def made_up_writer(number):
    rng = np.random.default_rng(number)
    rows = rng.integers(2, 8)
    return {"pixels": rng.random((rows, 28, 28), np.float32), "label": rng.integers(0, 10, rows, np.int32)}


def save_cohorts(writers, size, out):
    first, second = writers.split_clients([size, size], seed=0)
    first.save(out / "first")  # Whole: it needs nothing else.
    second.save(out / "second", reference=True)  # Only the ids, and where their rows are.


def show_cohorts(out):
    for name in ("first", "second"):
        cohort = fl.load(out / name)  # No schema to type again.
        sizes = cohort.sizes()
        print(f"{name}: {len(cohort):,} writers, {sum(sizes.values()):,} rows")
        print(f"  sizes begin {dict(list(sizes.items())[:3])!a}")
        for column, values in cohort.pooled().items():
            print(f"  pooled {column!a}: {values.dtype} {values.shape}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--source", type=Path, help="anything that fedloom.load opens")
    parser.add_argument("--split", help="the source's split, if it has several")
    parser.add_argument(
        "--size", type=int, help="writers a cohort (default: 1,000, or half if that is fewer)"
    )
    parser.add_argument("--out", type=Path, help="where to keep the cohorts (default: a temporary folder)")
    parser.add_argument("--show", type=Path, help="only show the cohorts that were kept in this folder")
    args = parser.parse_args()
    if args.show:
        show_cohorts(args.show)
        return

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        out = args.out or Path(scratch)
        if args.source is None:
            fl.from_function(range(2500), made_up_writer).save(out / "writers")
        writers = fl.load(args.source or out / "writers", args.split)
        save_cohorts(writers, args.size or min(1000, len(writers) // 2), out)
        subprocess.run([sys.executable, __file__, "--show", out], check=True)


if __name__ == "__main__":
    try:
        main()
    except fl.FedloomError as error:
        sys.exit(str(error))
