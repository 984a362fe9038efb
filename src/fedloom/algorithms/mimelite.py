"""MimeLite: clients mimic a central optimizer, whose state only the server moves."""

from dataclasses import dataclass, replace

from fedloom.aggregate import Channel, Reply
from fedloom.algorithms.algorithm import Algorithm, Weighting
from fedloom.algorithms.averaging import AnyAggregator, fedavg
from fedloom.algorithms.client import Client
from fedloom.algorithms.rules import PLAIN, ClientRule, ServerRule, Turnout
from fedloom.errors import SettingError
from fedloom.optim import Accumulate, Optimizer, Warmup, Wrapper
from fedloom.trees import Nest, Tree


def mimelite(
    client_optimizer: Optimizer,
    server_optimizer: Optimizer = PLAIN,
    *,
    aggregator: AnyAggregator = None,
    weighting: Weighting = "examples",
) -> Algorithm:
    """MimeLite (Karimireddy et al., 2020): every local step uses the server's state of `client_optimizer`, frozen.

    Clients also send their full gradient at the server's weights, whose mean alone moves that state. Under
    `SGD(rate, momentum)` a step is `-rate * (g + momentum * m)`, and then `m = momentum * m + mean(gradient)`.

    The paper's momentum has a factor `1 - momentum`, so multiply its rate by that. It cannot go inside `personalize`.
    """
    base = fedavg(client_optimizer, aggregator=aggregator, weighting=weighting)
    return replace(
        base, client=MimeClient(client_optimizer), server=MimeServer(server_optimizer, client_optimizer)
    )


@dataclass(frozen=True)
class Frozen(Optimizer):
    """Steps from the state in its extras, and forgets what becomes of that."""

    optimizer: Optimizer

    @property
    def elementwise(self) -> bool:
        return False

    def extras(self, round: int) -> Nest:
        return self.optimizer.extras(round)

    def init(self, parameters: Tree) -> Nest:
        return {}

    def step(self, gradients: Tree, state: Nest, parameters: Tree, extras: Nest) -> tuple[Tree, Nest]:
        return self.optimizer.step(gradients, extras.get("frozen", {}), parameters, extras)[0], state


def frozen(optimizer: Optimizer) -> Optimizer:
    """Wrappers stay outside, since their state is the round's own, as the start is for `Proximal`."""
    if isinstance(optimizer, Wrapper):
        return replace(optimizer, optimizer=frozen(optimizer.optimizer))
    return Frozen(optimizer)


@dataclass(frozen=True)
class MimeClient(ClientRule):
    base: Optimizer

    def check(self, algorithm: Algorithm) -> None:
        if algorithm.client.is_personal:
            raise SettingError(
                "MimeLite cannot have personal layers: the server has no optimizer state for weights that it "
                "never sees. Use fedavgm or fedadam, whose state stays on the server."
            )
        if algorithm.client_optimizer != self.base:
            raise SettingError("MimeLite's client optimizer cannot be swapped. Call mimelite(...) again.")

    def update(self, client: Client, broadcast: Nest, memory: Nest) -> tuple[Reply, Nest]:
        result = client.train(
            broadcast["weights"], {"frozen": broadcast["base"]}, optimizer=frozen(self.base)
        )
        gradient = Channel(client.gradient(broadcast["weights"]), client.weight)
        return self.end(result)[0] | {"gradient": gradient}, memory

    def reply_bytes(self, update_bytes: int) -> int:
        return 2 * update_bytes


@dataclass(frozen=True)
class MimeServer(ServerRule):
    base: Optimizer = PLAIN

    def init(self, parameters: Tree) -> Nest:
        base = self.base
        while isinstance(base, Wrapper | Accumulate | Warmup):
            if isinstance(base, Accumulate | Warmup):
                raise SettingError(
                    "Accumulate and Warmup count a client's steps, so they cannot be MimeLite's optimizer, whose state "
                    "stands still on clients. For a rate that changes by round, give learning_rate a function."
                )
            base = base.optimizer
        return super().init(parameters) | {"base": base.init(parameters)}

    def broadcast(self, weights: Tree, state: Nest) -> Nest:
        return {"weights": weights, "base": state["base"]}

    def apply(
        self, weights: Tree, state: Nest, channels: dict[str, Tree], turnout: Turnout
    ) -> tuple[Tree, Nest]:
        base, gradient, extras = self.base, channels["gradient"], self.base.extras(turnout.round)
        parameters = {name: weights[name] for name in gradient}
        while isinstance(base, Wrapper):
            gradient = base.change(gradient, base.init(parameters), parameters, extras)
            base = base.optimizer
        _, moved = base.step(gradient, state["base"], parameters, extras)
        return super().apply(weights, state | {"base": moved}, channels, turnout)
