"""FedBuff (Nguyen et al., 2022)."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from fedloom.algorithms.algorithm import Algorithm, Weighting
from fedloom.algorithms.averaging import AnyAggregator, fedavg
from fedloom.algorithms.rules import PLAIN
from fedloom.optim import Optimizer


def fedbuff(
    client_optimizer: Optimizer,
    server_optimizer: Optimizer = PLAIN,
    *,
    buffer: int = 10,
    staleness: float | Callable[[int], float] = 0.5,
    aggregator: AnyAggregator = None,
    weighting: Weighting = "uniform",
    objective: Callable[..., Any] | None = None,
) -> Algorithm:
    """FedBuff (Nguyen et al., 2022): the server steps whenever `buffer` updates have arrived, and waits for no one.

    `clients_per_round` clients train at once, by the simulation's `clock`, and a round is one step of the server.
    An update is against the weights that its client was sent. If the server has taken `t` steps since, it is
    multiplied by `(1 + t) ** -staleness`, or by `staleness(t)`. The metrics gain `staleness`, the mean of `t`, and
    `max_staleness`.

    No client gets the same weights twice, so the server steps with fewer updates if no more can come. Batch
    statistics are averaged as they stand. It refuses client-level privacy, and any sampler but `Uniform`.
    """
    plain = fedavg(
        client_optimizer, server_optimizer, aggregator=aggregator, weighting=weighting, objective=objective
    )
    return replace(plain, buffer=buffer, staleness=staleness)
