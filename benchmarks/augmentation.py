"""How fast augmentation is: against Albumentations, inside a round, and over many calls.

python benchmarks/augmentation.py [throughput] [round] [flat]
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from environments import python_of, run_offline
from workloads import LEARNING_RATE, TIMED_ROUNDS, WORKLOADS

import fedloom as fl
from fedloom.augment import Augmenter, Flip, Rotate, Saturation, Shift

GEOMETRIC = [Flip(), Rotate(15), Shift(0.1)]
PEER = Path(__file__).parent / "peers" / "albumentations_pipeline.py"


def seconds_a_call(call, seconds):
    """The median, after a first call that may compile."""
    call()
    marks = [time.perf_counter()]
    while marks[-1] - marks[0] < seconds:
        call()
        marks.append(time.perf_counter())
    return statistics.median(np.diff(marks))


def throughput(turns=3, seconds=1.5):
    """Flip, rotate, shift and saturation on 128 uint8 images of 32x32x3. The two sides take turns."""
    images = np.random.default_rng(0).integers(256, size=(128, 32, 32, 3), dtype=np.uint8)
    augment = Augmenter([*GEOMETRIC, Saturation(0.5, 1.5)])
    peer, batched, singly = [], [], []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "images.npy"
        np.save(path, images)
        for _ in range(turns):
            peer.append(
                float(run_offline([python_of("albumentations"), PEER, path, seconds]).stdout.split()[-1])
            )
            batched.append(len(images) / seconds_a_call(lambda: augment(images), seconds))
            singly.append(1 / seconds_a_call(lambda: augment(images[0]), seconds))
    sides = {"Albumentations, singly": peer, "fedloom, in batches": batched, "fedloom, singly": singly}
    for name, rates in sides.items():
        ratio = statistics.median(rates) / statistics.median(peer)
        print(f"{name:24}{statistics.median(rates):8,.0f} images a second, {ratio:.2f} times Albumentations")


def round_overhead():
    """What flip, rotate and shift add to a `cnn` round. Rounds with and without take turns."""
    import keras

    workload = WORKLOADS["cnn"]
    clients = fl.from_clients({str(index): rows for index, rows in enumerate(workload.clients())})
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model = fl.Model(lambda: workload.keras_net(keras), loss)
    algorithm = fl.algorithms.fedavg(fl.optim.SGD(LEARNING_RATE))
    simulations = [
        fl.Simulation(model, clients, algorithm, batch_size=workload.batch_size, augment=steps)
        for steps in ([], GEOMETRIC)
    ]
    states, times = [simulation.init() for simulation in simulations], ([], [])
    for _ in range(1 + TIMED_ROUNDS):
        for arm, simulation in enumerate(simulations):
            start = time.perf_counter()
            states[arm], _ = simulation.step(states[arm])
            times[arm].append(time.perf_counter() - start)
    plain, augmented = (1000 * statistics.median(arm[1:]) for arm in times)
    print(f"A cnn round: {plain:,.0f} ms plain, {augmented:,.0f} ms augmented, {augmented / plain - 1:+.1%}")


def flat(calls=100_000, parts=5):
    """Saturation on one 96x96x3 image at a time. One call in ten has a size that is drawn at random."""
    rng = np.random.default_rng(0)
    large = rng.integers(256, size=(128, 128, 3), dtype=np.uint8)
    usual, augment = large[:96, :96].copy(), Augmenter([Saturation(0.5, 1.5)])
    times = np.ones(calls // parts)
    for part in range(1, parts + 1):
        for call in range(len(times)):
            image = large[: rng.integers(32, 129), : rng.integers(32, 129)] if call % 10 == 9 else usual
            start = time.perf_counter()
            augment(image)
            times[call] = time.perf_counter() - start
        memory = psutil.Process().memory_info().rss / 2**20
        print(f"To call {part * len(times):7,}: median {np.median(times) * 1e6:.0f} us, {memory:.1f} MiB")


if __name__ == "__main__":
    figures = {"throughput": throughput, "round": round_overhead, "flat": flat}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("figures", nargs="*", help=f"any of {', '.join(figures)}; all by default")
    chosen = parser.parse_args().figures or list(figures)
    if not set(chosen) <= set(figures):
        parser.error(f"choose from {', '.join(figures)}")
    for name in chosen:
        figures[name]()
