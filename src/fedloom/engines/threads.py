"""Work side by side, results in order."""

import os
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")

# Threads last from round to round, since TensorFlow never frees what it keeps for one. Each kind of work has
# its own, since torch's thread count stays with a thread; and so has each process, since a fork loses them.
_idle_pools: defaultdict[object, list[ThreadPoolExecutor]] = defaultdict(list)


def usable_cores() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


def autocast_settings() -> dict[str, str]:
    """For each kind of device on which this thread has torch's autocast on, the name of its type."""
    torch: Any = sys.modules.get("torch")
    kinds = filter(torch.is_autocast_enabled, ("cpu", "cuda")) if torch else ()
    return {kind: str(torch.get_autocast_dtype(kind)).removeprefix("torch.") for kind in kinds}


@contextmanager
def autocast_as(settings: dict[str, str]) -> Iterator[None]:
    """Autocast belongs to a thread, and has to reach the clients on any other, or in another process."""
    with ExitStack() as stack:
        for kind, name in settings.items():
            torch = import_module("torch")
            stack.enter_context(torch.autocast(kind, getattr(torch, name)))
        yield


def _autocasting(settings: dict[str, str], function: Callable[[T], R], item: T) -> R:
    with autocast_as(settings):
        return function(item)


def ordered_map(function: Callable[[T], R], items: Iterable[T], workers: int) -> Iterator[R]:
    """`map` on `workers` threads. Items are drawn on the calling thread, and only a few ahead.

    Compiled steps release the GIL, so threads keep every core busy with no second process to start.
    """
    if workers == 1:
        yield from map(function, items)
        return
    idle = _idle_pools[os.getpid(), workers, getattr(function, "__code__", None)]
    if settings := autocast_settings():
        function = partial(_autocasting, settings, function)
    try:
        pool = idle.pop()
    except IndexError:
        pool = ThreadPoolExecutor(workers, thread_name_prefix="fedloom")
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 2 * workers + 2:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BaseException:
        # An error or Ctrl-C should not wait for a long client to finish.
        pool.shutdown(wait=False, cancel_futures=True)
        raise
    idle.append(pool)
