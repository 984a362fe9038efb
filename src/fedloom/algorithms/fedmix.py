"""NaiveMix and FedMix: MixUp with means of other clients' rows."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fedloom import ops
from fedloom.aggregate import Reply
from fedloom.algorithms.algorithm import Algorithm, Weighting
from fedloom.algorithms.averaging import AnyAggregator, fedavg
from fedloom.algorithms.client import Client
from fedloom.algorithms.rules import PLAIN, ClientRule
from fedloom.errors import ModelError, real_number, whole_number
from fedloom.optim import Optimizer
from fedloom.trees import Nest, Tree

_MOST_MEANS = 256


def naivemix(
    client_optimizer: Optimizer,
    server_optimizer: Optimizer = PLAIN,
    *,
    mix: float = 0.1,
    rows_per_mean: int | None = None,
    aggregator: AnyAggregator = None,
    weighting: Weighting = "examples",
) -> Algorithm:
    """NaiveMix (Yoon et al., 2021): each batch is mixed with one mean `(mx, my)` of some client's rows.

    With `v = (1 - mix) * x + mix * mx`, the loss is `(1 - mix) * loss(v, y) + mix * loss(v, my)`.

    It needs one target, a loss that takes soft labels, and inputs that are quantities. The means are taken after
    `preprocess`, and sent once.

    Args:
        rows_per_mean: A client sends a mean for each whole group of so many rows. By default, and if it has
            fewer, it sends one mean of them all.
    """
    objective = NaiveMixObjective(real_number("mix", mix, high=1))
    base = fedavg(
        client_optimizer, server_optimizer, aggregator=aggregator, weighting=weighting, objective=objective
    )
    size = None if rows_per_mean is None else whole_number("rows_per_mean", rows_per_mean)
    return replace(base, client=MixClient(size))


def fedmix(
    client_optimizer: Optimizer,
    server_optimizer: Optimizer = PLAIN,
    *,
    mix: float = 0.05,
    rows_per_mean: int | None = None,
    aggregator: AnyAggregator = None,
    weighting: Weighting = "examples",
) -> Algorithm:
    """FedMix (Yoon et al., 2021): `naivemix`, with its loss expanded to the first order in `mix * mx`.

    With `u = (1 - mix) * x`, the loss is
    `(1 - mix) * loss(u, y) + mix * loss(u, my) + mix * (1 - mix) * dot(gradient of loss(u, y) by u, mx)`.

    The last term is divided by the batch size once, as in the paper, and not twice as in the usual code.
    """
    settings: Any = {"rows_per_mean": rows_per_mean, "aggregator": aggregator, "weighting": weighting}
    base = naivemix(client_optimizer, server_optimizer, mix=mix, **settings)
    return replace(base, objective=FedMixObjective(float(mix)))


@dataclass(frozen=True)
class NaiveMixObjective:
    mix: float

    def __call__(self, net: Any, batch: Any, local: Any) -> Any:
        scaled, means, labels = _drawn(batch, local, self.mix)
        outputs = net(*(scaled[name] + self.mix * means[name] for name in scaled))
        return (1 - self.mix) * net.loss(outputs, batch.labels) + self.mix * net.loss(outputs, labels)


@dataclass(frozen=True)
class FedMixObjective:
    mix: float

    def __call__(self, net: Any, batch: Any, local: Any) -> Any:
        def own_loss(inputs: Tree) -> Any:
            return net.loss(net(*inputs.values(), weights=net.weights, training=True), batch.labels)

        scaled, means, labels = _drawn(batch, local, self.mix)
        outputs, slopes = net(*scaled.values()), ops.grad(own_loss)(scaled)
        # The loss is a mean already, so its slopes are summed over the rows.
        change = sum(ops.sum(slopes[name] * means[name]) for name in slopes)
        own = net.loss(outputs, batch.labels) + self.mix * change
        return (1 - self.mix) * own + self.mix * net.loss(outputs, labels)


@dataclass(frozen=True)
class MixClient(ClientRule):
    rows_per_mean: int | None

    def statistics(self, client: Client) -> Tree:
        rows = client.apply(_mixable, {})
        for column in rows.values():
            if column.dtype.kind in "iu" and not (column.itemsize < 4 and column.ndim > 2):
                raise ModelError(
                    "The model's input holds whole numbers that may be tokens or codes, which have no mean. If "
                    "they are quantities, make them floats."
                )
        count = len(rows["labels"])
        size = min(self.rows_per_mean or count, count)
        groups = client.rng.permutation(count)[: count - count % size].reshape(-1, size)
        return {name: x[groups].mean(1, np.float64).astype(np.float32) for name, x in rows.items()}

    def update(self, client: Client, broadcast: Nest, memory: Nest) -> tuple[Reply, Nest]:
        means = broadcast["statistics"]
        if (count := len(means["labels"])) > _MOST_MEANS:
            # Each mean stays equally likely, and the engine need not hold them all.
            chosen = client.rng.choice(count, _MOST_MEANS, replace=False)
            means = {name: x[chosen] for name, x in means.items()}
        return self.end(client.train(broadcast["weights"], {"means": means}))


def _mixable(net: Any, batch: Any, local: Any) -> Tree:
    """The inputs as the network gets them, and labels in a form that can be averaged."""
    outputs, labels = net(*batch.inputs), batch.labels
    if not hasattr(labels, "shape"):
        raise ModelError("NaiveMix and FedMix need a model with a loss and one target.")
    if np.prod(labels.shape) != np.prod(outputs.shape):
        labels = net.distribution(labels, like=outputs)
    return {f"input_{at}": x for at, x in enumerate(batch.inputs)} | {"labels": ops.floats(labels)}


def _drawn(batch: Any, local: Any, mix: float) -> tuple[Tree, Tree, Any]:
    """The inputs times `1 - mix`, one mean of each, and that mean's label for every row."""
    pool = local.extras["means"]
    choice = local.integers(pool["labels"].shape[0], (1,))
    scaled = {f"input_{at}": (1 - mix) * ops.floats(x) for at, x in enumerate(batch.inputs)}
    means = {name: ops.floats(ops.take(pool[name], choice), x) for name, x in scaled.items()}
    return (
        scaled,
        means,
        ops.take(ops.take(pool["labels"], choice), np.zeros(batch.labels.shape[0], np.int32)),
    )
