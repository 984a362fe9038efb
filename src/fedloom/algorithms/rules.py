"""What clients and server do around the training. The defaults are FedAvg's, and all arrays are NumPy's."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fedloom.aggregate import COUNTS, Aggregator, Channel, Cohort, Reply
from fedloom.algorithms.client import Client, ClientResult, ClientStart
from fedloom.algorithms.layers import is_count, moved
from fedloom.errors import SettingError, quoted
from fedloom.optim import SGD, Optimizer
from fedloom.optim.optimizer import check_optimizer, refuse_counting
from fedloom.trees import Nest, Tree

PLAIN = SGD(1.0)


class Turnout(NamedTuple):
    """The round, how many clients counted in it, their total weight, and how many clients there are."""

    round: int
    clients: int
    weight: float
    population: int | None
    seed: int = 0
    """For the server's random draws. The run's seed and the round fix it."""


@dataclass(frozen=True)
class ClientRule:
    """What a client does in a round. `memory` is its own, and empty at first.

    Its arguments' arrays are read-only. After a round, a client's memory is `state.memory[client_id]["client"]`. The
    channels "update", "buffers" and "counts" change the model's weights, and "control" is SCAFFOLD's.
    """

    def update(self, client: Client, broadcast: Nest, memory: Nest) -> tuple[Reply, Nest]:
        """The reply, and the client's new memory. Write it to read the client's rows, or to train more than once.

        It runs on worker threads, so it changes nothing outside itself.
        """
        return self.end(client.train(*self.begin(broadcast, memory)))

    def begin(self, broadcast: Nest, memory: Nest) -> ClientStart:
        """Where the client's training starts."""
        return ClientStart(broadcast["weights"], {})

    def end(self, result: ClientResult) -> tuple[Reply, Nest]:
        """The reply, and the client's new memory.

        In a rule that writes `update`, it sends the broadcast's weights minus the result's, so that it covers
        the trainings that led up to this one.
        """
        if not self.trains_once:
            result = result._from_broadcast()
        return reply_of(result.update, result.buffers, result.start.weights, result.weight), result.memory

    def statistics(self, client: Client) -> Tree:
        """What every client sends once, before the first round. Each array has an entry for each thing sent.

        They are joined over the clients, and every broadcast has them as `"statistics"`.
        """
        return {}

    @property
    def has_statistics(self) -> bool:
        """Whether the rule writes `statistics`."""
        return type(self).statistics is not ClientRule.statistics

    @property
    def trains_once(self) -> bool:
        """Whether `update` is only `begin`, training and `end`, so that clients can train in groups."""
        return type(self).update is ClientRule.update

    def check(self, algorithm: Any) -> None:
        """Raise a `SettingError` if the algorithm's other parts do not suit this rule."""

    def reply_bytes(self, update_bytes: int) -> int:
        """About how large a reply is."""
        return update_bytes

    @property
    def is_personal(self) -> bool:
        """Whether `weights_for` can differ from the server's weights."""
        return False

    def shared(self, weights: Tree) -> Tree:
        """Those of the model's weights that the server looks after."""
        return weights

    def weights_for(self, weights: Tree, memory: Nest) -> Tree:
        """The weights that the client would use itself."""
        return weights


def reply_of(update: Tree, buffers: Tree, weights: Tree, weight: float) -> Reply:
    """FedAvg's channels. Buffers that are whole numbers in `weights` go apart from the others."""
    floats = dict(buffers)
    counts = {name: floats.pop(name) for name in buffers if is_count(weights[name])}
    return {
        "update": Channel(update, weight),
        "buffers": Channel(floats, weight),
        COUNTS: Channel(counts, weight),
    }


@dataclass(frozen=True)
class ServerRule:
    """What the server sends out, and what it does with the aggregate.

    It has no network. To train one on the server, keep its weights in the state, and in `apply` step a `Simulation`
    of your own from `sim.init().with_weights(...)`, with `seed=turnout.seed`.
    """

    optimizer: Optimizer = PLAIN

    def __post_init__(self) -> None:
        check_optimizer("server_optimizer", self.optimizer)

    def check(self, cohort: Cohort) -> None:
        """Raise a `SettingError` if it cannot serve such a cohort."""

    def check_aggregator(self, aggregator: Aggregator) -> None:
        """Raise a `SettingError` if it would go wrong under this aggregator."""

    def init(self, parameters: Tree) -> Nest:
        """The server's state before the first round."""
        refuse_counting(self.optimizer, "the server's optimizer")
        return {"optimizer": self.optimizer.init(parameters)}

    def broadcast(self, weights: Tree, state: Nest) -> Nest:
        """What every client of the round is sent."""
        return {"weights": weights}

    def apply(
        self, weights: Tree, state: Nest, channels: dict[str, Tree], turnout: Turnout
    ) -> tuple[Tree, Nest]:
        """The new weights and state. The update is the optimizer's gradient."""
        _check_for_server(weights, state, channels)
        update, extras = channels["update"], self.optimizer.extras(turnout.round)
        stepped, optimizer = self.optimizer.step(
            update, state["optimizer"], {name: weights[name] for name in update}, extras
        )
        parameters = {name: np.asarray(array, weights[name].dtype) for name, array in stepped.items()}
        # Buffers bypass the optimizer, whose momentum could make a variance negative.
        changes = channels.get("buffers", {}) | channels.get(COUNTS, {})
        buffers = {name: moved(name, weights[name], change) for name, change in changes.items()}
        return weights | parameters | buffers, state | {"optimizer": optimizer}


def _check_for_server(weights: Tree, state: Nest, channels: dict[str, Tree]) -> None:
    if "optimizer" not in state:
        raise SettingError(
            'The server\'s state has no "optimizer". Add your own keys to it, as in super().init(parameters) | {...}.'
        )
    if "update" not in channels:
        raise SettingError(f'The server steps by the channel "update", but clients sent {list(channels)}.')
    for channel in ("update", "buffers", COUNTS):
        if unknown := [name for name in channels.get(channel, ()) if name not in weights]:
            raise SettingError(
                f"The channel {quoted(channel)} is for changes to the model's weights, and {quoted(unknown[0])} is "
                "none of them. Send it in a channel of another name."
            )
