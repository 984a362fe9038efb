"""Ditto: each client trains a model of its own beside the global one."""

from dataclasses import dataclass, replace
from typing import Any

from fedloom import ops
from fedloom.aggregate import Reply
from fedloom.algorithms.algorithm import Algorithm, Weighting
from fedloom.algorithms.averaging import AnyAggregator, fedavg
from fedloom.algorithms.client import Client
from fedloom.algorithms.initial import KeepInitial
from fedloom.algorithms.rules import PLAIN, ClientRule
from fedloom.errors import SettingError, real_number
from fedloom.optim import Optimizer
from fedloom.trees import Nest, Tree


def ditto(
    client_optimizer: Optimizer,
    server_optimizer: Optimizer = PLAIN,
    *,
    mu: float = 1.0,
    aggregator: AnyAggregator = None,
    weighting: Weighting = "examples",
) -> Algorithm:
    """Ditto (Li et al., 2021): FedAvg, and each client also trains its own `v` on `loss + mu / 2 * |v - w_server|**2`.

    `v` starts as the initial model, and is what the client is scored with. The training metrics are FedAvg's.

    A client that has not trained yet is scored with the server's model. It cannot go inside `personalize`.
    """
    base = fedavg(client_optimizer, aggregator=aggregator, weighting=weighting)
    return replace(base, client=DittoClient(real_number("mu", mu)), server=KeepInitial(server_optimizer))


@dataclass(frozen=True)
class DittoClient(ClientRule):
    mu: float

    def check(self, algorithm: Algorithm) -> None:
        if algorithm.client is not self and algorithm.client.is_personal:
            raise SettingError(
                "Under Ditto each client has a whole model of its own, so leave out personalize."
            )

    def update(self, client: Client, broadcast: Nest, memory: Nest) -> tuple[Reply, Nest]:
        result = client.train(broadcast["weights"])
        extras = {"server": {name: broadcast["weights"][name] for name in result.update}}
        start = self.weights_for(broadcast["initial"], memory)
        own = client.train(start, extras, objective=DittoObjective(self.mu), report=False)
        return self.end(result)[0], {"own": memory.get("own", {}) | own.trained}

    @property
    def is_personal(self) -> bool:
        return True

    def weights_for(self, weights: Tree, memory: Nest) -> Tree:
        own: Tree = memory.get("own", {})
        return weights | own


@dataclass(frozen=True)
class DittoObjective:
    mu: float

    def __call__(self, net: Any, batch: Any, local: Any) -> Any:
        distance = sum(ops.sum((v - local.extras["server"][name]) ** 2) for name, v in net.weights.items())
        return net.loss(net(*batch.inputs), batch.labels) + self.mu / 2 * distance
