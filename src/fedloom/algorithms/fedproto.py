"""FedProto: clients keep whole models, and share only the mean features of each class."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fedloom import ops
from fedloom.aggregate import Channel, Mean, Reply
from fedloom.algorithms.algorithm import Algorithm, Weighting
from fedloom.algorithms.client import Client
from fedloom.algorithms.initial import KeepInitial
from fedloom.algorithms.rules import ClientRule, Turnout
from fedloom.errors import ModelError, SettingError, real_number
from fedloom.optim import Optimizer
from fedloom.trees import Nest, Tree


def fedproto(client_optimizer: Optimizer, *, mu: float = 1.0, weighting: Weighting = "uniform") -> Algorithm:
    """FedProto (Tan et al., 2022): the loss gains `mu * mean((net.features(x) - P[y]) ** 2)`.

    A prototype `P[c]` is the mean, over the clients that have the class, of their mean features for it. With
    `weighting="examples"` it is the mean over their rows. A client predicts by the nearest prototype.

    The network has to end in one dense layer with a bias, in which the server keeps the prototypes. A class that no
    client has sent yet has the logit -1e9, which shows in a test loss. It cannot go inside `personalize`.
    """
    client, objective = ProtoClient(weighting == "uniform"), ProtoObjective(real_number("mu", mu))
    return Algorithm(client_optimizer, client, server=ProtoServer(), weighting=weighting, objective=objective)


@dataclass(frozen=True)
class ProtoObjective:
    mu: float

    def __call__(self, net: Any, batch: Any, local: Any) -> Any:
        features = net.features(*batch.inputs)
        outputs = net.head(features)
        loss = net.loss(outputs, batch.labels)
        if "prototypes" not in local.extras:
            return loss
        shares = net.distribution(batch.labels, like=outputs) * local.extras["known"]
        gaps = ops.sum(shares, -1, keepdims=True) * ops.floats(features) - shares @ local.extras["prototypes"]
        return loss + self.mu * ops.mean(gaps**2)


@dataclass(frozen=True)
class ProtoClient(ClientRule):
    uniform: bool

    def check(self, algorithm: Algorithm) -> None:
        if algorithm.client is not self and algorithm.client.is_personal:
            raise SettingError(
                "Under FedProto each client has a whole model of its own, so leave out personalize."
            )
        if type(algorithm.aggregator) is not Mean:
            raise SettingError(
                f"FedProto cannot use {type(algorithm.aggregator).__name__}: a prototype is a sum over only the "
                "clients that have its class, divided by their exact number. Use Mean, or fedrep."
            )

    def update(self, client: Client, broadcast: Nest, memory: Nest) -> tuple[Reply, Nest]:
        start = broadcast["initial"] | memory.get("body", {}) | memory.get("head", {})
        result = client.train(start, broadcast["classes"])
        body = memory.get("body", {}) | result.trained
        features, shares, logits = client.apply(described, result.weights)
        kernel, bias = dense_head(result.weights, client.head, features, logits)
        counts = shares.sum(0)
        masses = np.sign(counts) if self.uniform else counts * client.weight / len(shares)
        means = shares.T @ features / np.where(counts > 0, counts, 1)[:, None]
        # The names tell the server where its head is.
        reply = {
            "sums": Channel({kernel: masses[:, None] * means}, 1.0),
            "weights": Channel({bias: masses}, 1.0),
        }
        head = {name: body.pop(name) for name in (kernel, bias) if name in body}
        return reply, {"body": body, "head": head}

    @property
    def is_personal(self) -> bool:
        return True

    def shared(self, weights: Tree) -> Tree:
        return {}

    def weights_for(self, weights: Tree, memory: Nest) -> Tree:
        body: Tree = memory.get("body", {})
        return weights | body


@dataclass(frozen=True)
class ProtoServer(KeepInitial):
    """It writes the prototypes into its own head, as the logits `2 * P @ f - |P|**2`: the nearest has the largest."""

    def broadcast(self, weights: Tree, state: Nest) -> Nest:
        return super().broadcast(weights, state) | {"classes": state.get("classes", {})}

    def apply(
        self, weights: Tree, state: Nest, channels: dict[str, Tree], turnout: Turnout
    ) -> tuple[Tree, Nest]:
        [(kernel, sums)], [(bias, totals)] = channels["sums"].items(), channels["weights"].items()
        old, seen = state.get("classes", {"prototypes": 0, "known": 0}), totals > 0
        # A class that this cohort lacks keeps its prototype.
        prototypes = np.where(seen[:, None], sums / np.where(seen, totals, 1)[:, None], old["prototypes"])
        known = np.maximum(np.sign(totals), old["known"])
        rows, offsets = 2 * prototypes, np.where(known, -(prototypes**2).sum(1), -1e9)
        if weights[bias].size == 1:
            rows, offsets = np.diff(rows, axis=0), np.diff(offsets)
        head = {kernel: by_class(kernel, rows), bias: offsets}
        head = {name: array.astype(weights[name].dtype) for name, array in head.items()}
        return weights | head, {"initial": weights} | state | {
            "classes": {"prototypes": prototypes, "known": known}
        }


def described(net: Any, batch: Any, local: Any) -> tuple[Any, Any, Any]:
    features = net.features(*batch.inputs)
    outputs = net.head(features)
    return ops.floats(features), net.distribution(batch.labels, like=outputs), net.logits(outputs)


def dense_head(weights: Tree, head: tuple[str, ...], features: Any, logits: Any) -> tuple[str, str]:
    """The names of the head's matrix and bias, once it is seen that they alone give the logits."""
    if [weights[name].ndim for name in head] == [2, 1] and features.ndim == logits.ndim == 2:
        kernel, bias = head
        if (rows := by_class(kernel, weights[kernel])).shape[1] == features.shape[1]:
            own = features @ rows.T + weights[bias]
            own = np.pad(own, [(0, 0), (logits.shape[1] - own.shape[1], 0)])
            if not (np.abs(ops.softmax(own) - ops.softmax(logits)) > 0.02).any():
                return kernel, bias
    raise ModelError(
        "FedProto predicts through the model's head, which has to be one dense layer with a bias, on one vector "
        f"a row. This one has the weights {list(head)}, and features of shape {features.shape[1:]}."
    )


def by_class(name: str, matrix: Any) -> Any:
    """A dense layer's matrix with a row for each class, or back. Keras's kernel has a column for each."""
    return matrix.T if name.endswith("kernel") else matrix
