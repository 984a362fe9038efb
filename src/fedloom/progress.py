"""A progress bar on standard error."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


def _is_watched() -> bool:
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())


@contextmanager
def progress(
    description: str, total: int | None, *, show: bool | None = None
) -> Iterator[Callable[..., None]]:
    """Yield `advance(amount=1, note="")`. By default the bar shows on a terminal and in a notebook."""
    if not (_is_watched() if show is None else show):
        yield lambda amount=1, note="": None
        return

    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

    # A notebook draws a bar from terminal codes; rich's own notebook mode would need ipywidgets.
    console = Console(stderr=True, force_jupyter=False, force_terminal="ipykernel" in sys.modules or None)
    with Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=24),
        TaskProgressColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        TextColumn("{task.fields[note]}", markup=False),
        console=console,
        refresh_per_second=4,
        redirect_stdout=False,
        redirect_stderr=False,
    ) as bar:
        task = bar.add_task(description, total=total, note="")
        yield lambda amount=1, note="": bar.update(task, advance=amount, note=note)
