"""`fedloom demo`: five arms, which differ in their augmentation and in nothing else."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import typer

import fedloom as fl
from fedloom.errors import FedloomError, SettingError, quoted
from fedloom.progress import progress

SEED = 0
CLIENTS, CLIENTS_PER_ROUND, ALPHA = 100, 10, 0.1
ROUNDS, EVALUATE_EVERY = 100, 5
POOL_ROWS, GAN_STEPS = 1000, 1000
BASELINE = "No augmentation"

Out = Annotated[Path, typer.Option(metavar="DIR", help="The folder for the report and the runs.")]


def demo(out: Out = Path("fedloom-demo")) -> None:
    """Train FedAvg on 100 skewed clients, offline, and see whether four kinds of augmentation help."""
    out = out.expanduser()
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SettingError(f"--out {quoted(out)} cannot be a folder: {error.strerror}.") from error
    typer.echo(
        f"FedAvg on Fashion-MNIST: {CLIENTS} label-skewed clients (Dirichlet {ALPHA}), "
        f"{CLIENTS_PER_ROUND} a round, {ROUNDS} rounds.\n"
        "Every arm has the same cohorts, starting weights and number of steps. "
        f"The public pool is {POOL_ROWS:,} images that no client holds.\n"
    )
    if (runs := out / "study").exists():
        typer.echo(f"Going on from the runs in {quoted(runs)}. Delete that folder to train afresh.")
    with ExitStack() as bars:
        arms = {name: {"augment": steps, "callbacks": [_show(name, bars)]} for name, steps in _arms().items()}
        result = fl.experiments.Study.vary(experiment(), arms, seeds=[SEED]).run(runs, progress=False)
    if result.failed:
        raise FedloomError(f"{result.failed[0].arm}: {result.failed[0].error}")

    outcomes = {arm: by_seed[SEED] for (_, arm), by_seed in result.outcomes.items()}
    baseline = outcomes[BASELINE]
    typer.echo()
    for name, outcome in outcomes.items():
        accuracy, steps = outcome.test["accuracy"], outcome.costs["steps"]
        gap = "" if outcome is baseline else f"  ({100 * (accuracy - baseline.test['accuracy']):+.2f} points)"
        typer.echo(f"{name:<24}{accuracy:.2%} held-out accuracy after {steps:,} steps{gap}")
    typer.echo(
        f"\nThese are the last round's figures for one seed, on {baseline.data['test_rows']:,} test images, "
        f"so a gap of a few points may be chance. Device: {baseline.device}."
    )
    page = fl.experiments.write_report(
        runs, out, title="Does augmenting clients help? FedAvg on Fashion-MNIST"
    )
    typer.echo(
        f"Open {quoted(page)} in a browser. The figures, such as curves.png and samples.png, are beside it."
    )


def experiment() -> "fl.experiments.Experiment":
    from fedloom.experiments import MLP, AutoModel, Experiment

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


def _arms() -> dict[str, Any]:
    from fedloom.augment import Flip, Generate, Rotate, Share, Shift

    def added(generator: Any) -> list[Any]:
        return [Generate(generator, labels="all", count=1.0)]

    # The last three add as many rows as a client has, spread over all the labels.
    return {
        BASELINE: [],
        "Flip, rotate and shift": [Flip(), Rotate(10), Shift(0.05)],
        "Rows from the pool": lambda pool: [Share(pool.examples, labels="all", count=1.0)],
        "Rows from a GAN": lambda pool: added(pool.gan(steps=GAN_STEPS, networks="dense")),
        "Gaussians, with no pool": lambda pool, clients: added(
            fl.generative.ClassGaussian.train_federated(clients, seed=pool.seed)
        ),
    }


def _falling_rate(round: int) -> float:
    """Falling to zero, so that the last rounds depend less on which few clients they draw."""
    return 0.15 * (1 - round / ROUNDS)


def _show(arm: str, bars: ExitStack) -> Callable[..., None]:
    """A callback that shows one arm's rounds. A study's own bar would move only between arms."""
    advance = None

    def show(state: "fl.State", metrics: dict[str, Any]) -> None:
        nonlocal advance
        advance = advance or bars.enter_context(progress(f"{arm:<23}", ROUNDS, done=state.round - 1))
        advance(1, f"round {state.round}/{ROUNDS}")
        if state.round == ROUNDS:
            bars.close()
            if arm == BASELINE:
                typer.echo(f"Plain FedAvg reaches {metrics['test_accuracy']:.2%} held-out accuracy.")

    return show
