"""Work side by side, results in order."""

import os
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

# Threads last from round to round, since TensorFlow never frees what it keeps for one. Each kind of work has
# its own, since torch's thread count stays with a thread; and so has each process, since a fork loses them.
_idle_pools: defaultdict[object, list[ThreadPoolExecutor]] = defaultdict(list)


def usable_cores() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


def ordered_map(function: Callable[[T], R], items: Iterable[T], workers: int) -> Iterator[R]:
    """`map` on `workers` threads. Items are drawn on the calling thread, and only a few ahead.

    Compiled steps release the GIL, so threads keep every core busy with no second process to start.
    """
    if workers == 1:
        yield from map(function, items)
        return
    idle = _idle_pools[os.getpid(), workers, getattr(function, "__code__", None)]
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
