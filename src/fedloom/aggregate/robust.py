"""Aggregators that a minority of bad clients cannot drag away. All clients count alike, whatever their weights."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedloom.aggregate.aggregator import Aggregate, Cohort, Reply, Turn, arrays_of
from fedloom.aggregate.stack import Replies, Stack, blocks
from fedloom.errors import SettingError, real_number, warn, whole_number
from fedloom.trees import Tree, each


class _NeedsClients(Stack):
    """Protects only a round with enough clients, and takes no step in any other."""

    @property
    @abstractmethod
    def _fewest(self) -> int: ...

    @abstractmethod
    def _combine(self, total: Replies, turn: Turn) -> Aggregate: ...

    def check(self, cohort: Cohort) -> None:
        if cohort.size is not None and cohort.size < self._fewest:
            raise SettingError(f"{self._too_few(cohort.size)} Use more clients, or another aggregator.")
        super().check(cohort)

    def finish(self, total: Replies, turn: Turn) -> Aggregate | None:
        if len(total) >= self._fewest:
            return self._combine(total, turn)
        warn(f"Round {turn.round} left the model as it was. {self._too_few(len(total))}")
        return None

    def _too_few(self, count: int) -> str:
        return f"{self} needs at least {self._fewest} clients in a round, not {count}."


@dataclass(frozen=True)
class Median(Stack):
    """The median of each coordinate over the clients (Yin et al., 2018).

    Clients count equally, whatever their weights, as they do under `TrimmedMean` and `Krum`. If drop-outs leave too
    few for those two, the round warns and changes nothing.
    """

    def finish(self, total: Replies, turn: Turn) -> Aggregate:
        return Aggregate(_middle(list(total.values()), (len(total) - 1) // 2), turn.state)


@dataclass(frozen=True)
class TrimmedMean(_NeedsClients):
    """Each coordinate's mean without its `floor(fraction * n)` lowest and as many highest (Yin et al., 2018).

    A `fraction` above 0 trims at least one client at either end, so a round needs three.
    """

    fraction: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "fraction", real_number("fraction", self.fraction, 0, 0.5))

    @property
    def _fewest(self) -> int:
        return 3 if self.fraction else 1

    def _combine(self, total: Replies, turn: Turn) -> Aggregate:
        # 0.29 * 100 is a hair under 29.
        cut = max(int(self.fraction * len(total) + 1e-9), int(self.fraction > 0))
        return Aggregate(_middle(list(total.values()), min(cut, (len(total) - 1) // 2)), turn.state)


@dataclass(frozen=True)
class Krum(_NeedsClients):
    """Krum (Blanchard et al., 2017), for up to `attackers` bad clients among `n >= 2 * attackers + 3`.

    A client's score is the sum of the squared distances to its `n - attackers - 2` nearest neighbours. The
    result is the mean of the `keep` clients of lowest score: Multi-Krum, if that is more than one. Their ids
    are the metric `selected`.
    """

    attackers: int
    keep: int = 1

    def __post_init__(self) -> None:
        whole_number("attackers", self.attackers, 0)
        whole_number("keep", self.keep)

    def _combine(self, total: Replies, turn: Turn) -> Aggregate:
        # The first of each sorted row is the client itself.
        nearest = np.sort(_squared_distances(list(total.values())))[:, 1 : len(total) - self.attackers - 1]
        ids = list(total)
        selected = [ids[index] for index in sorted(np.argsort(nearest.sum(1), kind="stable")[: self.keep])]
        channels = _coordinatewise(lambda block: block.mean(0), [total[key] for key in selected])
        return Aggregate(channels, turn.state, {"selected": selected})

    @property
    def _fewest(self) -> int:
        return max(2 * self.attackers + 3, self.attackers + self.keep)


def _middle(replies: Sequence[Reply], cut: int) -> dict[str, Tree]:
    def middle(block: np.ndarray) -> Any:
        # NumPy sorts rows with vector instructions, several times faster than it partitions columns.
        rows = block.T.copy()
        rows.sort()
        kept = rows[:, cut : len(block) - cut]
        return kept.T.copy().mean(0) if kept.shape[1] <= 2 else kept.mean(1)

    return _coordinatewise(middle, replies)


def _coordinatewise(function: Callable[[np.ndarray], Any], replies: Sequence[Reply]) -> dict[str, Tree]:
    def combine(*arrays: Any) -> np.ndarray:
        return np.concatenate([function(block) for block in blocks(arrays)]).reshape(np.shape(arrays[0]))

    return {name: each(combine, *(reply[name].value for reply in replies)) for name in replies[0]}


def _squared_distances(replies: Sequence[Reply]) -> np.ndarray:
    products = np.zeros((len(replies), len(replies)))
    for arrays in zip(*map(arrays_of, replies), strict=True):
        for block in blocks(arrays):
            wide = block.astype(np.float64)
            products += wide @ wide.T
    squares = products.diagonal()
    return np.asarray(np.maximum(squares[:, None] + squares - 2 * products, 0))
