"""`fedloom predict`."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

import fedloom as fl
from fedloom.cli.sources import given_options, table_arguments, with_options
from fedloom.errors import quoted, user_code

_OPTIONS = "separator skip header decimal charset sheet missing replace date_format"


@with_options(_OPTIONS.split())
def predict(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="The folder that `fedloom export` wrote.")],
    rows: Annotated[
        str, typer.Argument(metavar="ROWS", help="A table, a folder of tables, or one of images.")
    ],
    out: Annotated[Path, typer.Option(metavar="FILE", help="A .csv, .xlsx or .parquet file.")] = Path(
        "scored.csv"
    ),
    keep: Annotated[
        list[str] | None,
        typer.Option(help="A column to copy, such as the id. By default, all that are no feature or label."),
    ] = None,
    net: Annotated[
        str | None,
        typer.Option(metavar="FILE.py:NAME", help="A function that builds a torch model's network."),
    ] = None,
    preprocess: Annotated[
        str | None, typer.Option(metavar="FILE.py:NAME", help="The model's own preprocess function.")
    ] = None,
    **options: Any,
) -> None:
    """Score new rows with an exported model, and write each one's prediction and probabilities."""
    from fedloom.experiments.file.catalogue import run_code
    from fedloom.experiments.models import is_network

    reading = table_arguments(given_options(options | {"keep": keep}))
    with redirect_stdout(sys.stderr):
        network, prepare = (run_code(each, Path.cwd()) if each else None for each in (net, preprocess))
        with user_code(f"--net {net}"):
            network = network() if network is not None and not is_network(network) else network
        predictor = fl.experiments.Predictor(model, net=network, preprocess=prepare)
        count = predictor.write(rows, out, **reading)
    cut = "" if predictor.threshold is None else f", at a threshold of {predictor.threshold:.4g}"
    typer.echo(f"Scored {count:,} row{'s' * (count != 1)} into {quoted(out)}{cut}.")
