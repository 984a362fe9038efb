"""The run in tests/fixtures/run_v1, which every release must resume. `python -m tests.runs.version_1` made it.

Never make it again to mend a test: users have folders like it. Add a fixture beside it for a new version.
"""

import json
from pathlib import Path

import numpy as np

import fedloom as fl
from fedloom.simulation import conditions, sampling
from fedloom.simulation.folder import manifest
from fedloom.simulation.folder.values import describe
from tests.runs.small import blank_network, simulation

FIXTURE = Path(__file__).parents[1] / "fixtures" / "run_v1"


def rows(count, offset):
    x = (np.arange(offset, offset + 4 * count) ** 2 % 17 / 8 - 1).astype(np.float32).reshape(count, 4)
    return {"x": x, "y": x[:, :3].argmax(axis=1).astype(np.int32)}


def run(rounds, **settings):
    clients = fl.from_clients({f"client {i}": rows(8, 35 * i) for i in range(4)})
    algorithm = fl.algorithms.scaffold(fl.optim.SGD(0.2), fl.optim.SGD(1.0, momentum=0.5))
    augment = [fl.augment.Share(rows(4, 500), count=2), fl.augment.Noise(0.1)]
    sim = simulation(blank_network(), clients, algorithm, augment=augment, seed=3)
    return sim.run(rounds, validation=rows(8, 300), test=clients, evaluate_every=3, **settings)


def built_ins():
    """How folders know fedloom's own classes. See `RENAMED` in values.py before renaming one."""
    algorithms, aggregate, optim, augment = fl.algorithms, fl.aggregate, fl.optim, fl.augment
    sgd = optim.SGD(0.1)
    settings = [
        *(make(sgd) for make in (algorithms.fedavg, algorithms.fedsgd, algorithms.fednova, algorithms.fedbn)),
        *(make(sgd, 0.1) for make in (algorithms.fedadam, algorithms.fedyogi, algorithms.fedadagrad)),
        algorithms.fedprox(sgd, mu=0.1),
        *(
            optim.AdamW(0.1),
            optim.RMSprop(0.1),
            optim.WeightDecay(sgd, 0.1),
            optim.ClipGradients(sgd, norm=1.0),
        ),
        *(aggregate.Median(), aggregate.TrimmedMean(0.1), aggregate.Krum(1), aggregate.Quantize(4)),
        *(aggregate.Clip(aggregate.Adaptive()), aggregate.Zero(1.0), aggregate.TopK(0.1)),
        aggregate.DifferentialPrivacy(1.0, 1.0, delta=None),
        *(augment.Flip(), augment.Rotate(10), augment.Shift(0.1), augment.MixUp(), augment.CutMix()),
        *(augment.Oversample(), augment.Smote(), fl.Standardize((0.0,), (1.0,))),
        *(sampling.Poisson(), sampling.Weighted(), conditions.DropOut(0.1), conditions.Stragglers(0.1)),
        *(conditions.FlipLabels(0.1), conditions.ScaleUpdates(2.0)),
    ]
    return [describe(setting) for setting in settings]


if __name__ == "__main__":
    run(4, out=FIXTURE / "run", checkpoint_every=2, note="made by tests/runs/version_1.py")
    (FIXTURE / "run" / manifest.LOCK).unlink(missing_ok=True)
    (FIXTURE / "built_ins.json").write_bytes(json.dumps(built_ins(), indent=1).encode() + b"\n")
