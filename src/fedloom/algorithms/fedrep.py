"""FedRep: a shared body, and a head for each client, trained in turns."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from fedloom.aggregate import Reply
from fedloom.algorithms.algorithm import Algorithm, Weighting
from fedloom.algorithms.averaging import AnyAggregator, fedavg
from fedloom.algorithms.client import Client
from fedloom.algorithms.personal import personalize
from fedloom.algorithms.rules import PLAIN, ClientRule
from fedloom.errors import whole_number
from fedloom.optim import Optimizer
from fedloom.trees import Nest


def fedrep(
    client_optimizer: Optimizer,
    server_optimizer: Optimizer = PLAIN,
    *,
    personal: str | Iterable[str],
    head_epochs: int = 10,
    aggregator: AnyAggregator = None,
    weighting: Weighting = "examples",
) -> Algorithm:
    """FedRep (Collins et al., 2021): a client trains its `personal` layers alone, and then the rest alone.

    The first takes `head_epochs`. The second lasts as long as the simulation says, and gives the training metrics.
    Layers are named as in `personalize`.
    """
    layers = (
        tuple(personal) if isinstance(personal, Iterable) and not isinstance(personal, str) else (personal,)
    )
    base = fedavg(client_optimizer, server_optimizer, aggregator=aggregator, weighting=weighting)
    return personalize(
        replace(base, client=RepClient(layers, whole_number("head_epochs", head_epochs))), layers
    )


@dataclass(frozen=True)
class RepClient(ClientRule):
    personal: tuple[str, ...]
    head_epochs: int

    def update(self, client: Client, broadcast: Nest, memory: Nest) -> tuple[Reply, Nest]:
        head = client.train(broadcast["weights"], only=self.personal, epochs=self.head_epochs, report=False)
        return self.end(client.train(head.weights, frozen=self.personal))
