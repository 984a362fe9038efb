"""MOON: features are drawn to the global model's, and away from the client's last."""

from dataclasses import dataclass, replace
from typing import Any

from fedloom import ops
from fedloom.aggregate import Reply
from fedloom.algorithms.algorithm import Algorithm, Weighting
from fedloom.algorithms.averaging import AnyAggregator, fedavg
from fedloom.algorithms.client import Client
from fedloom.algorithms.initial import KeepInitial
from fedloom.algorithms.rules import PLAIN, ClientRule
from fedloom.errors import ModelError, real_number
from fedloom.optim import Optimizer
from fedloom.trees import Nest


def moon(
    client_optimizer: Optimizer,
    server_optimizer: Optimizer = PLAIN,
    *,
    mu: float = 1.0,
    tau: float = 0.5,
    aggregator: AnyAggregator = None,
    weighting: Weighting = "examples",
) -> Algorithm:
    """MOON (Li, He and Song, 2021): the loss gains `mu * softplus((cos(z, z_last) - cos(z, z_global)) / tau)`.

    `z` is `net.features`, so a projection is part of the network. A client's last model is at first the initial one.

    Give the baseline the same projection. The features have to be one vector per row.
    """
    objective = MoonObjective(real_number("mu", mu), real_number("tau", tau, ends="()"))
    base = fedavg(client_optimizer, aggregator=aggregator, weighting=weighting, objective=objective)
    return replace(base, client=MoonClient(), server=KeepInitial(server_optimizer))


@dataclass(frozen=True)
class MoonObjective:
    mu: float
    tau: float

    def __call__(self, net: Any, batch: Any, local: Any) -> Any:
        z = net.features(*batch.inputs)
        if len(z.shape) != 2:
            raise ModelError(f"MOON compares one vector a row, but the features have shape {tuple(z.shape)}.")
        near = ops.cosine(z, net.features(*batch.inputs, weights=local.start))
        far = ops.cosine(z, net.features(*batch.inputs, weights=local.extras["last"]))
        return net.loss(net.head(z), batch.labels) + self.mu * ops.mean(ops.softplus((far - near) / self.tau))


@dataclass(frozen=True)
class MoonClient(ClientRule):
    def update(self, client: Client, broadcast: Nest, memory: Nest) -> tuple[Reply, Nest]:
        result = client.train(broadcast["weights"], {"last": broadcast["initial"] | memory.get("last", {})})
        return self.end(result)[0], {"last": result.trained}
