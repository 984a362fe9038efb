"""FedLC: a client's rare classes need a wider margin."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fedloom import ops
from fedloom.aggregate import Reply
from fedloom.algorithms.algorithm import Algorithm, Weighting
from fedloom.algorithms.averaging import AnyAggregator, fedavg
from fedloom.algorithms.client import Client
from fedloom.algorithms.rules import PLAIN, ClientRule
from fedloom.errors import real_number
from fedloom.optim import Optimizer
from fedloom.trees import Nest


def fedlc(
    client_optimizer: Optimizer,
    server_optimizer: Optimizer = PLAIN,
    *,
    tau: float = 1.0,
    aggregator: AnyAggregator = None,
    weighting: Weighting = "examples",
) -> Algorithm:
    """FedLC (Zhang et al., 2022): the loss is taken of `logit_c - tau * n_c ** -0.25`. Prediction uses plain logits.

    `n_c` is the client's own count of the class, or 1e-8 if it has none.

    It needs a classifier with one output.
    """
    objective = LcObjective(real_number("tau", tau))
    base = fedavg(
        client_optimizer, server_optimizer, aggregator=aggregator, weighting=weighting, objective=objective
    )
    return replace(base, client=LcClient())


@dataclass(frozen=True)
class LcObjective:
    tau: float

    def __call__(self, net: Any, batch: Any, local: Any) -> Any:
        outputs = net(*batch.inputs)
        logits = net.logits(outputs)
        logits = logits - self.tau * ops.floats(local.extras["counts"], logits) ** -0.25
        return net.loss(net.from_logits(logits, like=outputs), batch.labels)


@dataclass(frozen=True)
class LcClient(ClientRule):
    def update(self, client: Client, broadcast: Nest, memory: Nest) -> tuple[Reply, Nest]:
        return self.end(
            client.train(broadcast["weights"], {"counts": np.maximum(client.class_counts(), 1e-8)})
        )
