"""Losses and metrics, pooled over rows. Training and every kind of evaluation report through here."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from math import nan
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fedloom.data.examples import Array
from fedloom.engines.engine import Engine, Labels, Scores
from fedloom.engines.layout import align, classes_last
from fedloom.engines.model import Head
from fedloom.engines.sequences import padded_labels
from fedloom.errors import ModelError, SettingError, quoted
from fedloom.metrics import Metric, Seen
from fedloom.metrics.areas import Area
from fedloom.metrics.counted import Counted
from fedloom.metrics.likelihood import Likelihoods, Perplexity
from fedloom.metrics.metric import ratio

Term: TypeAlias = int | str
"""A mean over rows: a head's loss, by the head's place; "loss", if the model has its own; or "objective"."""

_MOVED = Ellipsis


class Measures(NamedTuple):
    sums: dict[Term, tuple[float, float]]
    """What each term adds up to, and what that is to be divided by."""
    states: list[Any]
    """One for each metric, head by head."""


def measure(
    engine: Engine,
    targets: Sequence[Array],
    order: Array | slice,
    lengths: Array,
    scores: Sequence[Scores],
    heads: Sequence[Head] = (),
) -> Measures:
    """The measures of some batches, whose labels as given are `targets` in `order`. Any thread may call it.

    `heads` stand in for the model's own, to measure with other metrics.
    """
    with np.errstate(invalid="ignore"):
        terms, seen = _by_row(engine, heads or engine.model.heads, targets, order, lengths, scores)
        sums = {
            term: (float(values.sum(dtype=np.float64)), float(counts.sum(dtype=np.float64)))
            for term, (values, counts) in terms.items()
        }
    return Measures(sums, [_call(metric, metric.measure, rows) for metric, rows in seen])


def append_measures(engine: Engine, held: list[Measures], new: Measures) -> None:
    """Add to a client's measures. States as large as a vocabulary or an image move into the newest."""
    for index, metric in enumerate(_metrics(engine.model.heads) if held else ()):
        if isinstance(metric, Counted | Area):
            earlier, held[-1].states[index] = metric.merge(None, held[-1].states[index]), _MOVED
            new.states[index] = _call(metric, metric.merge, earlier, new.states[index])
    held.append(new)


class Tally:
    """Adds up measures in the order given."""

    def __init__(self, engine: Engine, heads: Sequence[Head] = ()) -> None:
        self.heads = heads or engine.model.heads
        self._sums: dict[Term, tuple[float, float]] = {}
        self.totals: list[Any] = [None] * len(_metrics(self.heads))
        """Each metric's merged states."""

    def add(self, measures: Measures) -> None:
        for term, (value, count) in measures.sums.items():
            values, counts = self._sums.get(term, (0.0, 0.0))
            self._sums[term] = values + value, counts + count
        for index, (metric, state) in enumerate(zip(_metrics(self.heads), measures.states, strict=True)):
            if state is not _MOVED:
                self.totals[index] = _call(metric, metric.merge, self.totals[index], state)

    def result(self) -> dict[str, Any]:
        """A flat dict of plain numbers and lists. With no rows, each is NaN."""
        means = {term: values / counts if counts else nan for term, (values, counts) in self._sums.items()}
        totals = zip(_metrics(self.heads), self.totals, strict=True)
        results = (nan if total is None else _call(metric, metric.result, total) for metric, total in totals)
        return _by_name(self.heads, means, results)


def result_of_each(
    engine: Engine, targets: Sequence[Array], lengths: Array, scores: Sequence[Scores], heads: Sequence[Head]
) -> list[dict[str, Any]]:
    """What a `Tally` of each batch by itself would give, in a few calls for all of them."""
    with np.errstate(invalid="ignore"):
        terms, seen = _by_row(engine, heads, targets, slice(None), lengths, scores)
        means = [ratio(*map(partial(_batch_sums, lengths), pair)).tolist() for pair in terms.values()]
    results = [_call(metric, metric.result_of_each, rows) for metric, rows in seen]
    return [
        _by_name(heads, dict(zip(terms, row, strict=False)), row[len(terms) :])
        for row in zip(*means, *results, strict=True)
    ]


def _by_name(heads: Sequence[Head], means: Mapping[Term, float], results: Iterable[Any]) -> dict[str, Any]:
    found, results = {"loss": 0.0} if heads else {}, iter(results)
    for index, head in enumerate(heads):
        mean, prefix = means.get(index, nan), head.prefix
        found["loss"] += head.loss_weight * mean
        if prefix:
            found[f"{prefix}loss"] = mean
        for metric in head.metrics:
            _put(found, prefix, metric.name, next(results))
    if "objective" in means and "objective" in found:
        raise SettingError('metrics: "objective" is what the algorithm minimises. Give yours another name.')
    return found | {term: means[term] for term in ("loss", "objective") if term in means}


def _put(found: dict[str, Any], prefix: str, name: str, value: Any) -> None:
    if isinstance(value, dict):
        for key, each in value.items():
            _put(found, prefix, key, each)
    else:
        found[prefix + name] = value if type(value) in (float, list) else np.asarray(value).tolist()


def _by_row(
    engine: Engine,
    heads: Sequence[Head],
    targets: Sequence[Array],
    order: Array | slice,
    lengths: Array,
    scores: Sequence[Scores],
) -> tuple[dict[Term, tuple[Any, Any]], list[tuple[Metric, Any]]]:
    """Each term's value and divisor for each row, and what each metric is to see."""
    terms: dict[Term, tuple[Any, Any]] = {}
    seen = list[tuple[Metric, Any]]()
    for index, (head, labels, target) in enumerate(zip(heads, engine.labels, targets, strict=True)):
        score = scores[index]
        terms[index] = (
            _shared_out(labels, target[order], lengths, score)
            if labels.whole
            else (score.losses, score.counts)
        )
        rows = None
        for metric in head.metrics:
            if type(metric) is Perplexity and score.likelihoods is not None and score.counts is not None:
                seen.append((metric, Likelihoods(score.likelihoods, score.counts, lengths)))
            else:
                rows = rows or _seen(head, labels, target[order], lengths, score)
                seen.append((metric, rows))
    objective = scores[-1].losses if len(scores) > len(heads) else None
    for term, values in ("loss", scores[0].own_loss), ("objective", objective):
        if values is not None:
            terms[term] = values, np.ones(len(values))
    return terms, seen


def _shared_out(labels: Labels, ids: Array, lengths: Array, score: Scores) -> tuple[Array, Array]:
    """The user's one value for a batch, as each row's loss and divisor, by what it was taken over."""
    assert score.losses is not None and score.counts is not None
    values, counts = (
        ratio(_batch_sums(lengths, score.losses), _batch_sums(lengths, score.counts)),
        score.counts,
    )
    real: Any = True
    if ids.dtype == object:
        sizes = np.fromiter(map(np.size, ids), np.int64)
        ids = padded_labels(ids, "", max(1, *map(len, ids)))
        real = np.arange(ids[0].size) < sizes[:, None]
    ids = ids.reshape(len(counts), -1)
    counted = real & (ids == ids) & (ids != labels.ignored)
    # MixUp's soft labels leave the engine's count as it is.
    are_ids = ids.dtype.kind in "biu" or (labels.whole == "mean" and not (ids % 1).any())
    if are_ids and labels.class_weights is not None:
        counts = (counted * labels.class_weights.take(ids.astype(np.intp), mode="clip")).sum(1)
    elif labels.whole == "masked_mean" or (are_ids and labels.ignored is not None):
        counts = counted.sum(1)
    if labels.whole == "sum":
        values = ratio(values, _batch_sums(lengths, counts))
    return np.where(counts > 0, np.repeat(values, lengths), 0) * counts, counts


def _batch_sums(lengths: Array, by_row: Array) -> Array:
    return np.add.reduceat(by_row, lengths.cumsum() - lengths, dtype=np.float64)


def _seen(head: Head, labels: Labels, target: Array, lengths: Array, score: Scores) -> Seen:
    outputs, mask, logits = score.outputs, score.mask, labels.logits
    assert outputs is not None
    outputs = head.scale.restored(outputs) if head.scale else outputs
    given: tuple[Array, Array] | None = target, outputs
    if target.dtype == object:
        assert mask is not None
        target, given = padded_labels(target, head.target, mask.shape[1]), None
    if logits is None and (labels.kind == "values" or labels.activation in ("sigmoid", "softmax")):
        logits = False
    if (found := align(labels, target, outputs.shape[1:])) is None:
        return Seen(target, classes_last(outputs, None), mask, lengths, "values", logits, given=given)

    target, kind, outputs = found.labels, found.kind, classes_last(outputs, found.axis)
    if mask is not None and mask.shape != outputs.shape[: mask.ndim]:
        positions = outputs.shape[:-1]
        mask = mask.reshape(positions) if mask.size == np.prod(positions) else None
    # Here a label may be NaN or the ignored id. A position with no other does not count.
    may_lack = labels.kind is None or labels.as_given or (kind == "binary" and labels.ignored is not None)
    if may_lack and (missing := (target != target) | (target == labels.ignored)).any():
        kept = ~missing if found.are_ids else ~missing.all(-1)
        if mask is not None and mask.ndim <= kept.ndim:
            kept &= mask.reshape(mask.shape + (1,) * (kept.ndim - mask.ndim))
        target, mask = target if found.are_ids else np.where(missing, np.nan, target), kept
    if not found.are_ids:
        target = target.argmax(-1) if kind == "classes" else target.astype(np.result_type(target, np.float32))
    elif labels.kind is not None:
        target = target.astype(np.int32, copy=False)
    seen = Seen(target, outputs, mask, lengths, kind, logits, given=given, knows_axis=found.axis is not None)
    return seen if labels.threshold is None else replace(seen, threshold=labels.threshold)


def _metrics(heads: Sequence[Head]) -> list[Metric]:
    return [metric for head in heads for metric in head.metrics]


def _call(metric: Metric, method: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return method(*arguments)
    except Exception as error:
        cause = error if isinstance(error, ModelError) else f"{type(error).__name__}: {error}"
        raise ModelError(f"The metric {quoted(metric.name)} failed: {cause}.") from error
