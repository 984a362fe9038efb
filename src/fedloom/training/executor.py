"""Runs a cohort's client updates on this process's threads."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from operator import mul
from typing import Any, Protocol

from fedloom.aggregate import Channel, Reply, Turn
from fedloom.aggregate.aggregator import map_arrays
from fedloom.algorithms import Algorithm
from fedloom.algorithms.rules import reply_of
from fedloom.engines.engine import Sum
from fedloom.engines.threads import ordered_map
from fedloom.training.batches import Loader
from fedloom.training.client import Assignment, ClientJob, DivergedError, LocalClient
from fedloom.training.cohorts import Sample
from fedloom.training.memory import Memory
from fedloom.training.outputs import ClientOutput, Subtotal
from fedloom.training.reporting import Reporting, as_reply, pair
from fedloom.training.state import protected
from fedloom.training.traffic import reply_bytes
from fedloom.trees import Tree, is_finite

Outputs = Iterator[ClientOutput | Subtotal]


class Executor(Protocol):
    @property
    def loader(self) -> Loader: ...

    def client_updates(
        self, algorithm: Algorithm, assignment: Assignment, sample: Sample, memory: Memory, turn: Turn
    ) -> Outputs:
        """An output for each client that has rows, in the cohort's order, and any subtotals of their replies."""


def is_summed(algorithm: Algorithm, assignment: Assignment, sample: Sample) -> bool:
    """Whether nothing looks at a single update, so that the engine can add them up."""
    return (
        algorithm.is_plain
        and not (assignment.private or assignment.drift)
        and assignment.discount == 1
        and all(each.visit.scale == 1 for each in sample.present)
    )


@dataclass(frozen=True)
class ThreadExecutor:
    """A client's update is `algorithm.client.update`. Two shortcuts let the engine train clients in groups."""

    loader: Loader
    workers: int

    def client_updates(
        self, algorithm: Algorithm, assignment: Assignment, sample: Sample, memory: Memory, turn: Turn
    ) -> Outputs:
        clients = (
            LocalClient(data, algorithm, assignment, memory.get(data.client_id, {}))
            for data in self.loader.read(sample, assignment.round, assignment.broadcast)
            if len(data.lengths)
        )
        if is_summed(algorithm, assignment, sample):  # FedAvg goes this way, and MOON takes the last line.
            return self._summed(algorithm, clients)
        if algorithm.client.trains_once and not assignment.private:
            return self._in_groups(algorithm, clients)
        workers = self.workers if self.loader.binding.engine.side_by_side else 1
        return ordered_map(partial(_update, algorithm), clients, workers)

    def _in_groups(self, algorithm: Algorithm, clients: Iterable[LocalClient]) -> Outputs:
        """For a rule that has only `begin` and `end`."""
        engine, end = self.loader.binding.engine, algorithm.client.end
        for job, change in engine.train(_jobs(algorithm, clients), algorithm.client_optimizer, self.workers):
            client = job.client
            if not change.is_finite():
                yield ClientOutput(client.id, client.weight, None)
                continue
            with Reporting(client.round, client.id):
                output = _output(client, end(client.result(job, change)), end, change.update)
            yield output

    def _summed(self, algorithm: Algorithm, clients: Iterable[LocalClient]) -> Outputs:
        """For the default rule under the mean, whose total is a reply that holds the weighted sums."""
        engine, sums, weight, count = self.loader.binding.engine, Sum(), 0.0, 0
        for job, finite in engine.train_summed(
            _jobs(algorithm, clients), algorithm.client_optimizer, self.workers, sums
        ):
            weight, count = weight + job.weight * finite, count + bool(job.weight and finite)
            yield ClientOutput(job.client_id, job.weight, job.client.metrics if finite else None)
        if sums.change and weight:
            total = reply_of(*sums.change, engine.initial_weights, weight)
            yield Subtotal(total, count * reply_bytes(total))


def _update(algorithm: Algorithm, client: LocalClient) -> ClientOutput:
    update = algorithm.client.update
    try:
        with Reporting(client.round, client.id):
            output = _output(client, update(client, protected(client.broadcast), client.memory), update)
    except DivergedError:
        output = ClientOutput(client.id, client.weight, None)
    return output._replace(spending=client.spending)


def _jobs(algorithm: Algorithm, clients: Iterable[LocalClient]) -> Iterator[ClientJob]:
    begin = algorithm.client.begin
    for client in clients:
        with Reporting(client.round, client.id):
            broadcast = client.broadcast if algorithm.is_plain else protected(client.broadcast)
            weights, extras = pair(begin(broadcast, client.memory), begin, "weights, extras")
        yield client.job(weights, extras)


def _output(client: LocalClient, returned: Any, method: Any, finite: Tree | None = None) -> ClientOutput:
    """What a rule's method returned, checked. `finite` is a value that is known to be so."""
    given, memory = pair(returned, method, "reply, memory")
    reply, scale = as_reply(given, method), client.data.visit.scale
    if scale != 1:
        reply, finite = map_arrays(partial(mul, scale), reply), None
    if client.discount != 1 or client.drift:
        reply, finite = _stale(reply, client.discount, client.drift or {}), None
    if not all(given[name].value is finite or is_finite(value) for name, (value, _) in reply.items()):
        return ClientOutput(client.id, client.weight, None)
    client.metrics.bytes_up = reply_bytes(reply) if client.weight else 0
    kept = {"client": memory, "aggregator": client.aggregator_memory}
    return ClientOutput(client.id, client.weight, client.metrics, reply, kept)


def _stale(reply: Reply, discount: float, drift: Tree) -> Reply:
    """Buffers are averaged, and not stepped. So their change is from the server's latest, and has no discount."""
    found = map_arrays(partial(mul, discount), reply)
    if "buffers" in reply:
        changes, weight = reply["buffers"]
        found["buffers"] = Channel({name: x + drift.get(name, 0) for name, x in changes.items()}, weight)
    return found
