"""FedFA: noise on the features' channel statistics, strongest where the clients differ most."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np

from fedloom import ops
from fedloom.aggregate import ByChannel, Channel, Collect, Reply
from fedloom.algorithms.algorithm import Algorithm, Weighting
from fedloom.algorithms.averaging import AnyAggregator, fedavg
from fedloom.algorithms.client import Client
from fedloom.algorithms.layers import as_patterns
from fedloom.algorithms.rules import PLAIN, ClientRule, ServerRule, Turnout
from fedloom.errors import ModelError, SettingError, real_number
from fedloom.optim import Optimizer
from fedloom.trees import Nest, Tree

_EPSILON = 1e-6


def fedfa(
    client_optimizer: Optimizer,
    server_optimizer: Optimizer = PLAIN,
    *,
    layers: str | Iterable[str],
    probability: float = 0.5,
    aggregator: AnyAggregator = None,
    weighting: Weighting = "examples",
) -> Algorithm:
    """FedFA (Zhou and Konukoglu, 2023), for feature shift: in training, each row's channel statistics are redrawn.

    A channel's mean `m` and deviation `s` over space become `N(m, (1 + g) * var(m))` and `N(s, (1 + g) * var(s))`,
    with the variances taken over the batch. `g` is in proportion to `v / (1 + v)`, where `v` is the variance of
    that statistic between clients, and averages 1 over a layer's channels.

    The variance between clients is per channel, as in the paper. A client sends exact means after its training, in
    place of running means. The training `loss` includes the noise.

    Args:
        layers: The layers whose outputs are changed, such as the last of each convolutional stage.
        probability: That a layer's output is changed in a step.
        aggregator: For the updates. Each client's mean statistics reach the server as they are.
    """
    names = as_patterns(layers)
    if not (names and all(isinstance(name, str) for name in names)):
        raise SettingError(f'layers must name layers of the model, as in ["pool1", "pool2"], not {layers!r}.')
    objective = FaObjective(names, real_number("probability", probability, high=1, ends="[]"))
    for_updates = fedavg(client_optimizer, aggregator=aggregator, weighting="uniform").aggregator
    both = ByChannel({"moments": Collect()}, default=for_updates)
    server = FaServer(server_optimizer)
    return Algorithm(client_optimizer, FaClient(names), both, server, weighting, objective=objective)


@dataclass(frozen=True)
class FaObjective:
    layers: tuple[str, ...]
    probability: float

    def __call__(self, net: Any, batch: Any, local: Any) -> Any:
        def redrawn(name: str, value: Any) -> Any:
            gamma = ops.reshape(local.extras[name], value.shape[1:]) if name in local.extras else 1
            variance = ops.mean((value - ops.mean(value, 0)) ** 2, 0) + _EPSILON
            return value + ops.floats(local.normal(value.shape), value) * ops.sqrt((1 + gamma) * variance)

        def augmented(x: Any) -> Any:
            (mean, std), at = _moments(x, net.channel_axis), next(calls)
            new = (ops.floats(x) - mean) / std * redrawn(f"std_{at}", std) + redrawn(f"mean_{at}", mean)
            return ops.where(local.uniform() < self.probability, ops.floats(new, x), x)

        calls = count()
        with net.intercept(self.layers, augmented):
            outputs = net(*batch.inputs)
        return net.loss(outputs, batch.labels)


@dataclass(frozen=True)
class FaClient(ClientRule):
    layers: tuple[str, ...]

    def check(self, algorithm: Algorithm) -> None:
        if not isinstance(getattr(algorithm.aggregator, "channels", {}).get("moments"), Collect):
            raise SettingError(
                "FedFA's server needs each client's statistics, and not their aggregate. Give the aggregator of "
                "the updates as fedfa(..., aggregator=)."
            )

    def update(self, client: Client, broadcast: Nest, memory: Nest) -> tuple[Reply, Nest]:
        result = client.train(broadcast["weights"], broadcast["gamma"])
        moments = {
            name: x.mean(0).ravel() for name, x in client.apply(Moments(self.layers), result.weights).items()
        }
        return self.end(result)[0] | {"moments": Channel(moments, 1.0)}, memory


@dataclass(frozen=True)
class Moments:
    layers: tuple[str, ...]

    def __call__(self, net: Any, batch: Any, local: Any) -> Tree:
        def recorded(x: Any) -> Any:
            at = len(found) // 2
            found[f"mean_{at}"], found[f"std_{at}"] = _moments(x, net.channel_axis)
            return x

        found: Tree = {}
        with net.intercept(self.layers, recorded):
            net(*batch.inputs)
        return found


@dataclass(frozen=True)
class FaServer(ServerRule):
    def broadcast(self, weights: Tree, state: Nest) -> Nest:
        return {"weights": weights, "gamma": state.get("gamma", {})}

    def apply(
        self, weights: Tree, state: Nest, channels: dict[str, Tree], turnout: Turnout
    ) -> tuple[Tree, Nest]:
        gamma = {}
        for name, by_client in channels["moments"].items():
            variance = by_client.var(0, np.float64)
            # Clients that do not differ, as a cohort of one, leave all channels alike.
            shares = variance / (1 + variance) if variance.any() else np.ones_like(variance)
            gamma[name] = (shares / shares.mean()).astype(by_client.dtype)
        return super().apply(weights, state | {"gamma": gamma}, channels, turnout)


def _moments(x: Any, channel_axis: int) -> tuple[Any, Any]:
    """The mean and the deviation over space, for each row and channel."""
    if (rank := len(getattr(x, "shape", ()))) < 3:
        raise ModelError("FedFA needs layers that give feature maps, as convolutions and their pooling do.")
    space = tuple(axis for axis in range(1, rank) if axis != channel_axis % rank)
    mean = ops.mean(x, space, keepdims=True)
    return mean, ops.sqrt(ops.mean((ops.floats(x) - mean) ** 2, space, keepdims=True) + _EPSILON)
