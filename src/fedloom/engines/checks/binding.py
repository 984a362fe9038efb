"""A model's engine: built when it is first needed, and checked against the first real rows that it meets."""

from typing import Any, TypeAlias

import numpy as np

from fedloom.data.examples import Array, Examples, copy, count_rows, take
from fedloom.engines.checks.conventions import find_conventions
from fedloom.engines.checks.padding import check_objective_padding, check_padding, perturbed
from fedloom.engines.checks.rows_apart import check_minimised, check_preprocess
from fedloom.engines.choose import engine_for
from fedloom.engines.device import Device
from fedloom.engines.engine import Engine, Feed, Job, Labels, RowSpec, row_specs
from fedloom.engines.feed import (
    cast_inputs,
    fitting_rows,
    given_labels,
    make_feed,
    naming,
    preprocessed,
    with_others,
)
from fedloom.engines.layout import aligned_labels, classes_last
from fedloom.engines.model import Model
from fedloom.engines.sequences import uneven_columns
from fedloom.engines.tally import Tally, measure
from fedloom.errors import ModelError, quoted, warn

Part: TypeAlias = tuple[str, Examples]
"""Some rows, after the words that say in an error whose they are."""

_CHECKED_ROWS, _ROWS_APART, _MOST_ROWS_APART = 32, 8, 128


class Binding:
    def __init__(self, model: Model, seed: int, device: Device | None = None) -> None:
        self._model, self._seed, self._device = model, seed, device
        self._engine: Engine | None = None
        self.checked = self._padding_checked = False
        self._objectives_checked: set[object] = set()
        self.num_classes: int | None = None
        self.classes: dict[str, int | None] = {}
        """For each target, the number of classes if it holds class ids or one-hot rows."""

    @property
    def engine(self) -> Engine:
        return self._engine or self._build(None)

    def check(self, part: Part) -> None:
        """Try the model, its loss and its metrics on the first of these rows, of which there must be some.

        A network with no loss is not called, since only an objective may know how to.
        """
        model, (where, rows) = self._model, part
        with naming(where):
            rows = preprocessed(model, copy(take(rows, slice(_CHECKED_ROWS))), where)
            engine = self._engine or self._build(row_specs(cast_inputs(model, rows)))
            if model.heads and not self.checked:
                engine.labels = find_conventions(engine, rows)
            feed = make_feed(engine, rows, training=not self.checked)
            if model.heads and not self._padding_checked and uneven_columns(model, rows):
                check_padding(engine, rows)
                self._padding_checked = True
            if model.heads and not self.checked:
                _check_batch(engine, feed, given_labels(model, rows))
                counts = [_count_classes(engine, feed, index) for index in range(len(model.heads))]
                self.num_classes = counts[0]
                for head, labels, count in zip(model.heads, engine.labels, counts, strict=True):
                    self.classes[head.target] = None if labels.kind == "binary" else count
        self.checked = True

    def check_objective(self, job: Job, rows: Examples) -> None:
        """Try each objective once with and without padding. `rows` have uneven sequences, and are preprocessed."""
        if (code := getattr(job.objective, "__code__", type(job.objective))) not in self._objectives_checked:
            check_objective_padding(self.engine, rows, job)
            self._objectives_checked.add(code)

    def check_rows_apart(self, job: Job, where: str, rows: Examples) -> None:
        """For DP-SGD, once for each objective, on the first client that has a few rows."""
        key = "rows apart", getattr(job.objective, "__code__", type(job.objective))
        if key not in self._objectives_checked and count_rows(rows) > 1:
            count = min(max(_ROWS_APART, self.num_classes or 0), _MOST_ROWS_APART)
            rows = take(rows, np.linspace(0, count_rows(rows) - 1, count).astype(int))
            check_preprocess(self._model, rows, where)
            rows = preprocessed(self._model, copy(rows), where)
            labels = rows.get(target := self._model.heads[0].target) if self.num_classes else None
            if labels is not None and labels.size == count and labels.dtype.kind in "iu":
                # A weight for a rare class shows only beside the other classes.
                rows[target] = (
                    (np.arange(count) % (self.num_classes or 1)).astype(labels.dtype).reshape(labels.shape)
                )
            feed = make_feed(self.engine, rows, training=True)
            check_minimised(self.engine, job, with_others(self.engine, feed, rows) if job.objective else feed)
            self._objectives_checked.add(key)

    def _build(self, inputs: tuple[RowSpec, ...] | None) -> Engine:
        engine = engine_for(self._model, self._seed, inputs, self._device)
        if not engine.parameters:
            raise ModelError(
                "The model has nothing to train. Add a layer with weights, or set trainable = True on one."
            )
        self._engine = engine
        return engine


def _count_classes(engine: Engine, rows: Feed, head: int) -> int | None:
    """How many classes a head tells apart, if it is a classifier."""
    (found, width), kind = aligned_labels(engine, rows, head), engine.labels[head].kind
    if kind is None:
        return width if found and found.are_ids and found.labels.dtype.kind != "f" else None
    if kind == "binary":
        return 2 if width == 1 else None
    return None if kind == "values" else width


def _check_batch(engine: Engine, rows: Feed, given: tuple[Array, ...]) -> None:
    """`given` is each head's labels as the user gave them."""
    some = slice(fitting_rows(engine, rows))
    if engine.predicts_next:
        _check_shifted(engine, rows)
    rows = rows.map(lambda column: column[some])
    scores = engine.evaluate(engine.initial_weights, rows, 0)
    for index, (labels, head) in enumerate(zip(engine.labels, scores, strict=True)):
        assert head.outputs is not None
        is_unknown = labels.kind == "binary" and labels.logits and labels.activation is None
        if is_unknown and _ends_in_sigmoid(engine, rows, index, head.outputs):
            labels = labels._replace(activation="sigmoid")
        if labels.kind in ("classes", "one_hot", "binary"):
            _check_activation(labels, classes_last(head.outputs, labels.class_axis))
    if all(np.isfinite(head.outputs).all() for head in scores if head.outputs is not None):
        tally = Tally(engine)
        tally.add(measure(engine, given, some, np.array([len(rows.inputs[0])]), scores))
        tally.result()
    _check_zero_layers(engine, rows)


def _check_shifted(engine: Engine, rows: Feed) -> None:
    """Hugging Face's models shift `labels=` themselves, so its data sets have labels that equal the inputs."""
    labels, head, target = engine.labels[0], engine.model.heads[0], rows.targets[0]
    alike = [column for column in rows.inputs if column.shape == target.shape]
    counted = (target != labels.ignored) & (True if rows.real is None or not alike else rows.real)
    # A loss of the user's own may shift them, and a metric would not.
    is_copy = any((column == target)[counted].all() for column in alike)
    if (labels.kind or head.metrics) and is_copy and len(np.unique(target[counted])) > 1:
        raise ModelError(
            f"{quoted(head.target)} has the input's own tokens, so the model would learn to copy them. Each "
            "label is the next token: x = ids[:, :-1] and y = ids[:, 1:], under a loss that does not shift them."
        )


def _check_activation(labels: Labels, outputs: Array) -> None:
    outputs = outputs.reshape(-1, outputs.shape[-1])
    outputs = outputs[np.isfinite(outputs).all(-1)]
    # Half-precision outputs sum to 1 only roughly.
    in_range = bool(((outputs >= 0) & (outputs <= 1.01)).all())
    softmax = (
        outputs.shape[-1] > 1 and outputs.size and in_range and np.allclose(outputs.sum(-1), 1, atol=0.01)
    )
    wanted = "sigmoid" if labels.kind == "binary" else "softmax"
    if labels.log_probabilities and outputs.size and np.logaddexp.reduce(outputs, -1).max() > 0.05:
        raise ModelError(
            "NLLLoss takes log-probabilities, but the model's outputs are not the log of a softmax"
            + (": the model ends in a softmax, with no log" if softmax else "")
            + ". End the model with LogSoftmax(dim=1), or use CrossEntropyLoss on its raw scores."
        )
    if labels.kind != "binary" and labels.logits and softmax and labels.activation != "linear":
        labels = labels._replace(activation="softmax")
    if labels.logits and labels.activation in ("softmax", "sigmoid"):
        raise ModelError(
            f"the model ends in a {labels.activation}, but the loss takes logits (from_logits=True) and would "
            f"apply a {wanted} on top. "
            f"Remove the {labels.activation}, or use from_logits=False (in torch, NLLLoss on its log, or BCELoss)."
        )
    if not labels.logits and (labels.activation == "linear" or not in_range):
        raise ModelError(
            "the loss takes probabilities, but the model's outputs are not held between 0 and 1. Use the loss "
            f"object with from_logits=True (in torch, BCEWithLogitsLoss), or end the model with a {wanted}."
        )


def _ends_in_sigmoid(engine: Engine, rows: Feed, head: int, outputs: Any) -> bool:
    """Logits may start out between 0 and 1, but do not stay there, and near both ends, under any weights."""
    rng, lowest, highest = np.random.default_rng(0), 1.0, 0.0
    for _ in range(8):
        if not ((outputs >= 0) & (outputs <= 1)).all():
            return False
        lowest, highest = min(lowest, outputs.min()), max(highest, outputs.max())
        outputs = engine.evaluate(perturbed(engine, 3.0, rng), rows, 0)[head].outputs
    return lowest < 0.01 and highest > 0.99


def _check_zero_layers(engine: Engine, rows: Feed) -> None:
    """Zeros are a good start for a last layer or a side branch. In a hidden layer, the units may never part."""
    start = engine.initial_weights
    matrices = [name for name in engine.parameters if start[name].ndim > 1]
    if not (zeros := [name for name in matrices[:-1] if not start[name].any()]):
        return
    end = engine.trial_steps(start, rows, 0.1, steps=4)
    for name in zeros:
        units = [np.moveaxis(end[name], axis, 0) for axis in (0, -1) if end[name].shape[axis] > 1]
        if not end[name].any() or any((each == each[0]).all() for each in units):
            warn(
                f"The weight {quoted(name)} starts at zero, and a few steps left its units all alike, so that "
                "layer cannot learn. Start it from random values."
            )
            return
