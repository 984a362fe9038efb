"""CCVR: after training, the head is fitted again to features drawn from each class's Gaussian."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedloom import ops, seeds
from fedloom.aggregate.privacy import noise_in
from fedloom.algorithms.client import Client
from fedloom.errors import DataError, ModelError, SettingError, quoted, whole_number
from fedloom.optim import Adam, Optimizer
from fedloom.trees import count_bytes

_ADAM = Adam(0.01)
_MOST_BYTES = 4 * 10**9


def calibrate(
    sim: Any,
    state: Any,
    *,
    rows_per_class: int = 1000,
    epochs: int = 200,
    optimizer: Optimizer = _ADAM,
    report: dict[str, Any] | None = None,
) -> Any:
    """CCVR (Luo et al., 2021): the state, with a head that is trained on equally many virtual features of each class.

    All clients send, for each class that they hold, their count and the sums of `net.features` and of its outer
    products. The server draws features from the pooled means and covariances. The other layers do not change.

    Unlike in the usual code, the features are not transformed. It needs one class per row, and no personal layers.

    Args:
        rows_per_class: How many features it draws.
        epochs: Steps of `optimizer` on their cross-entropy, each on all of them, from the head as it is.
        report: A dict, which gains `bytes_up` and `bytes_down`.
    """
    count, epochs = whole_number("rows_per_class", rows_per_class), whole_number("epochs", epochs, 1, 10**6)
    check_calibration(sim.algorithm)
    moments, client = class_moments(sim.each_client(state), count)
    rng = seeds.rng(sim.seed, "calibration", state.round)
    features = np.concatenate([moments.draw(label, count, rng) for label in moments.counts])
    labels = np.repeat(list(moments.counts), count)
    # The engine is reached through a client, whose rows only show it the network's shapes.
    rows = {name: column[:2] for name, column in client.rows.items()}
    settings: Any = {
        "optimizer": optimizer,
        "only": client.head,
        "rows": rows,
        "steps": epochs,
        "report": False,
    }
    result = client.train({}, {"features": features, "labels": labels}, objective=_head_loss, **settings)
    if report is not None:
        report |= {"bytes_up": moments.bytes_up, "bytes_down": moments.clients * count_bytes(state.weights)}
    return state.with_weights({name: result.weights[name] for name in client.head})


def check_calibration(algorithm: Any) -> None:
    if noise_in(algorithm.aggregator):
        raise SettingError(
            "calibrate reads exact sums of the clients' features, which no epsilon covers. Under privacy, augment "
            "with a generator that is trained with epsilon=."
        )
    if algorithm.is_personal:
        raise SettingError(
            "calibrate fits one head for all clients, but this algorithm's models are personal."
        )


@dataclass
class Moments:
    """By class: the rows, the sum of their flattened features, and the sum of those features' outer products."""

    shape: tuple[int, ...]
    counts: dict[int, int]
    sums: Any
    products: Any
    clients: int = 0
    bytes_up: int = 0

    def add(self, features: Any, labels: Any) -> None:
        self.clients += 1
        for label in np.unique(labels).tolist():
            own = features[labels == label].reshape(-1, width := self.sums.shape[1]).astype(np.float64)
            self.counts[label] = self.counts.get(label, 0) + len(own)
            self.sums[label] += own.sum(0)
            self.products[label] += own.T @ own
            self.bytes_up += 8 * (1 + width + width * (width + 1) // 2)

    def gaussian(self, label: int) -> tuple[Any, Any]:
        mean = self.sums[label] / (count := self.counts[label])
        return mean, (self.products[label] - count * np.outer(mean, mean)) / max(count - 1, 1)

    def draw(self, label: int, count: int, rng: np.random.Generator) -> Any:
        # The covariance is often singular, and rounding then leaves eigenvalues just below zero.
        drawn = rng.multivariate_normal(*self.gaussian(label), count, check_valid="ignore", method="eigh")
        return drawn.astype(np.float32).reshape(count, *self.shape)


def class_moments(clients: Iterable[Client], rows_per_class: int) -> tuple[Moments, Client]:
    """The sums over all clients, and the last of them."""
    moments = None
    for client in clients:
        features, shares = client.apply(_described, {})
        if not np.isfinite(features).all():
            raise DataError(f"client {quoted(client.id)}: its features are not finite.")
        if moments is None:
            classes, width = shares.shape[1], features[0].size
            if (size := 8 * classes * (width * width + rows_per_class * (width + classes))) > _MOST_BYTES:
                raise SettingError(
                    f"calibrate would hold {size / 1e9:,.0f} GB for {classes:,} classes of {width:,} features. "
                    "Lower rows_per_class, or put a narrower layer before the head."
                )
            zeros = np.zeros((classes, width)), np.zeros((classes, width, width))
            moments = Moments(features.shape[1:], {}, *zeros)
        labelled = shares.any(1)
        moments.add(features[labelled], shares[labelled].argmax(1))
    if moments is None or not moments.counts:
        raise DataError("calibrate needs labelled rows, and no client has any.")
    moments.counts = dict(sorted(moments.counts.items()))
    return moments, client


def _described(net: Any, batch: Any, local: Any) -> tuple[Any, Any]:
    features = net.features(*batch.inputs)
    shares = net.distribution(batch.labels, like=net.head(features))
    if len(shares.shape) != 2:
        raise ModelError("calibrate needs one class for each row, and not one for each position.")
    return ops.floats(features), shares


def _head_loss(net: Any, batch: Any, local: Any) -> Any:
    logs = ops.log_softmax(net.logits(net.head(local.extras["features"])))
    return -ops.mean(ops.sum(ops.floats(ops.one_hot(local.extras["labels"], logs.shape[1]), logs) * logs, 1))
