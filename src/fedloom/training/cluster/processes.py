"""Processes that each take one call at a time: this machine's, or a Ray cluster's actors."""

import os
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Future
from contextlib import suppress
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

from fedloom.engines.threads import usable_cores
from fedloom.errors import FedloomError
from fedloom.extras import require
from fedloom.training.cluster.settings import SECONDS_FOR_ROOM, Ray

# They share cores and GPUs, so an idle thread must sleep, and JAX must not reserve most of a GPU's memory.
_SHARING = {
    "OMP_WAIT_POLICY": "PASSIVE",
    "OPENBLAS_THREAD_TIMEOUT": "4",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
}


class LostError(FedloomError):
    """The process ended during the call."""


class Process(ABC):
    @abstractmethod
    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]: ...

    @abstractmethod
    def result(self, future: Future[Any]) -> Any:
        """Or the function's own exception, or a `LostError`."""

    @abstractmethod
    def kill(self) -> None: ...


class Processes:
    """No more than were asked for. They last until `close`."""

    def __init__(self, asked: int | Ray) -> None:
        self._asked, self._all = asked, list[Process]()
        self._start: Callable[[], Process] = _Local

    def started(self, wanted: int, *, gpus: int) -> list[Process]:
        """`gpus` is what each actor reserves."""
        if isinstance(asked := self._asked, Ray):
            require("ray", "ray")
            from fedloom.training.cluster import connection

            connection.join(asked.address)
            self._start, asked = partial(_Actor, asked.cores, gpus), connection.count_actors(asked, gpus)
        while len(self._all) < min(wanted, asked):
            self._all.append(self._start())
        return list(self._all)

    def replaced(self, lost: Process) -> Process:
        lost.kill()
        self._all[self._all.index(lost)] = new = self._start()
        return new

    def close(self) -> None:
        while self._all:
            self._all.pop().kill()


class _Local(Process):
    """Unlike multiprocessing's, loky's processes do not run the user's script again, and work from a notebook."""

    def __init__(self) -> None:
        import loky

        # loky takes memory that grows for a leak, and would replace the process with one that knows nothing.
        env = _SHARING | {"LOKY_MAX_MEMORY_LEAK_SIZE": "1e18"}
        # It is ended by killing, and so cannot remove its own temporary files.
        self._scratch = TemporaryDirectory(prefix="fedloom-", ignore_cleanup_errors=True)
        env["TMPDIR"] = self._scratch.name
        self._pool = loky.ProcessPoolExecutor(1, initializer=_end_with, initargs=(os.getpid(),), env=env)

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        future: Future[Any] = Future()
        try:
            future = self._pool.submit(function, *arguments)
        except BrokenExecutor as error:  # It died while it was idle.
            future.set_exception(error)
        return future

    def result(self, future: Future[Any]) -> Any:
        try:
            return future.result()
        except BrokenExecutor as error:
            raise LostError(str(error)) from error

    def kill(self) -> None:
        self._pool.shutdown(kill_workers=True)
        self._scratch.cleanup()


def _end_with(parent: int) -> None:
    """If the user's process is killed, its workers must not go on holding their runs' folders."""
    import psutil

    def watch() -> None:
        with suppress(psutil.Error):
            process = psutil.Process(parent)
            while process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


class _Caller:
    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(*arguments)


class _Actor(Process):
    def __init__(self, cores: int, gpus: int) -> None:
        import ray

        # Ray would set it to `cores`, and rounding depends on it.
        threads = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(usable_cores()))}
        kind = ray.remote(
            num_cpus=cores,
            num_gpus=gpus,
            scheduling_strategy="SPREAD",
            runtime_env={"env_vars": _SHARING | threads},
        )
        self._ray, self._actor = ray, kind(_Caller).remote()
        self._greeting = self._actor.call.remote(int)

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        if not self._ray.wait([self._greeting], timeout=SECONDS_FOR_ROOM)[0]:
            raise FedloomError(
                f"A Ray actor could not start in {SECONDS_FOR_ROOM} s: the cluster's CPUs are taken, or its "
                "machines are gone. Run the study again, with fewer actors."
            )
        future: Future[Any] = self._actor.call.remote(function, *arguments).future()
        return future

    def result(self, future: Future[Any]) -> Any:
        errors = self._ray.exceptions
        try:
            return future.result()
        except errors.RayTaskError as error:
            raise error.cause from error
        except errors.RayError as error:
            raise LostError(str(error)) from error

    def kill(self) -> None:
        self._ray.kill(self._actor)
