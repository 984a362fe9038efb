"""Runs a cohort's client updates on a Ray cluster's workers."""

from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import ray

from fedloom.aggregate import Turn
from fedloom.algorithms import Algorithm
from fedloom.data.federation import Federation
from fedloom.engines.device import CPU, Device
from fedloom.engines.threads import autocast_settings
from fedloom.errors import SettingError, quoted
from fedloom.readers.memory import from_function
from fedloom.training.batches import Loader
from fedloom.training.client import Assignment
from fedloom.training.cluster import connection
from fedloom.training.cluster.balancing import balanced, cost_of, rows_of
from fedloom.training.cluster.frameworks import Frameworks
from fedloom.training.cluster.pool import Pool, pool_of
from fedloom.training.cluster.serialization import pack_parts, tied_to
from fedloom.training.cluster.settings import Ray, check_device
from fedloom.training.cluster.worker import Setup, Task, form_of
from fedloom.training.cohorts import Participant, Sample
from fedloom.training.executor import Outputs, is_summed
from fedloom.training.memory import Memory
from fedloom.training.outputs import ClientOutput
from fedloom.trees import Tree, count_bytes

_WAVE_BYTES = 2**29


class RayExecutor:
    """Ray is joined, and the actors are started, when they are first needed."""

    def __init__(
        self,
        asked: Ray,
        device: Device | None,
        clients: Federation | None,
        algorithm: Algorithm,
        loader: Loader,
    ) -> None:
        check_device(device)
        self.device, self._gpus = device or CPU, int(device == Device("gpu"))
        self.loader, self._asked, self._clients, self._algorithm = loader, asked, clients, algorithm
        self._resolved: Ray | None = None
        self._pool: Pool | None = None
        self._setup: Any = None

    def settings(self) -> Ray:
        """With the number of actors, which stays as it was first found, so that rounds can be repeated."""
        if self._resolved is None:
            connection.join(self._asked.address)
            self._resolved = replace(self._asked, actors=connection.count_actors(self._asked, self._gpus))
        return self._resolved

    def close(self) -> None:
        if self._pool is not None:
            self._pool.users.discard(self)
            if not self._pool.users:
                self._pool.close()
        self._pool = self._setup = None

    def client_updates(
        self, algorithm: Algorithm, assignment: Assignment, sample: Sample, memory: Memory, turn: Turn
    ) -> Outputs:
        if not sample.present:
            return
        pool, summed = self._opened(), is_summed(algorithm, assignment, sample)
        if isinstance(whole := assignment.broadcast.get("weights"), dict):
            held = self._untrained()
            weights = {name: None if x is held.get(name) else x for name, x in whole.items()}
            assignment = assignment._replace(broadcast=assignment.broadcast | {"weights": weights})
        message = assignment, turn._replace(blank=_no_blank), autocast_settings()
        sent = ray.put(pack_parts({"The server's broadcast": assignment.broadcast}, message))
        wanted = [user._setup.hex() for user in pool.users]
        # Where each client's own arrays travel, the cohort goes in pieces that fit in memory.
        travels = not summed and (len(memory) or not assignment.round or not algorithm.aggregator.merges)
        size = self._wave_size(pool) if travels else len(sample.present)
        for start in range(0, len(sample.present), size):
            wave = sample.present[start : start + size]
            tasks = list(self._tasks(sample._replace(present=wave), memory, pool.count))
            calls = [partial(_send, [self._setup], wanted, sent, task) for task in tasks]
            with pool.lock:
                answers = list(pool.map(calls, partial(_describe, tasks, assignment.round)))
            outputs: dict[str, ClientOutput] = {}
            for answer in answers:
                total, own = answer.open()
                outputs |= {output.client_id: output for output in own}
                if total is not None:
                    yield total
            yield from (outputs.pop(each.client_id) for each in wave if each.client_id in outputs)

    def _opened(self) -> Pool:
        if self._pool is None or self._pool.connection != connection.connection():
            self.close()
            setup = self._packed_setup()
            connection.join(self._asked.address)
            self._setup = ray.put((Frameworks.here(), setup))
            self._pool = pool_of(self.settings().actors or 1, self._asked.cores, self._gpus)
            self._pool.users.add(self)
        return self._pool

    def _packed_setup(self) -> Any:
        # What runs in this process stays in it. `replace` would have the client rule check the missing parts.
        algorithm, loader, engine = copy(self._algorithm), self.loader, self.loader.binding.engine
        vars(algorithm).update(
            server=None, aggregator=algorithm.aggregator if algorithm.aggregator.merges else None
        )
        parts = {
            f"The model's {name}": getattr(engine.model, name)
            for name in ("net", "loss", "metrics", "preprocess")
        }
        parts |= {f"The step {each.name}": each for each in loader.pipeline.steps}
        parts |= {f"The algorithm's {name}": part for name, part in vars(algorithm).items()}
        parts |= {"batch_size, epochs, steps or rate_scale": loader.schedules, "The clients": self._clients}
        setup = Setup(
            engine.model, self._clients, algorithm, loader.pipeline, loader.schedules, loader.seed,
            self.device, self._asked.cores, loader.first, form_of(engine.initial_weights), self._untrained(),
        )  # fmt: skip
        with tied_to(engine.model.net):
            return pack_parts(parts, setup)

    def _untrained(self) -> Tree:
        engine = self.loader.binding.engine
        return {name: x for name, x in engine.initial_weights.items() if name not in engine.parameters}

    def _wave_size(self, pool: Pool) -> int:
        each = self._algorithm.client.reply_bytes(count_bytes(self.loader.binding.engine.initial_weights))
        return max(pool.count * self._asked.cores, _WAVE_BYTES // max(1, each))

    def _tasks(self, sample: Sample, memory: Memory, actors: int) -> Iterator[Task]:
        source, schedules, given = sample.source, self.loader.schedules, None
        if isinstance(source, Federation):
            rows = [rows_of(source, each.client_id) for each in sample.present]
        else:
            given = {key: self.loader.ready_made(source[key], id) for key, id, *_ in sample.present}
            rows = list(map(len, given.values()))
        costs = [
            cost_of(count, schedules.of(each.client_id)) * each.visit.share
            for count, each in zip(rows, sample.present, strict=True)
        ]
        for positions in balanced(costs, actors):
            present = [sample.present[position] for position in positions]
            own = self._rows_to_send(source, present) if given is None else {k: given[k] for k, *_ in present}
            yield Task(present, {id: memory[id] for _, id, *_ in present if id in memory}, own)

    def _rows_to_send(self, source: Any, present: Sequence[Participant]) -> Mapping[Any, Any] | None:
        if source is self._clients:
            return None
        read = {each.client_id: source.peek(each.client_id) for each in present}
        for client in read.items():
            self.loader.meet(*client)
        return from_function(read, read.__getitem__)


def _send(setup: list[Any], wanted: list[str], message: Any, task: Task, actor: Any) -> Any:
    return actor.train.remote(setup, wanted, message, pack_parts({"A condition": task.present}, task))


def _describe(tasks: Sequence[Task], round: int, number: int) -> str:
    ids = [each.client_id for each in tasks[number].present]
    more = f" and {len(ids) - 5:,} more" if len(ids) > 5 else ""
    return f"round {round} of client{'s' * (len(ids) > 1)} {', '.join(map(quoted, ids[:5]))}{more}"


def _no_blank() -> NoReturn:
    raise SettingError("On a cluster, turn.blank() can be called only in an aggregator's finish and idle.")
