"""q-FFL: the clients that the model serves worst count the most."""

from dataclasses import dataclass, replace

import numpy as np

from fedloom import ops
from fedloom.aggregate import Channel, Reply
from fedloom.algorithms.algorithm import Algorithm, Weighting
from fedloom.algorithms.averaging import AnyAggregator, fedavg
from fedloom.algorithms.client import Client
from fedloom.algorithms.rules import PLAIN, ClientRule
from fedloom.errors import ModelError, SettingError, real_number
from fedloom.optim import Optimizer
from fedloom.trees import Nest


def qffl(
    client_optimizer: Optimizer,
    server_optimizer: Optimizer = PLAIN,
    *,
    q: float = 1.0,
    aggregator: AnyAggregator = None,
    weighting: Weighting = "uniform",
) -> Algorithm:
    """q-FedAvg (Li et al., 2020): `w -= sum(F**q * g) / sum(q * F**(q - 1) * |g|**2 + F**q / rate)`.

    `F` is a client's loss before it trains, and `g` is its `update / rate`. The paper draws clients in proportion
    to their rows, as `fl.sampling.Weighted()` does.

    It needs a loss that is never negative, and the mean as its aggregator, with or without compression.
    """
    base = fedavg(client_optimizer, server_optimizer, aggregator=aggregator, weighting=weighting)
    return replace(base, client=FairClient(real_number("q", q)))


@dataclass(frozen=True)
class FairClient(ClientRule):
    q: float

    def check(self, algorithm: Algorithm) -> None:
        if not algorithm.aggregator.is_mean:
            raise SettingError(
                f"q-FFL cannot use {type(algorithm.aggregator).__name__}: it needs the mean that the clients' "
                "losses weight, and privacy and robust aggregators count all clients alike. Use Mean, with "
                "compression if you like."
            )

    def update(self, client: Client, broadcast: Nest, memory: Nest) -> tuple[Reply, Nest]:
        result = client.train(broadcast["weights"])
        if not 0 < (loss := client.loss(broadcast["weights"]) + 1e-10) < np.inf:
            raise ModelError(
                f"q-FFL weights a client by a power of its loss, which is {loss:g}. Use a loss that is finite "
                "and never negative."
            )
        rate = result.start.extras["learning_rate"] or 1.0
        # The quotient of the two sums is a weighted mean. A power of a loss needs the range of float64.
        damping = 1 + self.q * ops.norm(result.update) ** 2 / (loss * rate)
        update = {name: d.astype(np.float64) / damping for name, d in result.update.items()}
        # The factor 1 / rate cancels. Under `rate_scale` it would hand the round to the slowest client.
        weight = result.weight * loss**self.q * damping
        return self.end(result)[0] | {"update": Channel(update, weight)}, memory
