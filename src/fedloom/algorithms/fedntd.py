"""FedNTD: clients keep what the global model knows of the classes that a row is not."""

from dataclasses import dataclass
from typing import Any

from fedloom import ops
from fedloom.algorithms.algorithm import Algorithm, Weighting
from fedloom.algorithms.averaging import AnyAggregator, fedavg
from fedloom.algorithms.rules import PLAIN
from fedloom.errors import real_number
from fedloom.optim import Optimizer


def fedntd(
    client_optimizer: Optimizer,
    server_optimizer: Optimizer = PLAIN,
    *,
    beta: float = 1.0,
    tau: float = 1.0,
    aggregator: AnyAggregator = None,
    weighting: Weighting = "examples",
) -> Algorithm:
    """FedNTD (Lee et al., 2022): the loss gains `beta * tau**2 * KL(q_global || q)`.

    Each `q` is the softmax of `logits / tau` over all classes but the true one, which for a soft label is its
    likeliest. With two classes it is FedAvg.

    It needs a classifier with one output.
    """
    objective = NtdObjective(real_number("beta", beta), real_number("tau", tau, ends="()"))
    return fedavg(
        client_optimizer, server_optimizer, aggregator=aggregator, weighting=weighting, objective=objective
    )


@dataclass(frozen=True)
class NtdObjective:
    beta: float
    tau: float

    def __call__(self, net: Any, batch: Any, local: Any) -> Any:
        outputs = net(*batch.inputs)
        shares = net.distribution(batch.labels, like=outputs)
        is_true = ops.one_hot(ops.argmax(shares), shares.shape[-1]) > 0
        own, teacher = (
            ops.log_softmax(ops.where(is_true, -1e30, net.logits(each) / self.tau))
            for each in (outputs, net(*batch.inputs, weights=local.start))
        )
        divergence = ops.sum(ops.exp(teacher) * (teacher - own), -1)
        # A label that is ignored has no shares.
        mean = ops.sum(divergence * ops.sum(shares, -1)) / ops.maximum(ops.sum(shares), 1)
        return net.loss(outputs, batch.labels) + self.beta * self.tau**2 * mean
