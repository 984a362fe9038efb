"""Layers that each client keeps to itself."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from fedloom.aggregate import Channel, Reply
from fedloom.algorithms.algorithm import Algorithm, Weighting
from fedloom.algorithms.averaging import AnyAggregator, fedavg
from fedloom.algorithms.client import Client, ClientResult, ClientStart
from fedloom.algorithms.layers import as_patterns, matching, moved
from fedloom.algorithms.rules import PLAIN, ClientRule
from fedloom.errors import SettingError
from fedloom.optim import Optimizer
from fedloom.trees import Nest, Tree


def personalize(
    algorithm: Algorithm, layers: str | Iterable[str] = (), *, batch_norm: bool = False
) -> Algorithm:
    """`algorithm`, but each client trains its own copy of some weights, and never sends it.

    The server's copy of those weights keeps its initial value, and a client that trains for the first time starts
    from it.

    Args:
        layers: Names of layers or weights, as in `state.weights`, in which `*` stands for any text.
        batch_norm: Also keep every layer that has running statistics, whatever its name.
    """
    if not isinstance(algorithm, Algorithm):
        raise SettingError(f"personalize needs an algorithm, such as fedavg(...), not {algorithm!r}.")
    patterns = as_patterns(layers)
    if not (patterns or batch_norm) or not all(isinstance(pattern, str) for pattern in patterns):
        raise SettingError(
            f'Name the personal layers, as in "head" or ["dense_1", "*/bias"], not {layers!r}.'
        )
    if isinstance(algorithm.client, Personal):
        raise SettingError(
            "The algorithm has personal layers already. Name them all in one call of personalize."
        )
    return replace(algorithm, client=Personal(algorithm.client, patterns, batch_norm))


def fedper(
    client_optimizer: Optimizer,
    server_optimizer: Optimizer = PLAIN,
    *,
    personal: str | Iterable[str],
    aggregator: AnyAggregator = None,
    weighting: Weighting = "examples",
) -> Algorithm:
    """FedPer (Arivazhagan et al., 2019): FedAvg, but for the `personal` layers, named as in `personalize`."""
    return personalize(
        fedavg(client_optimizer, server_optimizer, aggregator=aggregator, weighting=weighting), personal
    )


def fedbn(
    client_optimizer: Optimizer,
    server_optimizer: Optimizer = PLAIN,
    *,
    aggregator: AnyAggregator = None,
    weighting: Weighting = "examples",
) -> Algorithm:
    """FedBN (Li et al., 2021): FedAvg, but each client keeps its batch normalisation's scale, shift and statistics."""
    algorithm = fedavg(client_optimizer, server_optimizer, aggregator=aggregator, weighting=weighting)
    return personalize(algorithm, batch_norm=True)


@dataclass(frozen=True)
class Personal(ClientRule):
    """Runs `rule` as if the personal weights were not there."""

    rule: ClientRule
    layers: tuple[str, ...]
    batch_norm: bool

    def update(self, client: Client, broadcast: Nest, memory: Nest) -> tuple[Reply, Nest]:
        if self.trains_once:
            return super().update(client, broadcast, memory)
        own, shared = memory.get("personal", {}), self.shared(broadcast["weights"])
        client.broadcast = broadcast | {"weights": broadcast["weights"] | own}
        client.memory = memory.get("rule", {})
        client.personal = personal = frozenset(broadcast["weights"].keys() - shared.keys())
        reply, kept = self.rule.update(client, client.broadcast, client.memory)
        own = own if client.latest is None else self._personal(client.latest)
        sent = {
            channel: Channel({name: array for name, array in value.items() if name not in personal}, weight)
            for channel, (value, weight) in reply.items()
        }
        return sent, {"personal": own, "rule": kept}

    @property
    def trains_once(self) -> bool:
        return self.rule.trains_once

    def statistics(self, client: Client) -> Tree:
        return self.rule.statistics(client)

    @property
    def has_statistics(self) -> bool:
        return self.rule.has_statistics

    def begin(self, broadcast: Nest, memory: Nest) -> ClientStart:
        weights, extras = self.rule.begin(broadcast, memory.get("rule", {}))
        return ClientStart(weights | memory.get("personal", {}), extras)

    def end(self, result: ClientResult) -> tuple[Reply, Nest]:
        shared = self.shared(result.start.weights)
        update, buffers = (
            {name: x for name, x in tree.items() if name in shared}
            for tree in (result.update, result.buffers)
        )
        reply, kept = self.rule.end(
            replace(result, update=update, buffers=buffers, memory=result.memory.get("rule", {}))
        )
        return reply, {"personal": self._personal(result), "rule": kept}

    def _personal(self, result: ClientResult) -> Tree:
        start, changes = result.start.weights, result.update | result.buffers
        shared = self.shared(start)
        return {name: moved(name, start[name], x) for name, x in changes.items() if name not in shared}

    def check(self, algorithm: Algorithm) -> None:
        self.rule.check(algorithm)

    def reply_bytes(self, update_bytes: int) -> int:
        return self.rule.reply_bytes(update_bytes)

    @property
    def is_personal(self) -> bool:
        return True

    def shared(self, weights: Tree) -> Tree:
        personal = matching(tuple(weights), self.layers, self.batch_norm)
        return {name: array for name, array in weights.items() if name not in personal}

    def weights_for(self, weights: Tree, memory: Nest) -> Tree:
        personal: Tree = memory.get("personal", {})
        return self.rule.weights_for(weights, memory.get("rule", {})) | personal
