"""The interface of an aggregator, and what passes through it. All arrays here are NumPy's."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from fedloom.trees import Nest, Tree


class Channel(NamedTuple):
    """One thing that a client sends, and its weight among the clients."""

    value: Tree
    weight: float


Reply: TypeAlias = dict[str, Channel]
"""All that a client sends, by channel. Every client of a round sends the same channels."""


@dataclass(frozen=True)
class Turn:
    """Where an aggregator is running: the run's seed, the round, and its own state before the round."""

    seed: int
    round: int
    state: Nest


@dataclass(frozen=True)
class Aggregate:
    """One value for each channel, the aggregator's next state, and its additions to the round's metrics."""

    channels: dict[str, Tree]
    state: Nest
    metrics: dict[str, Any] = field(default_factory=dict)


class Aggregator(ABC):
    """Sees a round's clients one at a time, in the cohort's order."""

    def init(self) -> Nest:
        """The state before the first round."""
        return {}

    def encode(self, reply: Reply, memory: Nest, client_id: str, turn: Turn) -> tuple[Reply, Nest]:
        """What one client does to its reply before sending it, and what it remembers for next time."""
        return reply, memory

    @abstractmethod
    def reduce(self, total: Any, reply: Reply) -> Any:
        """Fold one more reply into `total`, which is None at first and may be changed in place."""

    @abstractmethod
    def finish(self, total: Any, turn: Turn) -> Aggregate:
        """The round's result."""
