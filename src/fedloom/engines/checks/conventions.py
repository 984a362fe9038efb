"""What a loss does not say of its labels and outputs, found by calling it on made-up rows before training."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from fedloom.data.examples import Array, Examples, take
from fedloom.engines.engine import ClassAxis, Engine, Labels, row_specs
from fedloom.engines.feed import make_feed
from fedloom.engines.layout import Shape, align, from_classes_last, id_axes, same_values, shape_classes_last
from fedloom.engines.sequences import padded_labels, uneven_columns, width_for
from fedloom.engines.targets import as_target
from fedloom.errors import ModelError
from fedloom.metrics.functions import ignores_order, tried

Loss = Callable[[Array, Array], float]

# Each class's weight takes two calls of the loss, so the rest are tried only if the first ones differ.
_FIRST_CLASSES, _MOST_WEIGHTED_CLASSES = 64, 4096


def find_conventions(engine: Engine, rows: Examples) -> tuple[Labels, ...]:
    """`engine.labels`, completed. Only the first row is used, so a cluster's workers find the same."""
    model, rows, found = engine.model, take(rows, slice(1)), []
    uneven = uneven_columns(model, rows)
    width = max(2, width_for(uneven, compiles=engine.compiles)) if uneven else None
    inputs = make_feed(engine, rows, labelled=False, width=width).inputs
    shapes = engine.output_shapes(row_specs(inputs))
    for head, labels, output in zip(model.heads, engine.labels, shapes, strict=True):
        column, is_uneven = rows.get(head.target), head.target in uneven
        if column is not None and width and is_uneven:
            column = padded_labels(column, head.target, width)
        # The feed says what is wrong with any other.
        if column is not None and column.dtype.kind in "biuf":
            if len(output) > 1 and not labels.states_axis:
                axis = _class_axis(labels, column.shape[1:], output, inputs[0].shape[1:], is_uneven)
                labels = labels._replace(class_axis=axis)
            if labels.call is not None:
                target_for = partial(as_target, column, head.target, output=output, engine=engine)
                loss = partial(tried, labels.call)
                labels = _of_own_loss(loss, labels, column, output, target_for)
                if model.ignore is not None:
                    _require_ignored(loss, target_for(labels), output, model.ignore)
                    labels = labels._replace(ignored=model.ignore)
        found.append(labels)
    return tuple(found)


def _require_ignored(loss: Loss, target: Array, output: Shape, label: int) -> None:
    """The outputs of a row that has only this label must not matter."""
    if target.dtype.kind == "b":
        return
    labels = np.concatenate([np.full_like(target, label != 1), np.full_like(target, label)])
    outputs = _filled(2, output)
    before = loss(labels, outputs.copy())
    outputs[1] = np.random.default_rng(0).uniform(0.5, 0.9, output)
    if abs(loss(labels, outputs) - before) > 1e-6 * abs(before):
        raise ModelError(
            f"ignore is {label}, but your loss still counts the positions that have that label. Leave them out of "
            f"it, with a mask such as labels != {label}."
        )


def _class_axis(labels: Labels, row: Shape, output: Shape, input: Shape, uneven: bool) -> ClassAxis | None:
    """The shapes are of one row: of labels, of outputs and of the first input."""
    fits = id_axes(row, output)
    if len(fits) > 1 and labels.call is not None:
        ids = np.random.default_rng(0).integers(0, output[0], (2, *row), np.int32)
        hits = ids.reshape(2, *output[1:], 1) == np.arange(output[0])
        # Right answers have the lower loss on the axis that the loss reads them from.
        right = (0.9 * hits + 0.1 / output[0]).astype(np.float32)
        second, last = (tried(labels.call, ids, from_classes_last(right, output, axis)) for axis in fits)
        if second < last or last < second:
            return "second" if second < last else "last"
    if fits:
        return fits[0] if len(fits) == 1 else labels.class_axis
    # Each output has a label. Axes that the input has too are positions.
    if uneven or output[-1] == 1:
        return "last"
    if output[0] == 1:
        return "second"
    if output in (input[1:], input[:-1]):
        return "none"
    if (is_second := output[1:] in (input, input[1:])) != (output[:-1] in (input, input[:-1])):
        return "second" if is_second else "last"
    # Only torch leaves it open, and its images have their channels first.
    return labels.class_axis or ("second" if len(output) > 2 else None)


def _of_own_loss(
    loss: Loss, labels: Labels, column: Array, output: Shape, target_for: Callable[[Labels], Array]
) -> Labels:
    if not same_values(column.shape[1:], output):
        # Nor does Keras's `fit` reshape such labels for a function.
        labels = labels._replace(as_given=True)
    other = labels._replace(as_given=not labels.as_given)
    target, changed = target_for(labels), target_for(other)

    def works(form: Array) -> bool:
        """Whether the loss takes labels of this form, and does not pair every row with every label."""
        row = form.shape[1:]
        if all(math.isnan(loss(np.full((4, *row), n, form.dtype), _filled(4, output))) for n in (0, 1)):
            return False
        return target.shape == changed.shape or not ignores_order(loss, row, form.dtype, output)

    if row_specs([target]) != row_specs([changed]) and not works(target) and works(changed):
        labels, target = other, changed
    if (found := align(labels, target, output)) and found.are_ids and found.axis:
        trial = _ClassTrial(loss, target, output, found.axis)
        labels = trial.with_divisor(*trial.with_meaning(labels))
    elif same_values(target.shape[1:], output):
        labels = _with_missing_values(loss, _with_meaning(loss, labels, target, output), target, output)
    # A sum grows alike with each further copy of a row. The first row's labels may all be ignored.
    for row in target, np.ones_like(target):
        two, three, four = (loss(row.repeat(n, 0), _filled(n, output)) for n in (2, 3, 4))
        if abs(three - two) > 1e-3 * abs(two) and math.isclose(four - three, three - two, rel_tol=1e-2):
            return labels._replace(whole="sum", class_weights=None)
    return labels


class _ClassTrial:
    """Tries a loss whose `target` holds class ids."""

    def __init__(self, loss: Loss, target: Array, output: Shape, axis: ClassAxis) -> None:
        self._loss, self._target, self._output, self._axis = loss, target, output, axis
        *self._positions, self._classes = shape_classes_last(output, axis)

    def loss(self, ids: Array | list[int], favoured: int | list[int], shift: float = 0) -> float:
        """For these labels, and outputs that favour these classes. A list is repeated over two rows."""
        rows = 2 if isinstance(ids, list) else len(ids)
        labels = np.resize(ids, (rows, *self._target.shape[1:])).astype(self._target.dtype)
        hits = np.resize(favoured, (rows, *self._positions, 1)) == np.arange(self._classes)
        outputs = np.where(hits, np.float32(0.8), np.float32(0.2 / (self._classes - 1)))
        return self._loss(labels, from_classes_last(outputs + shift, self._output, self._axis))

    def with_meaning(self, labels: Labels) -> tuple[Labels, int | None]:
        """`labels`, with whether the loss takes logits; and the id that it has been seen to ignore."""
        if labels.logits is None and labels.activation != "softmax":
            # A softmax minds only the differences between a position's outputs.
            usual, shifted, other = self.loss([1], 1), self.loss([1], 1, 3), self.loss([1], 0)
            if math.isclose(usual, shifted, rel_tol=1e-5) and abs(usual - other) > 1e-3 * abs(usual):
                labels = labels._replace(logits=True)
        # One of the usual ids for padding and void, if it is the only one: Keras passes over all out of range.
        every = set(range(self._classes))
        for ids in {0, 1, 2, 3, self._classes - 1} & every, {-1, 255, self._classes} - every:
            if labels.ignored in (None, -100) and len(found := list(filter(self._ignores, ids))) == 1:
                return labels._replace(ignored=found[0]), found[0]
        ignored = labels.ignored if labels.ignored is not None and self._ignores(labels.ignored) else None
        fails = math.isnan(self.loss([1, -100], 0)) and not math.isnan(self.loss([1, 0], 0))
        return labels._replace(ignored=None) if labels.ignored == -100 and fails else labels, ignored

    def with_divisor(self, labels: Labels, ignored: int | None) -> Labels:
        """`labels`, with whether the loss is a mean over the positions that count, and with what class weights."""
        counted = [each for each in range(min(self._classes, _MOST_WEIGHTED_CLASSES + 1)) if each != ignored]
        if len(counted) < 2:
            return labels

        # Against the first class, which the outputs favour, another's weight follows from the loss of a mix of both.
        first, weights, is_few = counted[0], np.ones(self._classes), self._classes <= _MOST_WEIGHTED_CLASSES
        alone = {first: self.loss([first], first)}
        for each in counted[1:] if is_few else counted[1:2]:
            if each == _FIRST_CLASSES and np.allclose(weights, 1, rtol=1e-3):
                break
            alone[each] = self.loss([each], first)
            if is_few:
                mixed = self.loss([first, each], first)
                weights[each] = (mixed - alone[first]) / (alone[each] - mixed or math.nan)
        is_weighted = not np.allclose(weights, 1, rtol=1e-3)
        if not (weights >= 0).all() or (ignored is None and not is_weighted):
            return labels

        # Rows of unlike lengths tell a mean over positions from a mean of the rows' means, and from anything else.
        ids = np.full((4, math.prod(self._positions)), first if ignored is None else ignored)
        ids[0], ids[1, 0], ids[2, 0] = first, counted[1], max(alone)
        kept = ids[ids != ignored]
        expected = np.average([alone[each] for each in kept.tolist()], weights=weights[kept])
        if not math.isclose(self.loss(ids, first), expected, rel_tol=1e-4):
            return labels
        return labels._replace(whole="mean", class_weights=weights if is_weighted else None)

    def _ignores(self, label: int) -> bool:
        """Whether the loss minds the outputs beside another label, but not those beside this one."""
        other, rival = int(label == 0), label if label in range(self._classes) else 1
        favoured = [other, other], [other, rival], [rival, other]
        usual, here, there = (self.loss([other, label], each) for each in favoured)
        return usual == here and abs(usual - there) > 0


def _with_meaning(call: Loss, labels: Labels, target: Array, output: Shape) -> Labels:
    """Whether a loss with a label for each output takes logits, and whether it takes one class or several."""
    *positions, width = shape_classes_last(output, labels.class_axis)
    ids = np.arange(2 * math.prod(positions)).reshape(2, *positions, 1) % max(width, 2)
    hits = from_classes_last(ids == np.arange(width), output, labels.class_axis).astype(np.float32)
    loss, signs = partial(call, hits.astype(target.dtype).reshape(2, *target.shape[1:])), 2 * hits - 1

    # Outputs equal to the labels are the best probabilities or quantities, but only middling logits.
    exact, sure = loss(hits.clip(1e-6, 1 - 1e-6)), loss(2 * signs)
    gain, rounding, logits = exact - sure, 1e-5 * (1 + abs(exact)), labels.logits
    if logits is None and labels.activation in ("sigmoid", "softmax"):
        logits = False
    elif logits is None and width == 1 and _takes_signs(call, target, output):
        return labels._replace(logits=True)
    elif logits is None and gain > rounding:
        # A loss that falls without end, as a Dice loss of probabilities does, was not meant for such outputs.
        # One of quantities behind a link or a scale minds outputs that are far too sure, and not only wrong ones.
        right, wrong = loss(16 * signs), loss(-16 * signs)
        is_logit = not loss(32 * signs) <= sure - 10 * gain and sure < loss(2 * signs - hits)
        logits = True if is_logit and wrong - right > 4 * max(right - sure, 0) else None
    elif logits is None and not math.isnan(exact):
        logits = False

    if logits and not math.isnan(sure):
        is_softmax = width > 1 and math.isclose(loss(2 * signs + 3), sure, rel_tol=1e-4, abs_tol=1e-7)
        return labels._replace(logits=True, read_as="one_hot" if is_softmax else "binary")
    # A loss of probabilities refuses or clips other outputs. One of yes or no also minds a second sure class.
    is_bounded = logits is False and not sure > exact + rounding
    minds = loss(np.full_like(hits, 0.9)) > loss(np.full_like(hits, 0.5)) + rounding
    is_binary = labels.activation == "sigmoid" or (is_bounded and (width == 1 or minds))
    return labels._replace(logits=logits, read_as="binary" if is_binary else None)


def _takes_signs(loss: Loss, target: Array, output: Shape) -> bool:
    """Whether its labels are -1 and 1, as a hinge's are: each wants its own side, and 0 wants neither."""
    if target.dtype.kind == "b":
        return False
    row, high = np.ones((2, *target.shape[1:]), target.dtype), _filled(2, output)
    gains = [loss(n * row, -high) - loss(n * row, high) for n in (-1, 0, 1)]
    return gains[0] < 0 == gains[1] < gains[2] and loss(0 * row, high) == loss(0 * row, 9 * high)


def _with_missing_values(call: Loss, labels: Labels, target: Array, output: Shape) -> Labels:
    """Whether a loss with a label for each output leaves out NaN or a void label."""

    def loss(values: Array, outputs: Array) -> float:
        shaped = values.astype(target.dtype).reshape(3, *target.shape[1:])
        return call(shaped, outputs.astype(np.float32).reshape(3, *output))

    # One whole row, one value of the next, and none of the last: a mean of the rows' means is another number.
    size = math.prod(output)
    kept, ones = np.arange(3 * size) <= size, np.ones(3 * size)
    outputs = np.where(np.arange(3 * size) < size, 0.8, 0.3)
    voids: list[Any] = [-1, 255] if labels.read_as == "binary" else []
    voids = voids if labels.ignored in (None, -100) else [labels.ignored]
    for void in [*voids * (target.dtype.kind != "b"), *[math.nan] * (target.dtype.kind == "f")]:
        value, moved = (loss(np.where(kept, 1, void), np.where(kept, outputs, other)) for other in (0.2, 0.6))
        if value == moved and value != loss(np.where(kept, 1, void), 0.5 * ones):
            labels = labels if math.isnan(void) else labels._replace(ignored=int(void))
            expected = (size * loss(ones, 0.8 * ones) + loss(ones, 0.3 * ones)) / (size + 1)
            if math.isclose(value, expected, rel_tol=1e-4):
                return labels._replace(whole="masked_mean")
    return labels


def _filled(rows: int, output: Shape) -> Array:
    """Outputs that will do as logits, probabilities and quantities."""
    return np.full((rows, *output), 0.3, np.float32)
