"""FedNova: clients that take more steps do not pull harder."""

from dataclasses import dataclass, replace

import numpy as np

from fedloom.aggregate import COUNTS, Aggregator, Clip, Reply, Zero
from fedloom.aggregate.wrapper import layers_of
from fedloom.algorithms.algorithm import Algorithm, Weighting
from fedloom.algorithms.averaging import AnyAggregator, fedavg
from fedloom.algorithms.client import ClientResult
from fedloom.algorithms.rules import PLAIN, ClientRule, ServerRule, Turnout
from fedloom.errors import SettingError, name_of
from fedloom.optim import SGD, Optimizer
from fedloom.trees import Nest, Tree, each

_LENGTH = "fednova/length"


def fednova(
    client_optimizer: Optimizer,
    server_optimizer: Optimizer = PLAIN,
    *,
    aggregator: AnyAggregator = None,
    weighting: Weighting = "examples",
) -> Algorithm:
    """FedNova (Wang et al., 2020): the server's gradient is `mean(a_i) * mean(update_i / a_i)`.

    `a_i` is how far a constant gradient of 1 would have taken the client in its `K` steps of SGD:
    `rate * (K - m * (1 - m**K) / (1 - m)) / (1 - m)`, with momentum `m`.

    Clients use `SGD`. It refuses `Clip` and `Zero`, which would bound the normalized update in place of the real one.
    """
    base = fedavg(client_optimizer, server_optimizer, aggregator=aggregator, weighting=weighting)
    client = NovaClient(getattr(client_optimizer, "momentum", 0.0))
    return replace(base, client=client, server=NovaServer(server_optimizer))


@dataclass(frozen=True)
class NovaClient(ClientRule):
    momentum: float

    def check(self, algorithm: Algorithm) -> None:
        optimizer = algorithm.client_optimizer
        if type(optimizer) is not SGD or optimizer.momentum != self.momentum:
            raise SettingError(
                f"FedNova cannot use {optimizer}: it has to know how much each gradient counts in an update. "
                "Call fednova with fl.optim.SGD, with or without momentum."
            )
        if algorithm.aggregator.needs_equal_votes:
            raise SettingError(
                "FedNova does not go with differential privacy: the server needs the clients' numbers of steps, "
                "which give away their sizes. Use fedavg with steps=, where the two are the same."
            )

    def end(self, result: ClientResult) -> tuple[Reply, Nest]:
        m, steps = self.momentum, result.steps
        length = result.start.extras["learning_rate"] * (steps - m * (1 - m**steps) / (1 - m)) / (1 - m)
        reply, memory = super().end(
            replace(result, update=each(lambda u: u / (length or 1.0), result.update))
        )
        reply[COUNTS].value[_LENGTH] = np.array(length)
        return reply, memory


@dataclass(frozen=True)
class NovaServer(ServerRule):
    def check_aggregator(self, aggregator: Aggregator) -> None:
        if bounds := [each for each in layers_of(aggregator) if isinstance(each, Clip | Zero)]:
            raise SettingError(
                f"FedNova cannot use {name_of(bounds[0])}: a client sends its update divided by its learning rate "
                "and steps, so the norm would not bound the update. Use fedavg with steps=, where the two are the same."
            )

    def apply(
        self, weights: Tree, state: Nest, channels: dict[str, Tree], turnout: Turnout
    ) -> tuple[Tree, Nest]:
        counts = dict(channels[COUNTS])
        length = float(counts.pop(_LENGTH))
        update = each(lambda u: length * u, channels["update"])
        return super().apply(weights, state, channels | {"update": update, COUNTS: counts}, turnout)
