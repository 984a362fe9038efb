"""The coefficient of determination."""

from dataclasses import dataclass

import numpy as np

from fedloom.data.examples import Array
from fedloom.metrics.counted import averaged
from fedloom.metrics.metric import Metric, Seen, ratio
from fedloom.metrics.positions import Positions


@dataclass(frozen=True)
class R2(Metric):
    """`1 - squared errors / squared distances from the labels' mean`, averaged over the outputs whose labels vary.

    A state has each output's count, mean, and those two sums. Sums of squares about 0 would cancel.
    """

    name: str
    higher_is_better = True

    def measure(self, seen: Seen) -> Array:
        at = Positions.of(seen)
        errors, labels = at.errors(), at.labels.astype(np.float64)
        count = (known := labels == labels).sum(0)
        # From one of the labels, so that a constant has a variance of exactly 0.
        origin = np.where(count, labels.max(0, where=known, initial=-np.inf), 0)
        mean = origin + (labels - origin).sum(0, where=known) / np.maximum(count, 1)
        return np.array([count, mean, *(np.square(x).sum(0, where=known) for x in (labels - mean, errors))])

    def merge(self, total: Array | None, state: Array) -> Array:
        if total is None:
            return state
        merged: Array = total + state
        shift, share = state[1] - total[1], state[0] / np.maximum(merged[0], 1)
        merged[1] = total[1] + shift * share
        merged[2] += shift**2 * total[0] * share
        return merged

    def result(self, total: Array) -> float:
        by_output = 1 - ratio(total[3], total[2])
        return float("nan") if np.isnan(total[3]).any() else float(averaged(by_output[None], "macro")[0])
