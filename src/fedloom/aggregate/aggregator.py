"""The interface of an aggregator, and what passes through it. All arrays here are NumPy's."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from fedloom.secret import Secrets
from fedloom.trees import Nest, Tree, each


class Channel(NamedTuple):
    """One thing that a client sends, and its weight among the clients."""

    value: Tree
    weight: float


Reply: TypeAlias = dict[str, Channel]
"""All that a client sends, by channel. Every client of a round sends the same channels."""

COUNTS = "counts"
"""The channel for bookkeeping, such as integer buffers. It is never clipped, compressed or made private."""
CONTROL = "control"
"""The channel for changes to a sum that the server keeps, in which any error would stay for good."""


def arrays_of(reply: Reply) -> list[Any]:
    """The arrays of every channel but the counts."""
    return [array for name, channel in reply.items() if name != COUNTS for array in channel.value.values()]


def map_arrays(function: Callable[[Any], Any], reply: Reply) -> Reply:
    """The reply with `function` of each array but the counts."""
    return {
        name: channel if name == COUNTS else Channel(each(function, channel.value), channel.weight)
        for name, channel in reply.items()
    }


class Cohort(NamedTuple):
    """What is known of a round's clients before they train. None is "not known"."""

    size: int | None
    expected: int | None
    """`clients_per_round`, or else the population. Unlike `size`, it is the same in every round."""
    population: int | None
    chance: float | None
    """The probability that a client is drawn, independently of the others; 1 for clients chosen by hand."""
    reply_bytes: int = 0
    separation: int | None = None
    """The fewest rounds from a client's part to its next, if clients come in turn."""
    order: int = 0
    """A digest of the order in which they do."""


class Turn(NamedTuple):
    """Where an aggregator is running, with its own state before the round."""

    seed: int
    round: int
    state: Nest
    cohort: Cohort
    blank: Callable[[], Reply]
    """Makes a reply of the round's form."""
    secrets: Secrets | None = None
    """What privacy's noise is drawn from, in `finish` and `idle`. With None, it is fresh."""


@dataclass(frozen=True)
class Aggregate:
    """One value for each channel, the aggregator's next state, and its additions to the round's metrics."""

    channels: dict[str, Tree]
    state: Nest
    metrics: dict[str, Any] = field(default_factory=dict)
    denominator: int | None = None
    """What the server is told in place of the number of clients and their weight, if those are secret."""


class Aggregator(ABC):
    """Sees a round's clients one at a time, in the cohort's order. It never sees one of weight 0."""

    @property
    def needs_equal_votes(self) -> bool:
        """Whether it is valid only with uniform weighting."""
        return False

    @property
    def is_private(self) -> bool:
        """Whether it reports a privacy guarantee, which the rest of the simulation must not break."""
        return False

    @property
    def is_mean(self) -> bool:
        """Whether it gives the weighted mean of what the clients send, as SCAFFOLD's control variate needs."""
        return False

    @property
    def merges(self) -> bool:
        """Whether a cluster's workers may `encode` and `reduce` their own clients, and send a total each.

        Otherwise they send every reply, and all of the aggregator runs in the user's process. A user's class
        has to define `merge` itself: one that it inherits knows nothing of what else it has changed.
        """
        kind = type(self)
        is_own = "merge" in vars(kind) or kind.__module__.startswith("fedloom.")
        return is_own and kind.merge is not Aggregator.merge

    @property
    def parts(self) -> tuple["Aggregator", ...]:
        """The aggregators that it hands replies to."""
        return ()

    def upload_share(self, cohort: Cohort) -> float:
        """About how much of a reply's bytes a client sends, for a clock."""
        return 1.0

    def check(self, cohort: Cohort) -> None:  # noqa: B027
        """Raise a `SettingError` if it cannot serve such a cohort. Called before any training."""

    def init(self) -> Nest:
        """The state before the first round."""
        return {}

    def encode(self, reply: Reply, memory: Nest, client_id: str, turn: Turn) -> tuple[Any, Nest]:
        """The message that one client makes of its reply for `reduce`, and what it keeps for next time."""
        return reply, memory

    @abstractmethod
    def reduce(self, total: Any, message: Any) -> Any:
        """Fold one more message into `total`, which is None at first and may be changed in place."""

    def merge(self, total: Any, other: Any) -> Any:
        """The total of two groups of clients, from the total of each. `total` may be changed in place."""
        raise NotImplementedError

    @abstractmethod
    def finish(self, total: Any, turn: Turn) -> Aggregate | None:
        """The round's result, or None to leave the model and the clients' memory as they were."""

    def idle(self, turn: Turn) -> Aggregate | None:
        """The result of a round in which no client counts."""
        return None
