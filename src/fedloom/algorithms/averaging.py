"""Federated averaging, and the algorithms that differ from it only in an optimizer."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from fedloom.aggregate import Aggregator, Mean
from fedloom.aggregate.function import Combine, as_aggregator
from fedloom.algorithms.algorithm import Algorithm, Weighting
from fedloom.algorithms.rules import PLAIN, ClientRule, ServerRule
from fedloom.errors import SettingError
from fedloom.optim import SGD, Adagrad, Adam, Optimizer, Proximal, Yogi
from fedloom.optim.optimizer import LearningRate, check_optimizer, refuse_counting
from fedloom.trees import leaves

AnyAggregator: TypeAlias = Aggregator | Combine | None
"""An aggregator, a function `(updates, weights) -> update`, or None for the mean."""


def fedavg(
    client_optimizer: Optimizer,
    server_optimizer: Optimizer = PLAIN,
    *,
    aggregator: AnyAggregator = None,
    weighting: Weighting = "examples",
    objective: Callable[..., Any] | None = None,
) -> Algorithm:
    """FedAvg (McMahan et al., 2017), with the server optimizer of Reddi et al. (2021).

    Each client trains from the server's weights with a fresh `client_optimizer`. The weighted mean of
    start minus end is the gradient for `server_optimizer`, which keeps its state from round to round.
    With `objective(net, batch, local)`, a client's steps minimise that in place of the model's loss.
    """
    aggregator = Mean() if aggregator is None else as_aggregator("aggregator", aggregator)
    server = ServerRule(server_optimizer)
    return Algorithm(client_optimizer, ClientRule(), aggregator, server, weighting, objective=objective)


def fedprox(
    client_optimizer: Optimizer,
    server_optimizer: Optimizer = PLAIN,
    *,
    mu: float,
    aggregator: AnyAggregator = None,
    weighting: Weighting = "examples",
) -> Algorithm:
    """FedProx (Li et al., 2020): FedAvg on each client's loss plus `mu / 2 * |w - w_server|**2`."""
    check_optimizer("client_optimizer", client_optimizer)
    return fedavg(
        Proximal(client_optimizer, mu), server_optimizer, aggregator=aggregator, weighting=weighting
    )


def fedsgd(
    client_optimizer: Optimizer,
    server_optimizer: Optimizer = PLAIN,
    *,
    aggregator: AnyAggregator = None,
    weighting: Weighting = "examples",
) -> Algorithm:
    """FedSGD (McMahan et al., 2017): each client takes one step on all its rows, whatever the batch size.

    That is gradient descent on the pooled rows. With `SGD(1.0)` on the clients, `server_optimizer` gets the
    pooled gradient itself.
    """
    algorithm = fedavg(client_optimizer, server_optimizer, aggregator=aggregator, weighting=weighting)
    refuse_counting(client_optimizer, "FedSGD's, which takes one")
    if _keeps_state(client_optimizer):
        raise SettingError(
            f"A FedSGD client takes one step, so {client_optimizer} would never build up its state. "
            "Put it on the server: fedsgd(fl.optim.SGD(1.0), optimizer)."
        )
    return replace(algorithm, full_batch=True)


def fedavgm(
    client_optimizer: Optimizer,
    server_learning_rate: LearningRate = 1.0,
    *,
    momentum: float = 0.9,
    aggregator: AnyAggregator = None,
    weighting: Weighting = "examples",
) -> Algorithm:
    """FedAvgM (Hsu et al., 2019): on the server, `v = momentum * v + update`, then `w -= rate * v`."""
    return fedavg(
        client_optimizer, SGD(server_learning_rate, momentum), aggregator=aggregator, weighting=weighting
    )


def fedadam(
    client_optimizer: Optimizer,
    server_learning_rate: LearningRate,
    *,
    aggregator: AnyAggregator = None,
    weighting: Weighting = "examples",
) -> Algorithm:
    """FedAdam (Reddi et al., 2021): FedAvg with `Adam(rate, 0.9, 0.99, epsilon=1e-3)` on the server.

    That includes Adam's bias correction. For other settings, pass the optimizer to `fedavg`.
    """
    server = Adam(server_learning_rate, 0.9, 0.99, epsilon=1e-3)
    return fedavg(client_optimizer, server, aggregator=aggregator, weighting=weighting)


def fedyogi(
    client_optimizer: Optimizer,
    server_learning_rate: LearningRate,
    *,
    aggregator: AnyAggregator = None,
    weighting: Weighting = "examples",
) -> Algorithm:
    """FedYogi (Reddi et al., 2021): FedAvg with `Yogi(rate, 0.9, 0.99, epsilon=1e-3)` on the server."""
    server = Yogi(server_learning_rate, 0.9, 0.99, epsilon=1e-3)
    return fedavg(client_optimizer, server, aggregator=aggregator, weighting=weighting)


def fedadagrad(
    client_optimizer: Optimizer,
    server_learning_rate: LearningRate,
    *,
    aggregator: AnyAggregator = None,
    weighting: Weighting = "examples",
) -> Algorithm:
    """FedAdagrad (Reddi et al., 2021): on the server, `v += update**2`, then `w -= rate * update / sqrt(v + 1e-6)`."""
    server = Adagrad(server_learning_rate, initial_accumulator=0.0, epsilon=1e-6)
    return fedavg(client_optimizer, server, aggregator=aggregator, weighting=weighting)


def _keeps_state(optimizer: Optimizer) -> bool:
    return bool(list(leaves(optimizer.init({"weight": np.zeros(1, np.float32)}))))
