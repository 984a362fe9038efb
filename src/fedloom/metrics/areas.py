"""The areas under the ROC and precision-recall curves.

A state holds one sortable 64-bit key for each score: its curve, its leading bits, and whether it is a
positive. A total counts the distinct keys. So it is exact until there are too many of them, and from then on
drops the scores' last bits, which makes bins that are as narrow as the room allows wherever the scores lie.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedloom.data.examples import Array
from fedloom.errors import ModelError
from fedloom.metrics.counted import Average, averaged, check_binary
from fedloom.metrics.metric import Metric, Seen, ratio
from fedloom.metrics.positions import Positions, require_axis

_SCORE_BITS = 44
_MOST_CURVES = 2 ** (63 - _SCORE_BITS)
_MOST_KEYS = 2**18
_KEYS_A_CURVE = 2**13
_MOST_HELD = 2**24


@dataclass
class Histogram:
    curves: int
    broken: bool = False
    waiting: list[Array] = field(default_factory=list)
    """Keys that are still to be counted."""
    waiting_keys: int = 0
    keys: Array = field(default_factory=lambda: np.zeros(0, np.uint64))
    counts: Array = field(default_factory=lambda: np.zeros(0))
    dropped_bits: int = 0

    @property
    def room(self) -> int:
        return max(_MOST_KEYS, self.curves * _KEYS_A_CURVE)

    def add(self, other: "Histogram") -> None:
        self.broken |= other.broken
        self.waiting += other.waiting
        self.waiting_keys += other.waiting_keys
        self.dropped_bits = max(self.dropped_bits, other.dropped_bits)
        if not len(self.keys):
            self.keys, self.counts = other.keys, other.counts
        elif len(other.keys):
            self._count(other.keys, other.counts)
        if self.waiting_keys > min(self.room, _MOST_HELD):
            self.settle()

    def settle(self) -> None:
        if self.waiting_keys:
            self._count(*np.unique(self._coarse(np.concatenate(self.waiting)), return_counts=True))
        self.waiting, self.waiting_keys = [], 0

    def steps(self) -> tuple[Array, Array, Array, Array]:
        """For each distinct score of each curve, falling: its curve, the score, its rows and its positives."""
        self.settle()
        starts = _starts(self.keys >> 1)
        keys = (self.keys[starts] >> 1).astype(np.int64)
        distance = (1 << _SCORE_BITS - 1) - keys % (1 << _SCORE_BITS)
        scores = np.sign(distance) * (np.abs(distance) << 64 - _SCORE_BITS).view(np.float64)
        rows, positives = (np.add.reduceat(x, starts) for x in (self.counts, self.counts * (self.keys & 1)))
        return keys >> _SCORE_BITS, scores, rows, positives

    def _coarse(self, keys: Array) -> Array:
        return np.asarray(keys & ~np.uint64((1 << self.dropped_bits) - 1 << 1))

    def _count(self, keys: Array, counts: Array) -> None:
        keys, counts = np.concatenate([self.keys, keys]), np.concatenate([self.counts, counts])
        while True:
            # A stable sort is the fast one on keys that are nearly in order.
            order = np.argsort(keys := self._coarse(keys), kind="stable")
            starts = _starts(keys[order])
            keys, counts = keys[order[starts]], np.add.reduceat(counts[order], starts)
            self.keys, self.counts = keys, counts
            if len(keys) <= self.room:
                break
            self.dropped_bits += 1
        if len(keys) > _MOST_HELD:
            raise ModelError(
                f"its {self.curves:,} classes have over {_MOST_HELD:,} distinct scores, which is the limit. "
                'Score fewer rows, or use a metric such as "top_5_accuracy"'
            )


@dataclass(frozen=True)
class Area(Metric):
    name: str
    curve: str
    """Which of roc_auc and pr_auc."""
    average: Average
    higher_is_better = True

    def measure(self, seen: Seen) -> Histogram:
        keys = self._keys(at := Positions.of(seen))
        return Histogram(self._curves(at), bool(len(at.broken())), [keys], len(keys))

    def merge(self, total: Histogram | None, state: Histogram) -> Histogram:
        total = total or Histogram(state.curves)
        total.add(state)
        return total

    def result(self, total: Histogram) -> Any:
        total.settle()
        areas = self._areas(total.keys, total.counts, total.curves)
        areas = np.where(total.broken, np.nan, areas)
        return averaged(areas[None], self.average)[0].tolist()

    def result_of_each(self, seen: Seen) -> list[Any]:
        at = Positions.of(seen, apart=True)
        if (curves := at.groups * self._curves(at)) > _MOST_CURVES:
            return super().result_of_each(seen)
        keys = np.sort(self._keys(at))
        areas = self._areas(keys, np.ones(len(keys)), curves).reshape(at.groups, -1)
        areas[at.broken()] = np.nan
        return list(averaged(areas, self.average).tolist())

    def _curves(self, at: Positions) -> int:
        if at.multi_label:
            require_axis(at.seen)
        if self.average == "binary":
            check_binary(at, self.curve)
        if at.classes > _MOST_CURVES:
            raise ModelError(f"it takes at most {_MOST_CURVES:,} classes")
        return 1 if self.average == "binary" else at.classes

    def _keys(self, at: Positions) -> Array:
        curves, true, ranks = self._curves(at), at.true(), at.ranks()
        positive = true if at.multi_label else true[:, None] == np.arange(at.classes)
        ranks = np.hstack([-ranks, ranks]) if at.width == 1 else ranks
        curve = (at.group[:, None] * curves + np.arange(curves)).astype(np.uint64)
        keys = (curve << _SCORE_BITS | _falling(ranks[:, -curves:])) << 1 | positive[:, -curves:]
        return np.asarray(keys.ravel())

    def _areas(self, keys: Array, counts: Array, curves: int) -> Array:
        """Each curve's area, from keys in order. Equal scores make one step of a curve."""
        if not len(keys):
            return np.full(curves, np.nan)
        steps = _starts(keys >> 1)
        curve = (keys[steps] >> _SCORE_BITS + 1).astype(np.intp)
        rows, hits = np.add.reduceat(counts, steps), np.add.reduceat(counts * (keys & 1), steps)
        all_rows, positives = np.bincount(curve, rows, curves), np.bincount(curve, hits, curves)
        hits_so_far = hits.cumsum() - (positives.cumsum() - positives)[curve]
        if self.curve == "roc_auc":
            pairs = np.bincount(curve, (rows - hits) * (hits_so_far - hits / 2), curves)
            return ratio(pairs, positives * (all_rows - positives))
        rows_so_far = rows.cumsum() - (all_rows.cumsum() - all_rows)[curve]
        return ratio(np.bincount(curve, hits * hits_so_far / rows_so_far, curves), positives)


def _falling(scores: Array) -> Array:
    """The leading bits of 64-bit floats, as whole numbers that fall as the floats rise."""
    bits = (np.abs(scores).view(np.uint64) + (1 << 63 - _SCORE_BITS)) >> 64 - _SCORE_BITS
    zero = np.uint64(1 << _SCORE_BITS - 1)
    return np.where(scores < 0, zero + bits, zero - bits)


def _starts(ordered: Array) -> Array:
    """Where each run of equal values begins."""
    first = np.ones(len(ordered), bool)
    first[1:] = ordered[1:] != ordered[:-1]
    return np.flatnonzero(first)
