"""What kind of process this is, and locks that survive a fork."""

import multiprocessing
import os
import sys
import threading
from typing import Any

_IMPORTED_BY = os.getpid()


def is_forked() -> bool:
    """Whether this process is a copy of another. JAX's threads are not copied, so JAX could hang here."""
    if os.getpid() != _IMPORTED_BY:
        return True
    if multiprocessing.parent_process() is None:
        return False
    own = getattr(multiprocessing.current_process(), "_start_method", None)
    return (own or multiprocessing.get_start_method(allow_none=True)) not in ("spawn", "loky")


def loader_seed() -> int | None:
    """In a worker of a torch DataLoader, its seed, which differs by worker and by epoch."""
    data = sys.modules.get("torch.utils.data")
    # Another thread may be halfway through importing the module.
    worker = getattr(data, "get_worker_info", lambda: None)()
    return None if worker is None else int(worker.seed)


class ProcessLock:
    """A lock that a new process finds open, though a thread of its parent held it at the time."""

    def __init__(self) -> None:
        self._locks: dict[int, threading.RLock] = {}

    def __enter__(self) -> None:
        self._locks.setdefault(os.getpid(), threading.RLock()).acquire()

    def __exit__(self, *_: object) -> None:
        self._locks[os.getpid()].release()

    def __reduce__(self) -> tuple[Any, ...]:
        return ProcessLock, ()
