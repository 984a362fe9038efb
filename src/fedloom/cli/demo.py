"""`fedloom demo`: does augmenting clients help?"""

from pathlib import Path
from typing import Annotated

import typer

from fedloom.errors import SettingError, quoted


def demo(
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder for the chart.")] = Path(
        "fedloom-demo"
    ),
) -> None:
    """Train FedAvg on 100 skewed clients, offline, and see whether three kinds of augmentation help."""
    chart = out.expanduser() / "augmentation.png"
    try:
        chart.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SettingError(f"--out {quoted(out)} cannot be a folder: {error.strerror}.") from error

    from fedloom.cli import demo_study
    from fedloom.cli.demo_chart import draw

    study = demo_study.Study()
    typer.echo(study.description + "\n")
    results: list[demo_study.Result] = []
    for result in study.results():
        results.append(result)
        typer.echo(f"{result.name:<24}{result.accuracy:.2%} held-out accuracy{result.against(results[0])}")
    typer.echo(
        f"\nThese are the last round's figures for one seed, on {len(study.test['y']):,} test images, so a gap "
        "of a few points may be chance."
    )
    draw(results, study.pool, study.gan).savefig(chart, dpi=130)
    typer.echo(f"Learning curves and samples: {chart}")
