"""One round, top to bottom."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from fedloom import seeds
from fedloom.aggregate import Turn
from fedloom.algorithms import Algorithm, ClientResult, ClientStart
from fedloom.engines.engine import Batches, Engine, Job, Scores
from fedloom.errors import FedloomWarning
from fedloom.simulation.local import Work
from fedloom.simulation.state import State
from fedloom.simulation.tally import Measures, Tally, measure
from fedloom.trees import Nest, is_finite


@dataclass(frozen=True)
class _Client(Job):
    work: Work
    memory: Nest
    measures: list[Measures]


def run_round(
    state: State,
    cohort: Iterable[tuple[str, Work]],
    engine: Engine,
    algorithm: Algorithm,
    seed: int,
    workers: int,
) -> tuple[State, dict[str, Any]]:
    """Train the cohort and fold it in, in its own order, so that the result never depends on timing."""
    aggregator, turn = algorithm.aggregator, Turn(seed, state.round, state.aggregator)
    broadcast = algorithm.server.broadcast(state.weights, state.server)
    extras = algorithm.client_optimizer.extras(state.round)
    counts = {"processed": 0, "synthetic": 0, "steps": 0, "clients": 0}

    def record(measures: list[Measures], batches: Batches, scores: Sequence[Scores]) -> None:
        measures.append(measure(engine, batches.rows.targets, batches.order, batches.lengths, scores))

    def jobs() -> Iterator[_Client]:
        for client_id, work in cohort:
            counts["clients"] += 1
            if work.steps:
                memory, measures = state.memory.get(client_id, {}), list[Measures]()
                weights, more = algorithm.client.begin(broadcast, memory.get("client", {}))
                dropout = seeds.integer(seed, "dropout", state.round, client_id)
                keep = partial(record, measures)
                yield _Client(
                    client_id, weights, extras | more, dropout, work.batches, keep, work, memory, measures
                )

    total, tally, rejected, memories = None, Tally(engine), [], {}
    for client, (update, buffers) in engine.train(jobs(), algorithm.client_optimizer, workers):
        if not (is_finite(update) and is_finite(buffers)):
            rejected.append(client.client_id)
            continue
        work, start = client.work, ClientStart(client.weights, client.extras)
        weight = algorithm.weight(work.examples, work.processed)
        result = ClientResult(
            update, buffers, weight, work.steps, broadcast, client.memory.get("client", {}), start
        )
        reply, kept = algorithm.client.end(result)
        reply, encoded = aggregator.encode(reply, client.memory.get("aggregator", {}), client.client_id, turn)
        if weight:
            total = aggregator.reduce(total, reply)
        if kept or encoded or client.memory:
            memories[client.client_id] = {"client": kept, "aggregator": encoded}
        for measures in client.measures:
            tally.add(measures)
        for name in ("processed", "synthetic", "steps"):
            counts[name] += getattr(work, name)

    metrics = tally.result() | counts | {"rejected": rejected}
    if total is None:
        cause = "had a non-finite update: look for NaN in the data, or lower the learning rate"
        message = f"Round {state.round} left the model as it was. Every client was empty or {cause}."
        warnings.warn(message, FedloomWarning, stacklevel=3)
        return replace(state, round=state.round + 1), metrics

    aggregate = aggregator.finish(total, turn)
    weights, server = algorithm.server.apply(state.weights, state.server, aggregate.channels, state.round)
    memory = state.memory.updated(memories)
    return State(state.round + 1, weights, server, aggregate.state, memory), metrics | aggregate.metrics
