"""One round, top to bottom: `train_cohort`, then `finish_round`."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from operator import mul
from typing import Any

from fedloom import seeds
from fedloom.aggregate.aggregator import Turn, map_arrays
from fedloom.algorithms import Algorithm, ClientResult, ClientStart, Turnout
from fedloom.engines.engine import Change, Engine, Sum
from fedloom.errors import warn
from fedloom.simulation.blame import call, check_reply, pair
from fedloom.simulation.fold import Client, Fold, Recorder
from fedloom.simulation.local import Work
from fedloom.simulation.state import State
from fedloom.simulation.tally import Tally
from fedloom.trees import is_finite


def train_cohort(
    state: State,
    cohort: Iterable[tuple[str, Work]],
    turn: Turn,
    engine: Engine,
    algorithm: Algorithm,
    workers: int,
    *,
    plain: bool,
) -> Fold:
    """Train the clients and fold them in, in their own order, so that the result never depends on timing.

    In a `plain` round nothing looks at a single update, so the engine adds them up without handing them over.
    """
    rule, aggregator, optimizer = algorithm.client, algorithm.aggregator, algorithm.client_optimizer
    round, fold = state.round, Fold(Tally(engine))
    broadcast = call(round, None, algorithm.server.broadcast, state.weights, state.server)
    extras = optimizer.extras(round)

    def clients() -> Iterator[Client]:
        for who, work in cohort:
            fold.counts["clients"] += 1
            if work.steps:
                memory = state.memory.get(who, {})
                weights, more = pair(round, who, rule.begin, broadcast, memory.get("client", {}))
                own = extras | {"learning_rate": extras["learning_rate"] * work.rate_scale} | more
                seed, vote = (
                    seeds.integer(turn.seed, "dropout", round, who),
                    algorithm.weight(work.examples, work.processed),
                )
                yield Client(who, weights, own, seed, work.batches, Recorder(engine), work, memory, vote=vote)

    def send(client: Client, change: Change) -> bool:
        """Hand the aggregator the client's reply, if it is finite."""
        who, work, memory = client.client_id, client.work, client.memory
        start = ClientStart(client.weights, client.extras)
        result = ClientResult(*change, client.vote, work.steps, broadcast, memory.get("client", {}), start)
        reply, kept = pair(round, who, rule.end, result)
        check_reply(round, who, rule.end, reply)
        if work.update_scale != 1:
            reply = map_arrays(partial(mul, work.update_scale), reply)
        if not all(value is change.update or is_finite(value) for value, _ in reply.values()):
            return False
        encoded = memory.get("aggregator", {})
        if client.vote:
            message, encoded = pair(round, who, aggregator.encode, reply, encoded, who, turn)
            fold.total = call(round, who, aggregator.reduce, fold.total, message)
        if kept or encoded or memory:
            fold.memories[who] = state.memory.keep({"client": kept, "aggregator": encoded})
        return True

    summed = Sum()
    if plain:
        outcomes = engine.train_summed(clients(), optimizer, workers, summed)
    else:
        trained = engine.train(clients(), optimizer, workers)
        outcomes = ((client, change.is_finite() and send(client, change)) for client, change in trained)
    for client, counts in outcomes:
        if counts:
            fold.accept(client)
        else:
            fold.rejected.append(client.client_id)
    if summed.change and fold.votes:
        # The mean's running total is a reply that holds the sums.
        start = ClientStart(state.weights, extras)
        fold.total, _ = rule.end(ClientResult(*summed.change, sum(fold.votes), 0, broadcast, {}, start))
    return fold


def finish_round(state: State, fold: Fold, turn: Turn, algorithm: Algorithm) -> tuple[State, dict[str, Any]]:
    """Aggregate, and let the server take its step."""
    round, aggregator, votes = state.round, algorithm.aggregator, fold.votes
    aggregate = call(round, None, aggregator.finish, fold.total, turn) if votes else aggregator.idle(turn)
    if not votes and (aggregate is None or fold.rejected):
        _warn_of_no_update(round, moved=aggregate is not None, anyone=bool(fold.counts["clients"]))
    if aggregate is None:
        return replace(state, round=round + 1), fold.metrics()

    fixed, channels = aggregate.denominator, aggregate.channels
    turnout = Turnout(round, fixed or len(votes), fixed or sum(votes), turn.cohort.population)
    weights, server = pair(
        round, None, algorithm.server.apply, state.weights, state.server, channels, turnout
    )
    state = State(round + 1, weights, server, aggregate.state, state.memory.updated(fold.memories))
    return state, fold.metrics() | aggregate.metrics


def _warn_of_no_update(round: int, *, moved: bool, anyone: bool) -> None:
    outcome = "added only noise to the model" if moved else "left the model as it was"
    cause = "Every client was empty or had a non-finite update: look for NaN in the data, or lower the learning rate"
    message = f"Round {round} {outcome}. {cause if anyone else 'No client took part'}."
    warn(message)
