"""FedGen: the server learns to make the features that the clients' heads agree on, and clients train on those."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fedloom import ops
from fedloom.aggregate import ByChannel, Channel, Collect, Reply
from fedloom.algorithms import fedgen_generator
from fedloom.algorithms.algorithm import Algorithm, Weighting
from fedloom.algorithms.averaging import AnyAggregator, fedavg
from fedloom.algorithms.client import Client
from fedloom.algorithms.fedgen_generator import BATCH, NOISE, generate
from fedloom.algorithms.rules import PLAIN, ClientRule, ServerRule, Turnout
from fedloom.errors import ModelError, SettingError, real_number, whole_number
from fedloom.optim import Adam, Optimizer, WeightDecay
from fedloom.trees import Nest, Tree


def fedgen(
    client_optimizer: Optimizer,
    server_optimizer: Optimizer = PLAIN,
    *,
    alpha: float = 10.0,
    beta: float = 10.0,
    decay: float = 0.98,
    hidden: int = 256,
    generator_steps: int = 50,
    generator_learning_rate: float = 3e-4,
    aggregator: AnyAggregator = None,
    weighting: Weighting = "examples",
) -> Algorithm:
    """FedGen (Zhu, Hong and Zhou, 2021): the server fits `G(y)`, a generator of `net.features`, to the clients' heads.

    From the second round the loss gains `alpha * CE(head(G(y')), y') + beta * KL(head(G(y)) || net(x))`, where `y'`
    is 32 random labels. The head has to be linear. A class that no client has brought yet adds nothing.

    Each client's head counts by its share of a row's label, as in the paper, and not by the batch's mean share as in
    the usual code.

    Args:
        decay: Each round multiplies `alpha`, `beta` and the generator's rate by it. The first two stop at 1e-4.
        hidden: The width of the generator's hidden layer.
        generator_steps: Adam's steps in a round, on 32 generated rows each.
        aggregator: For the updates. Each client's head and label counts reach the server as they are.
    """
    decay = real_number("decay", decay, high=1, ends="(]")
    objective = GenObjective(real_number("alpha", alpha), real_number("beta", beta), decay)
    server = GenServer(
        server_optimizer,
        whole_number("hidden", hidden, maximum=65_536),
        whole_number("generator_steps", generator_steps, maximum=1_000_000),
        real_number("generator_learning_rate", generator_learning_rate),
        decay,
    )
    for_updates = fedavg(client_optimizer, aggregator=aggregator, weighting="uniform").aggregator
    both = ByChannel({"heads": Collect()}, default=for_updates)
    return Algorithm(client_optimizer, GenClient(), both, server, weighting, objective=objective)


@dataclass(frozen=True)
class GenObjective:
    alpha: float
    beta: float
    decay: float

    def __call__(self, net: Any, batch: Any, local: Any) -> Any:
        features = net.features(*batch.inputs)
        outputs = net.head(features)
        loss = net.loss(outputs, batch.labels)
        if "generator" not in local.extras:
            return loss
        generator, known = local.extras["generator"], local.extras["generator"]["known"]

        def log_probabilities(one_hot: Any) -> Any:
            made = generate(generator, one_hot, local.uniform((one_hot.shape[0], NOISE)))
            made = ops.reshape(ops.floats(made, features), (-1, *features.shape[1:]))
            return ops.log_softmax(net.logits(net.head(made)))

        def weighted(weight: float, term: Any) -> Any:
            return ops.floats(ops.maximum(weight * self.decay**local.round, min(weight, 1e-4)), term) * term

        if self.alpha:
            labels = ops.one_hot(ops.argmax(local.uniform((BATCH, known.shape[0])) + known), known.shape[0])
            loss = loss - weighted(self.alpha, ops.sum(labels * log_probabilities(labels)) / BATCH)
        if self.beta:
            shares = net.distribution(batch.labels, like=outputs)
            teacher, own = ops.stop_gradient(log_probabilities(shares)), ops.log_softmax(net.logits(outputs))
            divergences = ops.sum(ops.exp(teacher) * (teacher - own), -1) * ops.sum(shares * known, -1)
            # A label that is ignored has no shares.
            loss = loss + weighted(self.beta, ops.sum(divergences) / ops.maximum(ops.sum(shares), 1))
        return loss


@dataclass(frozen=True)
class GenClient(ClientRule):
    def check(self, algorithm: Algorithm) -> None:
        if not isinstance(getattr(algorithm.aggregator, "channels", {}).get("heads"), Collect):
            raise SettingError(
                "FedGen's server needs each client's head, and not their aggregate. Give the aggregator of the "
                "updates as fedgen(..., aggregator=)."
            )

    def update(self, client: Client, broadcast: Nest, memory: Nest) -> tuple[Reply, Nest]:
        if kept := [name for name in client.head if name in client.personal]:
            raise SettingError(
                f"FedGen sends each client's head to the server, so {kept} cannot be personal."
            )
        row = {name: column[:1] for name, column in client.rows.items()}
        extras = {"generator": broadcast["generator"]} if "generator" in broadcast else {}
        if not extras:
            _require_linear_head(client, broadcast["weights"], row)
        result = client.train(broadcast["weights"], extras)
        [matrix], [offsets] = client.apply(linearised, result.weights, rows=row)
        head = {"matrix": matrix, "offsets": offsets, "counts": client.class_counts()}
        return self.end(result)[0] | {"heads": Channel(head, 1.0)}, memory


@dataclass(frozen=True)
class GenServer(ServerRule):
    hidden: int = 256
    steps: int = 50
    learning_rate: float = 3e-4
    decay: float = 0.98

    def broadcast(self, weights: Tree, state: Nest) -> Nest:
        sent = {"generator": fedgen_generator.frozen(state["generator"])} if "generator" in state else {}
        return super().broadcast(weights, state) | sent

    def apply(
        self, weights: Tree, state: Nest, channels: dict[str, Tree], turnout: Turnout
    ) -> tuple[Tree, Nest]:
        heads, rng = channels["heads"], np.random.default_rng(turnout.seed)
        adam = WeightDecay(Adam(self.learning_rate, epsilon=1e-8), 0.01)
        rate = self.learning_rate * self.decay**turnout.round
        _, classes, features = heads["matrix"].shape
        old = state.get("generator") or fedgen_generator.initial(classes, self.hidden, features, adam, rng)
        new = fedgen_generator.trained(old, heads, adam, rate, self.steps, rng)
        return super().apply(weights, state | {"generator": new}, channels, turnout)


def linearised(net: Any, batch: Any, local: Any) -> tuple[Any, Any]:
    """The head's slopes and its logits at zero, with a row for each class, whatever its layers and their layout."""
    features = net.features(*batch.inputs)
    logits = net.logits(net.head(features))
    if len(logits.shape) != 2:
        raise ModelError("FedGen needs one class for each row, and not one for each position.")
    classes = logits.shape[1]
    zeros, own = ops.floats(np.zeros((classes, *features.shape[1:])), features), np.eye(classes)
    slopes = ops.grad(lambda each: ops.sum(_centred(net, each) * ops.floats(own, logits)))(zeros)
    return ops.reshape(ops.floats(slopes), (1, classes, -1)), _centred(net, zeros[:1])


def probed(net: Any, batch: Any, local: Any) -> tuple[Any, Any]:
    """Random features, and the head's logits for them."""
    features = net.features(*batch.inputs)
    probes = ops.floats(2 * local.normal((BATCH, *features.shape[1:])), features)
    return ops.reshape(ops.floats(probes), (1, BATCH, -1)), _centred(net, probes)[None]


def _centred(net: Any, features: Any) -> Any:
    """Logits are known only up to a constant for each row, which after a softmax is not linear."""
    logits = net.logits(net.head(features))
    return logits - ops.mean(logits, -1, keepdims=True)


def _require_linear_head(client: Client, weights: Tree, row: Tree) -> None:
    # The head's own weights could hide a curve, if some are zero, or saturate a softmax. Signs keep variances valid.
    random = {
        name: np.copysign(client.rng.uniform(0.5, 1, w.shape), w) / np.sqrt(max(w.shape) if w.ndim > 1 else 1)
        for name in client.head
        if (w := weights[name]).dtype.kind not in "biu"
    }
    [matrix], [offsets] = client.apply(linearised, random, rows=row)
    [probes], [logits] = client.apply(probed, random, rows=row)
    if not np.abs(probes @ matrix.T + offsets - logits).max() <= 0.02 * np.abs(logits - offsets).max():
        raise ModelError(
            f"FedGen needs a linear head, and the one with the weights {list(client.head)} is not. End the model "
            "in a dense layer, with at most a softmax or sigmoid after it, and leave out fl.Model(..., head=)."
        )
