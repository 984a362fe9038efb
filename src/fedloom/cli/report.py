"""`fedloom report`."""

from pathlib import Path
from typing import Annotated

import typer

from fedloom.errors import quoted


def report(
    folder: Annotated[
        Path,
        typer.Argument(metavar="DIR", help="A study's, an experiment's or a run's folder, finished or not."),
    ],
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The folder to write to; by default, report inside DIR."),
    ] = None,
    title: Annotated[str | None, typer.Option(help="The page's name; by default, the folder's.")] = None,
) -> None:
    """Write one HTML page of the results, which needs no other file, and its figures as PNG and SVG."""
    from fedloom.experiments import write_report

    page = write_report(folder, out, title=title)
    typer.echo(f"The report is {quoted(page)}. Its figures are beside it, as PNG and SVG.")
