"""One round, top to bottom."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import mul
from typing import Any

from fedloom import seeds
from fedloom.aggregate.aggregator import Turn, map_arrays
from fedloom.algorithms import Algorithm, ClientResult, ClientStart, Turnout
from fedloom.engines.engine import Batches, Engine, Job, Scores
from fedloom.errors import warn
from fedloom.simulation.blame import call, check_reply, pair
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
    turn: Turn,
    engine: Engine,
    algorithm: Algorithm,
    workers: int,
) -> tuple[State, dict[str, Any]]:
    """Train the cohort and fold it in, in its own order, so that the result never depends on timing."""
    rule, aggregator, round = algorithm.client, algorithm.aggregator, state.round
    broadcast = call(round, None, algorithm.server.broadcast, state.weights, state.server)
    extras = algorithm.client_optimizer.extras(round)
    counts = {"processed": 0, "synthetic": 0, "steps": 0, "clients": 0}

    def record(measures: list[Measures], batches: Batches, scores: Sequence[Scores]) -> None:
        measures.append(measure(engine, batches.rows.targets, batches.order, batches.lengths, scores))

    def jobs() -> Iterator[_Client]:
        for who, work in cohort:
            counts["clients"] += 1
            if work.steps:
                memory, measures = state.memory.get(who, {}), list[Measures]()
                weights, more = pair(round, who, rule.begin, broadcast, memory.get("client", {}))
                own = extras | {"learning_rate": extras["learning_rate"] * work.rate_scale} | more
                seed, keep = seeds.integer(turn.seed, "dropout", round, who), partial(record, measures)
                yield _Client(who, weights, own, seed, work.batches, keep, work, memory, measures)

    total, tally, rejected, memories, votes = None, Tally(engine), [], {}, []
    for client, (update, buffers) in engine.train(jobs(), algorithm.client_optimizer, workers):
        who, work, memory = client.client_id, client.work, client.memory
        if not (is_finite(update) and is_finite(buffers)):
            rejected.append(who)
            continue
        weight = algorithm.weight(work.examples, work.processed)
        start = ClientStart(client.weights, client.extras)
        result = ClientResult(update, buffers, weight, work.steps, broadcast, memory.get("client", {}), start)
        reply, kept = pair(round, who, rule.end, result)
        check_reply(round, who, rule.end, reply)
        if work.update_scale != 1:
            reply = map_arrays(partial(mul, work.update_scale), reply)
        if not all(value is update or is_finite(value) for value, _ in reply.values()):
            rejected.append(who)
            continue
        encoded = memory.get("aggregator", {})
        if weight:
            message, encoded = pair(round, who, aggregator.encode, reply, encoded, who, turn)
            total = call(round, who, aggregator.reduce, total, message)
            votes.append(weight)
        if kept or encoded or memory:
            memories[who] = state.memory.keep({"client": kept, "aggregator": encoded})
        for measures in client.measures:
            tally.add(measures)
        for name in ("processed", "synthetic", "steps"):
            counts[name] += getattr(work, name)

    metrics = tally.result() | counts | {"rejected": rejected}
    aggregate = call(round, None, aggregator.finish, total, turn) if votes else aggregator.idle(turn)
    if not votes and (aggregate is None or rejected):
        _warn_of_no_update(round, moved=aggregate is not None, anyone=bool(counts["clients"]))
    if aggregate is None:
        return replace(state, round=round + 1), metrics

    fixed, channels = aggregate.denominator, aggregate.channels
    turnout = Turnout(round, fixed or len(votes), fixed or sum(votes), turn.cohort.population)
    weights, server = pair(
        round, None, algorithm.server.apply, state.weights, state.server, channels, turnout
    )
    state = State(round + 1, weights, server, aggregate.state, state.memory.updated(memories))
    return state, metrics | aggregate.metrics


def _warn_of_no_update(round: int, *, moved: bool, anyone: bool) -> None:
    outcome = "added only noise to the model" if moved else "left the model as it was"
    cause = "Every client was empty or had a non-finite update: look for NaN in the data, or lower the learning rate"
    message = f"Round {round} {outcome}. {cause if anyone else 'No client took part'}."
    warn(message)
