"""The metrics that follow from a few sums over the positions."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from fedloom.data.examples import Array
from fedloom.errors import ModelError
from fedloom.metrics.metric import Metric, Seen, ratio
from fedloom.metrics.positions import Positions, require_axis

Average: TypeAlias = Literal["binary", "macro", "micro", "weighted", "per_class"]

_MOST_MATRIX_CLASSES = 4096


@dataclass(frozen=True)
class Counted(Metric):
    """Its sums and results have a leading axis of groups, so many clients cost no more calls than one."""

    name: str
    higher_is_better = True

    @abstractmethod
    def sums(self, at: Positions) -> Array:
        """Each group's state."""

    def results(self, sums: Array) -> Array:
        return ratio(sums[:, 0], sums[:, 1])

    def measure(self, seen: Seen) -> Array:
        return np.asarray(self._sums(Positions.of(seen))[0])

    def result(self, total: Array) -> Any:
        return self.results(total[None])[0].tolist()

    def result_of_each(self, seen: Seen) -> list[Any]:
        return list(self.results(self._sums(Positions.of(seen, apart=True))).tolist())

    def _sums(self, at: Positions) -> Array:
        sums = self.sums(at).astype(np.float64, copy=False)
        sums[at.broken()] = np.nan
        return sums


class Accuracy(Counted):
    def sums(self, at: Positions) -> Array:
        right = at.true() == at.predicted()
        return np.array([at.total(right.mean(-1) if at.multi_label else right), at.total()]).T


@dataclass(frozen=True)
class TopK(Counted):
    k: int

    def sums(self, at: Positions) -> Array:
        if at.multi_label or self.k >= at.width:
            raise ModelError(f'it needs one true class among more than {self.k} outputs. Use "accuracy"')
        true = at.true()[:, None]
        own = np.take_along_axis(at.outputs, true, -1)
        # Of equal scores the higher class comes first, as in scikit-learn.
        ahead = (at.outputs > own) | ((at.outputs == own) & (np.arange(at.width) > true))
        return np.array([at.total(ahead.sum(-1) < self.k), at.total()]).T


@dataclass(frozen=True)
class MeanError(Counted):
    power: int
    root: bool = False
    higher_is_better = False

    def sums(self, at: Positions) -> Array:
        errors, known = np.abs(at.errors()) ** self.power, at.labels == at.labels
        return np.array([at.total(np.where(known, errors, 0).sum(-1)), at.total(known.sum(-1))]).T

    def results(self, sums: Array) -> Array:
        return np.sqrt(super().results(sums)) if self.root else super().results(sums)


class ClassCounts(Counted):
    """For each class, the positions that were rightly given it, that have it, and that were given it."""

    def sums(self, at: Positions) -> Array:
        true, predicted = at.true(), at.predicted()
        hits = at.by_class(true & predicted) if at.multi_label else at.by_class(true, true == predicted)
        return np.stack([hits, at.by_class(true), at.by_class(predicted)], axis=1)

    def results(self, sums: Array) -> Array:
        return sums


@dataclass(frozen=True)
class ClassScore(ClassCounts):
    score: str
    """Which of precision, recall, f1 and iou."""
    average: Average

    def sums(self, at: Positions) -> Array:
        if self.average != "micro" and at.multi_label:
            require_axis(at.seen)
        if self.average == "binary":
            check_binary(at, self.score)
        # A fourth row marks the classes that a macro average covers: as in scikit-learn, those that come up.
        sums = super().sums(at)
        covered = sums[:, 1] + sums[:, 2] + at.multi_label * at.total()[:, None]
        return np.concatenate([sums, covered[:, None]], axis=1)

    def results(self, sums: Array) -> Array:
        hits, true, predicted, covered = sums.swapaxes(0, 1)
        both = true + predicted
        whole = {"precision": predicted, "recall": true, "f1": both / 2, "iou": both - hits}[self.score]
        if self.average == "micro":
            return ratio(hits.sum(-1), whole.sum(-1))
        if self.average in ("macro", "weighted"):
            weights = true if self.average == "weighted" else np.sign(covered)
            return ratio((np.nan_to_num(ratio(hits, whole)) * weights).sum(-1), weights.sum(-1))
        return averaged(ratio(hits, whole), self.average)


@dataclass(frozen=True)
class Overlap(ClassScore):
    """Dice or IoU by its bare name: of the foreground among two classes, and otherwise the mean over the classes."""

    def sums(self, at: Positions) -> Array:
        sums = super().sums(at)
        return sums if at.multi_label or at.classes > 2 else sums[..., 1:]


@dataclass(frozen=True)
class ConfusionMatrix(Metric):
    """A state lists only the cells that came up, since a client seldom has as many rows as the matrix has cells."""

    name: str

    def measure(self, seen: Seen) -> tuple[tuple[int, ...], Any]:
        at = Positions.of(seen)
        true, predicted = at.true(), at.predicted()
        shape: tuple[int, ...]
        if at.multi_label:
            require_axis(seen)
            shape, cells = (at.width, 2, 2), 4 * np.arange(at.width) + 2 * true + predicted
        elif at.classes > _MOST_MATRIX_CLASSES:
            raise ModelError(
                f"it takes at most {_MOST_MATRIX_CLASSES:,} classes, and the model has {at.classes:,}. "
                'Use "recall_per_class" and "precision_per_class"'
            )
        else:
            shape, cells = (at.classes, at.classes), true * at.classes + predicted
        return shape, None if len(at.broken()) else np.unique(cells, return_counts=True)

    def merge(self, total: Array | None, state: tuple[tuple[int, ...], Any]) -> Array:
        shape, counted = state
        if counted is None:
            return np.full(shape, np.nan)
        total = np.zeros(shape, np.int64) if total is None else total
        total.reshape(-1)[counted[0]] += counted[1]
        return total

    def result(self, total: Array) -> Any:
        return total.tolist()


def check_binary(at: Positions, name: str) -> None:
    if at.multi_label or at.width > 2:
        raise ModelError(
            f"it is for two classes, but the model has {at.width} {'labels' if at.multi_label else 'classes'}. "
            f'Choose "{name}_macro" or "{name}_per_class"'
            + (f', or else "{name}_micro" or "{name}_weighted"' if "auc" not in name else "")
        )


def averaged(by_class: Array, average: Average) -> Array:
    if average == "macro":
        return ratio(np.nansum(by_class, -1), np.count_nonzero(~np.isnan(by_class), -1))
    return by_class[:, -1] if average == "binary" else by_class
