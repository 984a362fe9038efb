"""The demo's four arms, which differ in their augmentation and in nothing else."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import fedloom as fl
from fedloom.augment import Flip, Generate, Rotate, Share, Shift
from fedloom.errors import FedloomError
from fedloom.experiments import MLP, AutoModel, Experiment, Outcome, Study
from fedloom.progress import progress

SEED = 0
CLIENTS, CLIENTS_PER_ROUND, ALPHA = 100, 10, 0.1
ROUNDS, EVALUATE_EVERY = 100, 5
POOL_ROWS, GAN_STEPS = 1000, 2000

BASELINE = "No augmentation"
# The last two add as many rows as a client has, spread over all the labels.
ARMS: dict[str, Any] = {
    BASELINE: [],
    "Flip, rotate and shift": [Flip(), Rotate(10), Shift(0.05)],
    "Rows from the pool": lambda pool: [Share(pool.examples, labels="all", count=1.0)],
    "Rows from a GAN": lambda pool: [Generate(pool.gan(steps=GAN_STEPS), labels="all", count=1.0)],
}


def run(folder: Path, on_baseline: Callable[[float], None]) -> dict[str, Outcome]:
    """Each arm's outcome, the baseline's first. `on_baseline` gets its accuracy as soon as it is trained."""

    def announce(state: "fl.State", metrics: dict[str, Any]) -> None:
        if state.round == ROUNDS:
            on_baseline(metrics["test_accuracy"])

    with ExitStack() as bars:
        callbacks: dict[str, list[Any]] = {name: [_Bar(name, bars)] for name in ARMS}
        callbacks[BASELINE].append(announce)
        arms = {name: {"augment": steps, "callbacks": callbacks[name]} for name, steps in ARMS.items()}
        result = Study.vary(experiment(), arms, seeds=[SEED]).run(folder, progress=False)
    if result.failed:
        raise FedloomError(f"{result.failed[0].arm}: {result.failed[0].error}")
    return {arm: by_seed[SEED] for (_, arm), by_seed in result.outcomes.items()}


def experiment() -> Experiment:
    train, test = fl.datasets.fashion_mnist_sample()
    return Experiment(
        fl.from_clients({"all": train}, classes=fl.datasets.FASHION_MNIST_CLASSES),
        AutoModel(MLP((200,)), metrics=["accuracy"], standardize=False),
        fl.algorithms.fedavg(fl.optim.SGD(_falling_rate)),
        ROUNDS,
        test=test,
        pool=POOL_ROWS,
        partition=fl.partition.Dirichlet(CLIENTS, ALPHA),
        training={"clients_per_round": CLIENTS_PER_ROUND, "batch_size": 20, "evaluate_every": EVALUATE_EVERY},
    )


def _falling_rate(round: int) -> float:
    """Falling to zero, so that the last rounds depend less on which few clients they draw."""
    return 0.15 * (1 - round / ROUNDS)


class _Bar:
    """A callback that shows one arm's rounds. A study's own bar would move only between arms."""

    def __init__(self, name: str, bars: ExitStack) -> None:
        self._name, self._bars = name, bars
        self._advance: Any = None

    def __call__(self, state: "fl.State", metrics: object) -> None:
        if self._advance is None:
            self._advance = self._bars.enter_context(
                progress(f"{self._name:<23}", ROUNDS, done=state.round - 1)
            )
        self._advance(1, f"round {state.round}/{ROUNDS}")
        if state.round == ROUNDS:
            self._bars.close()
