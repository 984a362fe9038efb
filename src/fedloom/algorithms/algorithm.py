"""The parts of an algorithm. Their defaults are FedAvg's, and all arrays here are NumPy's."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias, get_args

import numpy as np

from fedloom.aggregate import Aggregator, Channel, Mean, Reply
from fedloom.errors import SettingError
from fedloom.optim import SGD, Optimizer
from fedloom.trees import Nest, Tree

Weighting: TypeAlias = Literal["examples", "processed", "uniform"]


class ClientStart(NamedTuple):
    """The weights that a client trains from, and additions to its optimizer's `extras`."""

    weights: Tree
    extras: Nest


@dataclass(frozen=True)
class ClientResult:
    """What a client's training came to. `update` and `buffers` are start minus end."""

    update: Tree
    buffers: Tree
    weight: float
    steps: int
    broadcast: Nest
    memory: Nest
    start: ClientStart
    """With all of the optimizer's extras, such as `learning_rate`."""


@dataclass(frozen=True)
class ClientRule:
    """What a client does before and after its steps. `memory` is its own, and empty at first."""

    def begin(self, broadcast: Nest, memory: Nest) -> ClientStart:
        return ClientStart(broadcast["weights"], {})

    def end(self, result: ClientResult) -> tuple[Reply, Nest]:
        """The reply, and the client's new memory."""
        update, buffers = Channel(result.update, result.weight), Channel(result.buffers, result.weight)
        return {"update": update, "buffers": buffers}, result.memory


@dataclass(frozen=True)
class ServerRule:
    """What the server sends out, and what it does with the aggregate."""

    optimizer: Optimizer = field(default_factory=lambda: SGD(1.0))

    def __post_init__(self) -> None:
        _check_optimizer("server_optimizer", self.optimizer)

    def init(self, parameters: Tree) -> Nest:
        return {"optimizer": self.optimizer.init(parameters)}

    def broadcast(self, weights: Tree, state: Nest) -> Nest:
        return {"weights": weights}

    def apply(self, weights: Tree, state: Nest, channels: dict[str, Tree], round: int) -> tuple[Tree, Nest]:
        """The new weights and state. The update is the optimizer's gradient."""
        update = channels["update"]
        parameters, optimizer = self.optimizer.step(
            update, state["optimizer"], {name: weights[name] for name in update}, self.optimizer.extras(round)
        )
        # Buffers bypass the optimizer, whose momentum could make a variance negative.
        buffers = {name: _moved(weights[name], change) for name, change in channels["buffers"].items()}
        return weights | parameters | buffers, state | {"optimizer": optimizer}


@dataclass(frozen=True)
class Algorithm:
    """A federated algorithm, for any model on any engine.

    `weighting` is a client's vote: `"examples"` is its real rows, `"processed"` the rows that it trained
    on over all epochs, and `"uniform"` one each.
    """

    client_optimizer: Optimizer
    client: ClientRule = field(default_factory=ClientRule)
    aggregator: Aggregator = field(default_factory=Mean)
    server: ServerRule = field(default_factory=ServerRule)
    weighting: Weighting = "examples"

    def __post_init__(self) -> None:
        _check_optimizer("client_optimizer", self.client_optimizer)
        if not isinstance(self.aggregator, Aggregator):
            raise SettingError(
                f"aggregator must be one such as fl.aggregate.Mean(), not {self.aggregator!r}."
            )
        if self.weighting not in get_args(Weighting):
            raise SettingError(f"weighting must be one of {get_args(Weighting)}, not {self.weighting!r}.")

    @property
    def is_personal(self) -> bool:
        """Whether a client's own weights can differ from the server's."""
        return False

    def weights_for(self, weights: Tree, memory: Nest) -> Tree:
        """The weights that a client would use itself. `memory` is `state.memory.get(client_id, {})`."""
        return weights

    def weight(self, examples: int, processed: int) -> float:
        return float({"examples": examples, "processed": processed, "uniform": 1}[self.weighting])


def _moved(buffer: np.ndarray, change: np.ndarray) -> np.ndarray:
    if buffer.dtype.kind in "biu":
        return np.asarray(np.rint(buffer - change), buffer.dtype)
    return np.asarray(buffer - change, buffer.dtype)


def _check_optimizer(name: str, optimizer: object) -> None:
    if not isinstance(optimizer, Optimizer):
        kind = type(optimizer)
        raise SettingError(
            f"{name} must be one of fedloom's, such as fl.optim.SGD(0.1), not {kind.__module__}.{kind.__name__}."
        )
