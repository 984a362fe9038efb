"""Draw the times that `rounds.py --results FILE` kept.

python benchmarks/chart.py FILE docs/images/rounds.png
"""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure
from workloads import WORKLOADS

OURS, THEIRS = "#1f6fb2", "#9aa0a6"
NAMES = {
    "fedloom": "fedloom, Keras",
    "fedloom-torch": "fedloom, PyTorch",
    "fedjax": "FedJAX",
    "pfl": "pfl",
    "flower": "Flower",
    "tff": "TFF",
}
COLUMNS = 4


def draw(results):
    workloads = [name for name in WORKLOADS if name in results]
    rows = -(-len(workloads) // COLUMNS)
    figure = Figure(figsize=(11, 0.4 + 2.1 * rows), layout="constrained")
    figure.suptitle("Milliseconds a round: shorter is faster", x=0.01, ha="left", weight="bold")
    for number, workload in enumerate(workloads):
        axes, times = figure.add_subplot(rows, COLUMNS, number + 1), results[workload]
        lengths = [times.get(name, 0) for name in NAMES]
        colours = [OURS if name.startswith("fedloom") else THEIRS for name in NAMES]
        bars = axes.barh(list(NAMES.values()), lengths, color=colours)
        axes.bar_label(bars, [f"{ms:,.0f}" if ms else "not run" for ms in lengths], padding=3, fontsize=9)
        axes.set(xlim=(0, 1.3 * max(lengths)), xticks=[])
        axes.set_title(workload, loc="left")
        axes.invert_yaxis()
        axes.tick_params(left=False, labelleft=number % COLUMNS == 0)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    return figure


if __name__ == "__main__":
    source, picture = map(Path, sys.argv[1:])
    draw(json.loads(source.read_bytes())).savefig(picture, dpi=110)
