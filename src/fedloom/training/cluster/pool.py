"""Long-lived actors, and what happens when one is lost."""

import threading
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from fedloom.errors import FedloomError, warn
from fedloom.training.cluster.connection import connection
from fedloom.training.cluster.settings import SECONDS_FOR_ROOM
from fedloom.training.cluster.worker import Worker

_ATTEMPTS = 3

_pools: "weakref.WeakValueDictionary[object, Pool]" = weakref.WeakValueDictionary()


def pool_of(count: int, cores: int, gpus: int) -> "Pool":
    """Simulations that ask for the same share their actors, or the second would wait for the first one's CPUs."""
    key = connection(), count, cores, gpus
    return _pools.get(key) or _pools.setdefault(key, Pool(count, cores, gpus))


class Pool:
    """Any actor can take any task, so a task that is lost with one is given to the next that is free."""

    def __init__(self, count: int, cores: int, gpus: int) -> None:
        self.count, self.connection = count, connection()
        self.users: weakref.WeakSet[Any] = weakref.WeakSet()
        self.lock = threading.Lock()
        """Held for a round, since its users may be on different threads."""
        self._kind = ray.remote(num_cpus=cores, num_gpus=gpus, scheduling_strategy="SPREAD")(Worker)
        self._actors: list[Any] = []
        self._unproven: dict[Any, Any] = {}
        """By the reply that shows it to be alive: each actor that is starting, or waiting for room."""
        weakref.finalize(self, _end, self._actors, self.connection).atexit = False

    def close(self) -> None:
        _end(self._actors, self.connection)
        self._unproven.clear()

    def map(self, tasks: Sequence[Callable[[Any], Any]], describe: Callable[[int], str]) -> Iterator[Any]:
        """One result for each task, in order. A task calls a method of the actor that it is given."""
        self._fill()
        idle = deque(actor for actor in self._actors if actor not in self._unproven.values())
        waiting, losses = deque(range(len(tasks))), Counter[int]()
        running: dict[Any, tuple[Any, int]] = {}
        done: dict[int, Any] = {}
        for wanted in range(len(tasks)):
            while wanted not in done:
                while waiting and idle:
                    actor, task = idle.popleft(), waiting.popleft()
                    running[tasks[task](actor)] = actor, task
                reply = self._next_reply(list(running))
                actor, number = running.pop(reply, None) or (self._unproven.pop(reply), None)
                try:
                    result = ray.get(reply)
                except RayTaskError:
                    raise
                except RayError as error:
                    self._drop(actor)
                    if number is None:
                        self._not_started(error)
                        continue
                    losses[number] += 1
                    _report_loss(describe(number), losses[number], error)
                    waiting.appendleft(number)
                    # Others may have gone with it, and must not count against the task.
                    while idle:
                        self._prove(idle.pop())
                    self._fill()
                else:
                    idle.append(actor)
                    if number is not None:
                        done[number] = result
            yield done.pop(wanted)

    def _next_reply(self, running: list[Any]) -> Any:
        ready, _ = ray.wait([*running, *self._unproven], timeout=None if running else SECONDS_FOR_ROOM)
        if not ready:
            raise FedloomError(
                f"No Ray actor could start in {SECONDS_FOR_ROOM} s: the cluster's CPUs are taken, or its machines "
                "are gone. If a simulation with other workers= is still alive, call its close()."
            )
        return ready[0]

    def _fill(self) -> None:
        while len(self._actors) < self.count:
            self._actors.append(self._kind.remote())
            self._prove(self._actors[-1])

    def _prove(self, actor: Any) -> None:
        self._unproven[actor.greet.remote()] = actor

    def _drop(self, actor: Any) -> None:
        self._actors.remove(actor)
        ray.kill(actor)

    def _not_started(self, error: Exception) -> None:
        fix = "Every machine needs the same versions of Python, Ray and fedloom."
        if not self._actors:
            raise FedloomError(f"No Ray actor could start. {fix}") from error
        warn(f"A Ray actor did not answer, and the round goes on without it. {fix} Ray says: {error}")


def _report_loss(what: str, times: int, error: Exception) -> None:
    if times == _ATTEMPTS:
        raise FedloomError(
            f"{times} Ray workers in a row were lost with {what}. One of those clients may run out of memory, or "
            "crash the process: try them with workers=1."
        ) from error
    warn(f"A Ray worker was lost with {what}, which will be trained again ({type(error).__name__}).")


def _end(actors: list[Any], made_in: str) -> None:
    if connection() == made_in:
        for actor in actors:
            ray.kill(actor)
    actors.clear()
