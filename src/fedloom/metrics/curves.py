"""What a classifier does at every threshold: precision against recall, calibration, and the best threshold."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fedloom.data.examples import Array
from fedloom.metrics.areas import Area, Histogram
from fedloom.metrics.metric import Seen
from fedloom.metrics.positions import Positions

RECALLS = np.linspace(0.01, 1, 100)
_BINS = 10


class Curve(NamedTuple):
    """One class against the rest: each distinct probability, falling, with its rows and the positives among them."""

    probabilities: Array
    rows: Array
    positives: Array

    def scores(self) -> dict[str, Array]:
        """For each probability, those of predicting the class from there up."""
        hits, chosen = self.positives.cumsum(), self.rows.cumsum()
        positives, negatives = hits[-1], chosen[-1] - hits[-1]
        with np.errstate(invalid="ignore", divide="ignore"):
            return {
                "precision": hits / chosen,
                "recall": hits / positives,
                "f1": 2 * hits / (positives + chosen),
                "balanced_accuracy": (hits / positives + 1 - (chosen - hits) / negatives) / 2,
            }

    def precisions(self) -> Array:
        """At the first threshold that reaches each of `RECALLS`."""
        scores = self.scores()
        return np.asarray(scores["precision"][np.searchsorted(scores["recall"], RECALLS - 1e-9)])

    def calibration(self) -> Array:
        """For each tenth of the probabilities: its rows, their probabilities' sum, and its positives."""
        bins = np.minimum(self.probabilities * _BINS, _BINS - 1).astype(np.intp)
        sums = self.rows, self.rows * self.probabilities, self.positives
        return np.array([np.bincount(bins, each, _BINS) for each in sums]).T

    def threshold(self, place: int) -> float:
        """Halfway from this probability to the next, so that rounding moves no row across it."""
        return float(np.append(self.probabilities, 0)[place : place + 2].mean())


@dataclass(frozen=True)
class Ranking(Area):
    """Its total gives a `Curve` for each class, or with `average="binary"` for the second of two."""

    def measure(self, seen: Seen) -> Histogram:
        Positions.of(seen).predicted()  # It raises if the outputs cannot be read as probabilities.
        return super().measure(seen)

    def curves(self, total: Histogram | None) -> list[Curve]:
        """None at all if an output is NaN."""
        from scipy.special import expit

        if total is None or total.broken:
            return []
        curve, log_odds, rows, positives = total.steps()
        own = (curve == number for number in range(total.curves))
        return [Curve(expit(log_odds[at]), rows[at], positives[at]) for at in own]
