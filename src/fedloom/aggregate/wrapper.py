"""Aggregators that change each reply and hand it to another aggregator."""

from abc import abstractmethod
from collections import Counter
from dataclasses import replace
from typing import Any, NamedTuple

from fedloom.aggregate.aggregator import Aggregate, Aggregator, Cohort, Reply, Turn
from fedloom.aggregate.function import as_aggregator
from fedloom.errors import SettingError
from fedloom.trees import Nest


class Changed(NamedTuple):
    """A client's reply as it goes on, what the client keeps, and numbers to add up over the round."""

    reply: Reply
    memory: Nest
    counts: dict[str, int]


class Wrapper(Aggregator):
    """Subclass it as a frozen dataclass with the field `inner`, and write `change`.

    The key `"inner"` of its state and memory belongs to the inner aggregator.
    """

    inner: Aggregator

    def __post_init__(self) -> None:
        object.__setattr__(self, "inner", as_aggregator("inner", self.inner))
        if self.inner.is_private and (reason := self.leak()):
            raise SettingError(f"{type(self).__name__} cannot go around DifferentialPrivacy: {reason}")

    @abstractmethod
    def change(self, reply: Reply, memory: Nest, client_id: str, turn: Turn) -> Changed:
        """What becomes of one client's reply. The arrays are not to be written to."""

    def conclude(self, counts: Counter[str], turn: Turn) -> tuple[Nest, dict[str, Any]]:
        """Its own next state and its metrics, from the sums of the clients' counts."""
        return turn.state, dict(counts)

    def leak(self) -> str | None:
        """Why it would void the guarantee of a private aggregator inside it, or None if it would not."""
        return "it may let one client's data change another's reply. If it never does, have its leak() return None."

    @property
    def needs_equal_votes(self) -> bool:
        return self.inner.needs_equal_votes

    @property
    def is_private(self) -> bool:
        return self.inner.is_private

    @property
    def merges(self) -> bool:
        return super().merges and self.inner.merges

    @property
    def parts(self) -> tuple[Aggregator, ...]:
        return (self.inner,)

    def upload_share(self, cohort: Cohort) -> float:
        return self.inner.upload_share(cohort)

    def check(self, cohort: Cohort) -> None:
        self.inner.check(cohort)

    def init(self) -> Nest:
        return {"inner": self.inner.init()}

    def encode(self, reply: Reply, memory: Nest, client_id: str, turn: Turn) -> tuple[Any, Nest]:
        reply, kept, counts = self.change(reply, memory, client_id, turn)
        message, inner = self.inner.encode(reply, memory.get("inner", {}), client_id, _inward(turn))
        return (counts, message), kept | {"inner": inner} if inner else kept

    def reduce(self, total: Any, message: Any) -> Any:
        counts, inner = total or (Counter(), None)
        counts.update(message[0])
        return counts, self.inner.reduce(inner, message[1])

    def merge(self, total: Any, other: Any) -> Any:
        total[0].update(other[0])
        return total[0], self.inner.merge(total[1], other[1])

    def finish(self, total: Any, turn: Turn) -> Aggregate | None:
        return self._around(self.inner.finish(total[1], _inward(turn)), total[0], turn)

    def idle(self, turn: Turn) -> Aggregate | None:
        return self._around(self.inner.idle(_inward(turn)), Counter(), turn)

    def _around(self, inner: Aggregate | None, counts: Counter[str], turn: Turn) -> Aggregate | None:
        if inner is None:
            return None
        state, metrics = self.conclude(counts, turn)
        return replace(inner, state=state | {"inner": inner.state}, metrics=metrics | inner.metrics)


def layers_of(aggregator: Aggregator) -> list[Aggregator]:
    """An aggregator and those inside it, outermost first."""
    return [aggregator, *(layer for part in aggregator.parts for layer in layers_of(part))]


def _inward(turn: Turn) -> Turn:
    # A state may come from rounds under another aggregator.
    return turn._replace(state=turn.state.get("inner", {}))


def inmost_state(aggregator: Aggregator, state: Nest) -> Nest:
    """That of the last of its `layers_of`."""
    for _ in layers_of(aggregator)[1:]:
        state = state.get("inner", {})
    return state
