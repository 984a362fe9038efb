"""Perplexity."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fedloom.data.examples import Array
from fedloom.metrics.counted import Counted
from fedloom.metrics.metric import Seen
from fedloom.metrics.positions import Positions

_VALUES_AT_ONCE = 2**20


class Likelihoods(NamedTuple):
    """Stands in for `Seen` where the loss is the labels' negative log-likelihood, so that no output is copied."""

    losses: Array
    """Of each row, summed over its positions."""
    counts: Array
    lengths: Array


@dataclass(frozen=True)
class Perplexity(Counted):
    """The exponential of the mean negative log-likelihood, over all the positions that count."""

    higher_is_better = False

    def sums(self, at: Positions) -> Array:
        true, losses = at.true(), np.empty(len(at.outputs))
        for start in range(0, len(true), step := 1 + _VALUES_AT_ONCE // at.width):
            some = slice(start, start + step)
            losses[some] = -np.take_along_axis(at.log_probabilities(some), true[some, None], 1)[:, 0]
        return np.array([at.total(losses), at.total()]).T

    def results(self, sums: Array) -> Array:
        with np.errstate(over="ignore"):
            return np.asarray(np.exp(super().results(sums)))

    def measure(self, seen: Seen | Likelihoods) -> Array:
        if isinstance(seen, Seen):
            return super().measure(seen)
        return np.array([each.sum(dtype=np.float64) for each in (seen.losses, seen.counts)])

    def result_of_each(self, seen: Seen | Likelihoods) -> list[Any]:
        if isinstance(seen, Seen):
            return super().result_of_each(seen)
        sums = np.add.reduceat(seen[:2], seen.lengths.cumsum() - seen.lengths, 1, dtype=np.float64)
        return list(self.results(sums.T).tolist())
