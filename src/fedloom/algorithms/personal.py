"""Layers that each client keeps to itself."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import lru_cache

from fedloom.aggregate import Reply
from fedloom.algorithms.algorithm import Algorithm, Weighting
from fedloom.algorithms.averaging import AnyAggregator, fedavg
from fedloom.algorithms.buffers import VARIANCES, moved
from fedloom.algorithms.rules import PLAIN, ClientResult, ClientRule, ClientStart
from fedloom.errors import SettingError, quoted
from fedloom.optim import Optimizer
from fedloom.trees import Nest, Tree


def personalize(
    algorithm: Algorithm, layers: str | Iterable[str] = (), *, batch_norm: bool = False
) -> Algorithm:
    """`algorithm`, but each client trains its own copy of some weights, and never sends it.

    Args:
        layers: Names of layers or weights, as in `state.weights`, in which `*` stands for any text.
        batch_norm: Also keep every layer that has running statistics, whatever its name.
    """
    if not isinstance(algorithm, Algorithm):
        raise SettingError(f"personalize needs an algorithm, such as fedavg(...), not {algorithm!r}.")
    patterns = tuple(layers) if isinstance(layers, Iterable) and not isinstance(layers, str) else (layers,)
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

    def begin(self, broadcast: Nest, memory: Nest) -> ClientStart:
        weights, extras = self.rule.begin(broadcast, memory.get("rule", {}))
        return ClientStart(weights | memory.get("personal", {}), extras)

    def end(self, result: ClientResult) -> tuple[Reply, Nest]:
        start, changes = result.start.weights, result.update | result.buffers
        shared = self.shared(start)
        personal = {
            name: moved(name, start[name], change) for name, change in changes.items() if name not in shared
        }
        update, buffers = (
            {name: x for name, x in tree.items() if name in shared}
            for tree in (result.update, result.buffers)
        )
        reply, kept = self.rule.end(
            replace(result, update=update, buffers=buffers, memory=result.memory.get("rule", {}))
        )
        return reply, {"personal": personal, "rule": kept}

    def check(self, algorithm: Algorithm) -> None:
        self.rule.check(algorithm)

    def reply_bytes(self, update_bytes: int) -> int:
        return self.rule.reply_bytes(update_bytes)

    @property
    def is_personal(self) -> bool:
        return True

    def shared(self, weights: Tree) -> Tree:
        personal = _chosen(tuple(weights), self.layers, self.batch_norm)
        return {name: array for name, array in weights.items() if name not in personal}

    def weights_for(self, weights: Tree, memory: Nest) -> Tree:
        personal: Tree = memory.get("personal", {})
        return self.rule.weights_for(weights, memory.get("rule", {})) | personal


@lru_cache(maxsize=16)
def _chosen(names: tuple[str, ...], patterns: tuple[str, ...], batch_norm: bool) -> frozenset[str]:
    listing = f"The model's weights are {', '.join(map(quoted, names))}."
    chosen: set[str] = set()
    for pattern in patterns:
        found = {name for name in names if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}[/.]*")}
        if not found:
            raise SettingError(f"The personal layer {quoted(pattern)} matches no weight. {listing}")
        chosen |= found
    if batch_norm:
        layers = {_layer(name) for name in names if name.endswith(VARIANCES)}
        if not layers:
            raise SettingError(
                f"The model has no layer with running statistics. Name the layers to keep, with fedper. {listing}"
            )
        chosen |= {name for name in names if _layer(name) in layers}
    return frozenset(chosen)


def _layer(name: str) -> str:
    return re.sub(r"[^/.]*$", "", name)
