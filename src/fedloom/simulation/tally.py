"""Loss and metrics, pooled over rows."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from fedloom.data.examples import Array
from fedloom.engines.engine import Engine, Scores
from fedloom.engines.feed import kind_of
from fedloom.errors import ModelError, quoted
from fedloom.metrics import Metric, Seen

Measures = list[tuple[float, int, list[Any]]]
"""For each head: the sum of its losses, what that is to be divided by, and each metric's state."""


def measure(
    engine: Engine, targets: Sequence[Array], order: Array | slice, lengths: Array, scores: Sequence[Scores]
) -> Measures:
    """The measures of some batches, whose labels are `targets` in `order`. Any thread may call it."""
    measures = []
    for head, labels, target, (losses, outputs, mask) in zip(
        engine.model.heads, engine.labels, targets, scores, strict=True
    ):
        assert losses is not None
        states = []
        if head.metrics:
            assert outputs is not None
            kind, target = kind_of(labels, target), target[order]
            if kind == "classes" and target.dtype.kind == "f":
                target = target.argmax(-1)
            seen = Seen(target, outputs, mask, lengths, kind, bool(labels.logits))
            for metric in head.metrics:
                with _blamed(metric):
                    states.append(metric.measure(seen))
        count = len(losses) if mask is None else int(np.count_nonzero(mask))
        with np.errstate(invalid="ignore"):
            measures.append((float(losses.sum(dtype=np.float64)), count, states))
    return measures


class Tally:
    """Adds up measures in the order given."""

    def __init__(self, engine: Engine) -> None:
        self._heads = engine.model.heads
        self._losses = [[0.0, 0] for _ in self._heads]
        self._totals: list[list[Any]] = [[None] * len(head.metrics) for head in self._heads]

    def add(self, measures: Measures) -> None:
        for head, pooled, totals, (loss, count, states) in zip(
            self._heads, self._losses, self._totals, measures, strict=True
        ):
            pooled[0] += loss
            pooled[1] += count
            for index, metric in enumerate(head.metrics):
                with _blamed(metric):
                    totals[index] = metric.merge(totals[index], states[index])

    def result(self) -> dict[str, Any]:
        """A flat dict of plain numbers and lists. With no rows, each is NaN."""
        found: dict[str, Any] = {"loss": 0.0}
        for head, (loss, count), totals in zip(self._heads, self._losses, self._totals, strict=True):
            mean = loss / count if count else float("nan")
            found["loss"] += head.loss_weight * mean
            if head.prefix:
                found[f"{head.prefix}loss"] = mean
            for metric, total in zip(head.metrics, totals, strict=True):
                with _blamed(metric):
                    value = float("nan") if total is None else metric.result(total)
                named = value if isinstance(value, dict) else {metric.name: value}
                found |= {head.prefix + name: _plain(each) for name, each in named.items()}
        return found


def _plain(value: Any) -> Any:
    array = np.asarray(value)
    return array.item() if array.size == 1 else array.tolist()


@contextmanager
def _blamed(metric: Metric) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = error if isinstance(error, ModelError) else f"{type(error).__name__}: {error}"
        raise ModelError(f"The metric {quoted(metric.name)} failed: {cause}.") from error
