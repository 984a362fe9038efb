"""Progress on standard error: a bar for someone who is watching, or plain lines for a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

_SECONDS_BETWEEN_LINES = 10


def _in_a_notebook() -> bool:
    """Whether a kernel is running this code. A script may import ipykernel too."""
    get_shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)
    return hasattr(get_shell(), "kernel")


def _is_watched() -> bool:
    return _in_a_notebook() or (sys.stderr is not None and sys.stderr.isatty())


@contextmanager
def progress(
    description: str, total: int | None, *, show: bool | None = None, done: int = 0
) -> Iterator[Callable[..., None]]:
    """Yield `advance(amount=1, note="")`, for work of which `done` is done already.

    A terminal and a notebook get a bar unless `show` is False. A log gets lines if `show` is True.
    """
    if show is not False and _is_watched():
        with _bar(description, total, done) as advance:
            yield advance
    elif show:
        lines = _Lines(description, total, done)
        try:
            yield lines.advance
        finally:
            lines.flush()
    else:
        yield lambda amount=1, note="": None


@contextmanager
def _bar(description: str, total: int | None, done: int) -> Iterator[Callable[..., None]]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

    # A notebook draws a bar from terminal codes; rich's own notebook mode would need ipywidgets.
    console = Console(stderr=True, force_jupyter=False, force_terminal=_in_a_notebook() or None)
    with Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=24),
        TaskProgressColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        TextColumn("{task.fields[note]}", markup=False),
        console=console,
        refresh_per_second=4,
        # Rich needs two steps within this time for an estimate, and a round can take many minutes.
        speed_estimate_period=3600,
        redirect_stdout=False,
        redirect_stderr=False,
    ) as bar:
        task = bar.add_task(description, total=total, completed=done, note="")
        yield lambda amount=1, note="": bar.update(task, advance=amount, note=note)


class _Lines:
    """A line after the first step, after the last, and now and then between them."""

    def __init__(self, description: str, total: int | None, done: int) -> None:
        self._description, self._total, self._done = description, total, done
        self._first: tuple[float, int] | None = None
        self._due, self._waiting = 0.0, ""

    def advance(self, amount: int = 1, note: str = "") -> None:
        now, self._done = time.monotonic(), self._done + amount
        # The pace is taken after the first step, which may have compiled code.
        since, done_then = self._first = self._first or (now, self._done)
        share, left = f"{self._done:,}", ""
        if self._total:
            share = f"{100 * self._done // self._total}%"
            if done_then < self._done < self._total:
                seconds = (now - since) / (self._done - done_then) * (self._total - self._done)
                left = f"{timedelta(seconds=round(seconds))} left"
        self._waiting = "  ".join(filter(None, (self._description, share, note, left)))
        if now >= self._due:
            self._due = now + _SECONDS_BETWEEN_LINES
            self.flush()

    def flush(self) -> None:
        if self._waiting:
            print(self._waiting, file=sys.stderr, flush=True)
        self._waiting = ""
