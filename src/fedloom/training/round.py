"""One round, as in McMahan et al. (2017): sample, broadcast, train, aggregate, update. Every algorithm takes it."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, groupby
from typing import Any

import numpy as np

from fedloom import seeds
from fedloom.aggregate import Aggregator, Turn
from fedloom.aggregate.privacy import check_budget
from fedloom.algorithms import Algorithm, Turnout
from fedloom.algorithms.layers import is_count
from fedloom.errors import warn
from fedloom.privacy.dpsgd import Spending
from fedloom.secret import Secrets
from fedloom.training.client import Assignment, blank_reply
from fedloom.training.cohorts import Participant, Sample
from fedloom.training.executor import Executor
from fedloom.training.outputs import ClientOutput, Subtotal, Summary
from fedloom.training.private import PrivateTraining
from fedloom.training.reporting import Reporting, check_form, pair
from fedloom.training.state import State, as_weights, protected
from fedloom.training.statistics import STATISTICS
from fedloom.training.traffic import broadcast_bytes


def run_round(
    state: State,
    algorithm: Algorithm,
    sample: Sample,
    executor: Executor,
    secrets: Secrets | None,
    private: PrivateTraining | None = None,
) -> tuple[State, dict[str, Any], dict[str, Spending]]:
    """The next state, the round's metrics, and under DP-SGD what each of the sampled clients spent."""
    round, server, aggregator = state.round, algorithm.server, algorithm.aggregator
    engine, seed = executor.loader.binding.engine, executor.loader.seed
    check_budget(aggregator, state.aggregator, sample.cohort, round, 1)  # Privacy's, for one more round.

    # Broadcast the weights, and whatever else the server rule sends.
    assignment = assigned(state, algorithm)._replace(private=private)

    # What the aggregator is told. Privacy adds its noise to a blank reply if no client comes.
    blank = partial(blank_reply, executor.loader, algorithm, assignment)
    turn = Turn(seed, round, state.aggregator, sample.cohort, blank)

    # Train the clients (executor.py, then client.py), each only as `fold` asks for its reply.
    summary = Summary(engine, state.memory, sample)
    outputs = chain.from_iterable(
        executor.client_updates(algorithm, *group, state.memory, turn)
        for group in _by_broadcast(algorithm, assignment, sample, engine.parameters)
    )
    total = fold(outputs, aggregator, turn, summary.add)
    with Reporting(round):
        turn = turn._replace(secrets=secrets)
        aggregate = aggregator.finish(total, turn) if summary.client_weights else aggregator.idle(turn)
    summary.warn_if_empty(round, noised=aggregate is not None)
    shared, channels = algorithm.client.shared(state.weights), aggregate.channels if aggregate else {}
    down = broadcast_bytes(assignment.broadcast, shared, engine.parameters, channels)
    if aggregate is None:
        return replace(state, round=round + 1), summary.metrics({}, down), summary.spending

    # Update the server's weights. Under privacy, it does not learn how many clients came.
    count, weight = len(summary.client_weights), sum(summary.client_weights)
    fixed = aggregate.denominator
    draws = seeds.integer(seed, "server rule", round)
    turnout = Turnout(round, fixed or count, fixed or weight, sample.cohort.population, draws)
    with Reporting(round):
        updated = server.apply(protected(state.weights), protected(state.server), aggregate.channels, turnout)
        weights, server_state = pair(updated, server.apply, "weights, state")
        weights = as_weights(weights, state.weights, "server rule's result")
    moving = aggregate.channels.get("update") or weights
    if all(np.array_equal(weights[name], state.weights[name]) for name in moving):
        warn(
            "A round changed none of the model's parameters. Look for a learning rate of 0 or a tiny one, "
            "and for a loss that has no gradient."
        )
    memory = state.memory.updated(summary.memories)
    metrics = summary.metrics(aggregate.metrics, down)
    return State(round + 1, weights, server_state, aggregate.state, memory), metrics, summary.spending


def assigned(state: State, algorithm: Algorithm) -> Assignment:
    with Reporting(state.round):
        broadcast = algorithm.server.broadcast(protected(state.weights), protected(state.server))
    if algorithm.client.has_statistics:
        broadcast = broadcast | {STATISTICS: state.server[STATISTICS]}
    return Assignment(state.round, broadcast, algorithm.client_optimizer.extras(state.round))


def _by_broadcast(
    algorithm: Algorithm, now: Assignment, sample: Sample, parameters: Sequence[str]
) -> Iterator[tuple[Assignment, Sample]]:
    """All at once; or under FedBuff, the clients of each earlier round with what they were sent then."""
    for _, alike in groupby(sorted(sample.present, key=_sent_in), _sent_in):
        present = list(alike)
        assignment = now
        if stale := present[0].stale:
            round, sent, discount = stale
            drift = {
                name: latest - sent[name]
                for name, latest in now.broadcast["weights"].items()
                if name not in parameters and latest is not sent[name] and not is_count(latest)
            }
            broadcast, extras = now.broadcast | {"weights": sent}, algorithm.client_optimizer.extras(round)
            assignment = Assignment(round, broadcast, extras, now.private, discount, drift)
        yield assignment, sample._replace(present=[each._replace(stale=None) for each in present])


def _sent_in(participant: Participant) -> float:
    return participant.stale[0] if participant.stale else math.inf


def fold(
    outputs: Iterable[ClientOutput | Subtotal],
    aggregator: Aggregator,
    turn: Turn,
    record: Callable[[ClientOutput | Subtotal], None],
) -> Any:
    """The aggregator's total. Outputs come in a fixed order, so it never depends on timing.

    A `Subtotal` is a total already. Under FedAvg the engine makes one for the whole cohort, and a cluster's worker
    makes one of its own clients by this function.
    """
    total, form = None, dict[str, Any]()
    for output in outputs:
        if isinstance(output, Subtotal):
            with Reporting(turn.round):
                total = output.total if total is None else aggregator.merge(total, output.total)
        elif output.reply is not None and output.weight:
            with Reporting(turn.round, output.client_id):
                check_form(output.reply, form)
                encoded = aggregator.encode(output.reply, output.memory["aggregator"], output.client_id, turn)
                message, kept = pair(encoded, aggregator.encode, "message, memory")
                total = aggregator.reduce(total, message)
            output = output._replace(reply=None, memory=output.memory | {"aggregator": kept})
        record(output)
    return total
