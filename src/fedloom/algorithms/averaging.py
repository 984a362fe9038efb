"""Federated averaging."""

from fedloom.aggregate import Aggregator, Mean
from fedloom.algorithms.algorithm import Algorithm, ClientRule, ServerRule, Weighting
from fedloom.optim import SGD, Optimizer

PLAIN = SGD(1.0)


def fedavg(
    client_optimizer: Optimizer,
    server_optimizer: Optimizer = PLAIN,
    *,
    aggregator: Aggregator | None = None,
    weighting: Weighting = "examples",
) -> Algorithm:
    """FedAvg (McMahan et al., 2017), with the server optimizer of Reddi et al. (2021).

    Each client trains from the server's weights with a fresh `client_optimizer`. The weighted mean of
    start minus end is the gradient for `server_optimizer`, which keeps its state from round to round.
    """
    return Algorithm(
        client_optimizer, ClientRule(), aggregator or Mean(), ServerRule(server_optimizer), weighting
    )
