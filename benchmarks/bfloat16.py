"""Time a round in bfloat16, by Keras's policy or torch's autocast, as a multiple of float32's time.

python benchmarks/bfloat16.py {jax,tensorflow,keras-torch,torch} [WORKLOAD ...]
"""

import random
import sys

from peers.on_fedloom import algorithm_named, rounds_of, simulation
from workloads import WORKLOADS, in_turns

framework, *workloads = sys.argv[1:]


def rounds(workload, bfloat16):
    # Both begin from the same weights.
    random.seed(0)
    if framework == "torch":
        import torch

        torch.manual_seed(0)
    sim = simulation(WORKLOADS[workload], framework, algorithm_named("fedavg"), bfloat16=bfloat16)
    return rounds_of(sim, autocast=bfloat16 and framework == "torch")


for workload in workloads or ("mlp", "cnn", "fraud"):
    plain, half = in_turns({each: rounds(workload, each) for each in (False, True)}, 3).values()
    print(
        f"{framework} {workload}: {plain[0]:,.0f} ms, and {half[1]:.2f} times that in bfloat16; "
        f"the last loss is {plain[2]:.4f} and {half[2]:.4f}",
        flush=True,
    )
