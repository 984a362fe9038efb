"""The `fedloom` command: arguments in, text out."""

import functools
import io
import sys
import warnings
from collections.abc import Callable
from typing import Annotated, Any

import typer

import fedloom
from fedloom.cli import demo
from fedloom.cli.data import convert, inspect
from fedloom.cli.experiments import export, report, run, study
from fedloom.cli.init import init
from fedloom.cli.predict import predict
from fedloom.errors import FedloomError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"fedloom {fedloom.__version__}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Simulate federated learning on your own model and your own clients' data."""
    # Piped output on Windows is in the locale's encoding, which may lack the letters of a client's name.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def _without_traceback(command: Callable[..., None]) -> Callable[..., None]:
    """What the user can fix ends in one message and exit code 1, and Ctrl-C in 130."""

    @functools.wraps(command)
    def guarded(*args: Any, **kwargs: Any) -> None:
        # Each warning once, and without the line of fedloom's source that raised it.
        show = functools.cache(lambda text: typer.echo(f"Warning: {text}", err=True))
        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *_, **__: show(str(message))
                command(*args, **kwargs)
        except (FedloomError, OSError) as error:
            if isinstance(error, BrokenPipeError):
                raise
            typer.echo("\n".join([f"Error: {error}", *getattr(error, "__notes__", ())]), err=True)
            raise typer.Exit(1) from error
        except KeyboardInterrupt as stop:
            typer.echo(" ".join(["Stopped.", *getattr(stop, "__notes__", ())]), err=True)
            raise typer.Exit(130) from None

    return guarded


for _command in (demo.demo, init, run, study, report, export, predict, inspect, convert):
    app.command()(_without_traceback(_command))
