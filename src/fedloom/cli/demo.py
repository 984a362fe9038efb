"""`fedloom demo`: does augmenting clients help?"""

from pathlib import Path
from typing import Annotated

import typer

from fedloom.errors import SettingError, quoted


def demo(
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder for the report and the runs.")] = Path(
        "fedloom-demo"
    ),
) -> None:
    """Train FedAvg on 100 skewed clients, offline, and see whether three kinds of augmentation help."""
    out = out.expanduser()
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SettingError(f"--out {quoted(out)} cannot be a folder: {error.strerror}.") from error

    from fedloom.cli import demo_study as study

    typer.echo(
        f"FedAvg on Fashion-MNIST: {study.CLIENTS} label-skewed clients (Dirichlet {study.ALPHA}), "
        f"{study.CLIENTS_PER_ROUND} a round, {study.ROUNDS} rounds.\n"
        "Every arm has the same cohorts, starting weights and number of steps. "
        f"The public pool is {study.POOL_ROWS:,} images that no client holds.\n"
    )
    if (runs := out / "study").exists():
        typer.echo(f"Going on from the runs in {quoted(runs)}. Delete that folder to train afresh.")
    outcomes = study.run(
        runs, lambda first: typer.echo(f"Plain FedAvg reaches {first:.2%} held-out accuracy.")
    )
    baseline = outcomes[study.BASELINE]
    typer.echo()
    for name, outcome in outcomes.items():
        accuracy, steps = outcome.test["accuracy"], outcome.costs["steps"]
        gap = "" if outcome is baseline else f"  ({100 * (accuracy - baseline.test['accuracy']):+.2f} points)"
        typer.echo(f"{name:<24}{accuracy:.2%} held-out accuracy after {steps:,} steps{gap}")
    typer.echo(
        f"\nThese are the last round's figures for one seed, on {baseline.data['test_rows']:,} test images, "
        f"so a gap of a few points may be chance. Device: {baseline.device}."
    )

    from fedloom.experiments import write_report

    page = write_report(runs, out, title="Does augmenting clients help? FedAvg on Fashion-MNIST")
    typer.echo(
        f"Open {quoted(page)} in a browser. The figures, such as curves.png and samples.png, are beside it."
    )
