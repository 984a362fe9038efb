"""The demo's four runs, which differ in their augmentation and in nothing else."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import fedloom as fl
from fedloom import seeds
from fedloom.augment import Flip, Generate, Rotate, Share, Shift, Step
from fedloom.data.examples import count_rows, take
from fedloom.generative import ConditionalGAN
from fedloom.progress import progress

SEED = 0
CLIENTS, CLIENTS_PER_ROUND, ALPHA = 100, 10, 0.1
ROUNDS, EVALUATE_EVERY = 100, 5
POOL_ROWS, GAN_STEPS = 1000, 2000


@dataclass(frozen=True)
class Result:
    name: str
    curve: dict[int, float]
    """Held-out accuracy by round."""
    steps: int

    @property
    def accuracy(self) -> float:
        return self.curve[max(self.curve)]

    def against(self, baseline: "Result") -> str:
        gap = "" if self is baseline else f"  ({100 * (self.accuracy - baseline.accuracy):+.2f} points)"
        return f" after {self.steps:,} steps{gap}"


class Study:
    """Label-skewed clients, a public pool and a test set, no two of which share a row."""

    def __init__(self) -> None:
        train, self.test = fl.datasets.fashion_mnist_sample()
        order = seeds.rng(SEED, "demo/pool").permutation(count_rows(train))
        self.pool, private = take(train, order[:POOL_ROWS]), take(train, order[POOL_ROWS:])
        self.clients = fl.from_arrays(private, fl.partition.Dirichlet(CLIENTS, ALPHA), seed=SEED)
        self.description = (
            f"FedAvg on Fashion-MNIST: {count_rows(private):,} images over {CLIENTS} label-skewed clients "
            f"(Dirichlet {ALPHA}), {CLIENTS_PER_ROUND} a round, {ROUNDS} rounds.\n"
            "Every run has the same cohorts, starting weights and number of steps. "
            f"The public pool is {POOL_ROWS:,} other images."
        )

    @cached_property
    def gan(self) -> ConditionalGAN:
        return ConditionalGAN.train(self.pool, steps=GAN_STEPS, seed=SEED)

    def results(self) -> Iterator[Result]:
        """Each run as it ends. The last two add as many rows as a client has, spread over all the labels."""
        yield self._run("No augmentation", [])
        yield self._run("Flip, rotate and shift", [Flip(), Rotate(10), Shift(0.05)])
        yield self._run("Rows from the pool", [Share(self.pool, labels="all", count=1.0)])
        yield self._run("Rows from a GAN", [Generate(self.gan, labels="all", count=1.0)])

    def _run(self, name: str, augment: Sequence[Step]) -> Result:
        simulation = fl.Simulation(
            _model(),
            self.clients,
            fl.algorithms.fedavg(fl.optim.SGD(_learning_rate)),
            clients_per_round=CLIENTS_PER_ROUND,
            batch_size=20,
            augment=augment,
            seed=SEED,
        )
        curve, steps = {}, 0
        with progress(f"{name:<23}", ROUNDS) as advance:
            state = simulation.init()
            while state.round < ROUNDS:
                state, metrics = simulation.step(state)
                steps += metrics["steps"]
                if state.round % EVALUATE_EVERY == 0:
                    curve[state.round] = simulation.evaluate(state, self.test)["accuracy"]
                advance(1, f"round {state.round}/{ROUNDS}")
        return Result(name, curve, steps)


def _learning_rate(round: int) -> float:
    """Falling to zero, so that the last rounds depend less on which few clients they draw."""
    return 0.15 * (1 - round / ROUNDS)


def _model() -> "fl.Model":
    import keras

    def network() -> Any:
        layers = keras.layers
        return keras.Sequential(
            [keras.Input((28, 28, 1)), layers.Flatten(), layers.Dense(200, "relu"), layers.Dense(10)]
        )

    return fl.Model(network, keras.losses.SparseCategoricalCrossentropy(from_logits=True), ["accuracy"])
