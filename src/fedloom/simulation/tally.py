"""Loss and metrics, pooled over rows."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from fedloom.data.examples import Array
from fedloom.engines.engine import Engine, Labels, Scores
from fedloom.engines.feed import kind_of
from fedloom.engines.model import Head
from fedloom.errors import ModelError, quoted
from fedloom.metrics import Metric, Seen
from fedloom.metrics.metric import Kind, ratio

Measures = list[tuple[float, int, list[Any]]]
"""For each head: the sum of its losses, what that is to be divided by, and each metric's state."""


def measure(
    engine: Engine,
    targets: Sequence[Array],
    order: Array | slice,
    lengths: Array,
    scores: Sequence[Scores],
    heads: Sequence[Head] = (),
) -> Measures:
    """The measures of some batches, whose labels are `targets` in `order`. Any thread may call it.

    `heads` stand in for the model's own, to measure with other metrics.
    """
    measures = []
    for head, labels, target, score in zip(
        heads or engine.model.heads, engine.labels, targets, scores, strict=True
    ):
        assert score.losses is not None
        states = []
        if head.metrics:
            seen = _seen(labels, target[order], lengths, score)
            for metric in head.metrics:
                with _blamed(metric):
                    states.append(metric.measure(seen))
        count = len(score.losses) if score.mask is None else int(np.count_nonzero(score.mask))
        with np.errstate(invalid="ignore"):
            measures.append((float(score.losses.sum(dtype=np.float64)), count, states))
    return measures


class Tally:
    """Adds up measures in the order given."""

    def __init__(self, engine: Engine, heads: Sequence[Head] = ()) -> None:
        self._heads = heads or engine.model.heads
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
                    _put(
                        found,
                        head.prefix,
                        metric.name,
                        float("nan") if total is None else metric.result(total),
                    )
        return found


def result_of_each(
    engine: Engine, targets: Sequence[Array], lengths: Array, scores: Sequence[Scores], heads: Sequence[Head]
) -> list[dict[str, Any]]:
    """What a `Tally` of each batch by itself would give, in a few calls for all of them."""
    found: list[dict[str, Any]] = [{"loss": 0.0} for _ in lengths]
    starts = lengths.cumsum() - lengths
    for head, labels, target, score in zip(heads, engine.labels, targets, scores, strict=True):
        assert score.losses is not None
        counts, prefix = lengths, head.prefix
        if score.mask is not None:
            counts = np.add.reduceat(np.count_nonzero(score.mask.reshape(len(target), -1), axis=1), starts)
        with np.errstate(invalid="ignore"):
            means = ratio(np.add.reduceat(score.losses, starts, dtype=np.float64), counts)
        for row, mean in zip(found, means.tolist(), strict=True):
            row["loss"] += head.loss_weight * mean
            if prefix:
                row[f"{prefix}loss"] = mean
        for metric in head.metrics:
            with _blamed(metric):
                for row, value in zip(
                    found, metric.result_of_each(_seen(labels, target, lengths, score)), strict=True
                ):
                    _put(row, prefix, metric.name, value)
    return found


def read_as(labels: Labels, target: Array) -> Kind:
    """What the metrics take a target for. Under a loss of the user's own, a last sigmoid says yes or no."""
    kind = kind_of(labels, target)
    return "binary" if (labels.kind, kind, labels.activation) == (None, "values", "sigmoid") else kind


def _seen(labels: Labels, target: Array, lengths: Array, score: Scores) -> Seen:
    assert score.outputs is not None
    kind, logits = read_as(labels, target), labels.logits
    if kind == "classes" and target.dtype.kind == "f":
        target = target.argmax(-1)
    if logits is None and (labels.kind == "values" or labels.activation in ("sigmoid", "softmax")):
        logits = False
    return Seen(target, score.outputs, score.mask, lengths, kind, logits)


def _put(found: dict[str, Any], prefix: str, name: str, value: Any) -> None:
    if isinstance(value, dict):
        for key, each in value.items():
            _put(found, prefix, key, each)
    else:
        found[prefix + name] = value if type(value) in (float, list) else np.asarray(value).tolist()


@contextmanager
def _blamed(metric: Metric) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = error if isinstance(error, ModelError) else f"{type(error).__name__}: {error}"
        raise ModelError(f"The metric {quoted(metric.name)} failed: {cause}.") from error
