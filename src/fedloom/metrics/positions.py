"""Labels and outputs of any form, read as classes, scores or quantities."""

from dataclasses import dataclass

import numpy as np

from fedloom.data.examples import Array
from fedloom.errors import ModelError
from fedloom.metrics.metric import Seen

_TO_IGNORE = "marks a position to ignore, give the loss an attribute ignore_index (in Keras, ignore_class) that says so"


@dataclass(frozen=True)
class Positions:
    """One row for each position that counts, with the number of the group that it is in."""

    seen: Seen
    labels: Array
    outputs: Array
    group: Array
    groups: int

    @classmethod
    def of(cls, seen: Seen, *, apart: bool = False) -> "Positions":
        """All in one group, or with `apart` each batch in its own."""
        if seen.kind == "classes":
            require_axis(seen)
        masks_each_output = seen.mask is not None and seen.mask.shape == seen.outputs.shape
        outputs = seen.outputs.reshape(-1, 1 if masks_each_output else seen.outputs.shape[-1])
        shape = outputs.shape[:1] if seen.kind == "classes" else outputs.shape
        if seen.labels.size != np.prod(shape):
            raise ModelError(
                f"it cannot match labels of shape {seen.labels.shape[1:]} to outputs of shape {seen.outputs.shape[1:]}"
            )
        labels, lengths = seen.labels.reshape(shape), seen.lengths if apart else np.array([len(seen.outputs)])
        group = np.repeat(np.arange(len(lengths)), lengths * (len(outputs) // len(seen.outputs)))
        if seen.mask is None:
            return cls(seen, labels, outputs, group, len(lengths))
        kept = np.repeat(seen.mask.ravel().astype(bool), len(outputs) // seen.mask.size)
        return cls(seen, labels[kept], outputs[kept], group[kept], len(lengths))

    @property
    def width(self) -> int:
        return int(self.outputs.shape[1])

    @property
    def classes(self) -> int:
        """One output tells two classes apart."""
        return max(self.width, 2)

    @property
    def multi_label(self) -> bool:
        return self.seen.kind == "binary" and self.width > 1

    def broken(self) -> Array:
        """The groups in which an output is NaN, for which nothing is defined."""
        missing = np.isnan(self.outputs)
        return self.group[missing.any(-1)] if missing.any() else self.group[:0]

    def total(self, values: Array | None = None) -> Array:
        """For each group, the sum of one value a position; by default, the number of positions."""
        return np.bincount(self.group, values, self.groups).astype(np.float64)

    def by_class(self, classes: Array, where: Array | slice = slice(None)) -> Array:
        """For each group, how often each class is among `classes[where]`: class ids, or a flag for each."""
        if classes.ndim == 2:
            rows, ids = np.nonzero(classes)
            cells = self.group[rows] * self.classes + ids
        else:
            cells = (self.group * self.classes + classes)[where]
        return np.bincount(cells, minlength=self.groups * self.classes).reshape(self.groups, self.classes)

    def true(self) -> Array:
        """The true classes."""
        if self.seen.kind == "values" and not self._stand_for_classes():
            raise ModelError(
                "it needs classes, but under this loss the labels are quantities. Use a loss for classes, "
                'or a metric such as "mae"'
            )
        labels = self.labels
        if labels.dtype.kind == "f" and np.isnan(labels).any():
            raise ModelError("some of a row's labels are missing. Write a function that leaves those out")
        self._require_binary()
        if labels.ndim == 1:
            wrong = (labels < 0) | (labels >= self.width)
            if labels.dtype.kind == "f":
                wrong |= labels % 1 != 0
            if wrong.any():
                raise ModelError(
                    f"it needs class ids from 0 to {self.width - 1}, but one label is {labels[wrong][0]}. "
                    f"If that {_TO_IGNORE}"
                )
        return classes_in(labels, multi_label=self.multi_label)

    def predicted(self) -> Array:
        """The predicted classes, in the form of `true`."""
        if self.seen.threshold is not None:
            from scipy.special import expit

            return np.asarray(expit(self.ranks()[:, -1]) >= self.seen.threshold, np.intp)
        if self.width > 1 and not self.multi_label:
            return np.asarray(self.outputs.argmax(-1))
        if self.seen.logits is None and ((self.outputs < 0) | (self.outputs > 1)).any():
            raise ModelError(
                "the outputs are not probabilities, and the loss does not say whether they are logits. "
                "Give the loss an attribute from_logits, True or False"
            )
        if not self.seen.logits and (self.labels == -1).any():
            raise ModelError(
                f"it says yes above 0.5, but there are labels of -1. Recode them as 0, or if -1 {_TO_IGNORE}"
            )
        chosen = self.outputs > (0.0 if self.seen.logits else 0.5)
        return chosen if self.multi_label else chosen[:, 0].astype(np.intp)

    def ranks(self) -> Array:
        """For each output, a number that grows with its class's probability.

        That is the log-odds where there are any, as they keep apart the scores that crowd near 0 and near 1.
        """
        outputs, logits = self.outputs.astype(np.float64), self.seen.logits
        with np.errstate(all="ignore"):
            if self.width > 1 and not self.multi_label:
                if logits is None:
                    rows = _are_distributions(outputs)[:, None]
                    return np.where(rows, _log_odds(outputs), _softmax_log_odds(outputs))
                if logits:
                    return _softmax_log_odds(outputs)
            return outputs if logits is not False or self.seen.kind == "values" else _log_odds(outputs)

    def log_probabilities(self, rows: slice) -> Array:
        """Of each class, at some positions."""
        from scipy.special import log_softmax

        outputs, logits = self.outputs[rows], self.seen.logits
        if self.multi_label or self.seen.kind == "values":
            raise ModelError("it needs one class for each position, and a loss over classes")
        if self.width == 1:
            outputs, logits = np.hstack([0 * outputs, self.ranks()[rows]]), True
        with np.errstate(all="ignore"):
            if logits or (logits is None and not _are_distributions(outputs).all()):
                return np.asarray(log_softmax(outputs, 1))
            return np.asarray(np.log(outputs))

    def errors(self) -> Array:
        """Output minus label, where the output of a binary model is its probability."""
        if self.seen.kind in ("classes", "one_hot"):
            raise ModelError(
                'it needs quantities, but the labels are classes. Use a metric such as "accuracy"'
            )
        self._require_binary()
        outputs = self.outputs.astype(np.float64)
        with np.errstate(invalid="ignore", over="ignore"):
            outputs = probabilities(self.seen, outputs) if self.seen.kind == "binary" else outputs
            return np.asarray(outputs - self.labels)

    def _require_binary(self) -> None:
        if self.seen.kind == "binary" and (wrong := self.labels[np.abs(self.labels) > 1.001]).size:
            raise ModelError(
                f"the loss takes labels of yes or no, but one is {wrong[0]:g}. If that {_TO_IGNORE}"
            )

    def _stand_for_classes(self) -> bool:
        if self.width == 1:
            return bool(np.isin(self.labels, (-1, 0, 1)).all())
        return bool(_are_distributions(np.where(self.labels == -1, 0, self.labels)).all())


def require_axis(seen: Seen) -> None:
    if not seen.knows_axis:
        raise ModelError(
            f"it cannot tell which axis of outputs with rows of shape {seen.outputs.shape[1:]} has the classes. "
            "Give the loss an attribute class_axis: 1, -1, or None if each value is a position by itself"
        )


def probabilities(seen: Seen, outputs: Array) -> Array:
    """Some of `seen.outputs`, with the sigmoid or softmax that the loss applies to them."""
    unnormalised = seen.logits is None and seen.kind == "classes" and not _are_distributions(outputs).all()
    if not (seen.logits or unnormalised):
        return outputs
    if seen.kind == "binary" or outputs.shape[-1] == 1:
        with np.errstate(over="ignore"):
            return np.asarray(1 / (1 + np.exp(-outputs)))
    with np.errstate(invalid="ignore"):
        terms = np.exp(outputs - outputs.max(-1, keepdims=True))
    return np.asarray(terms / terms.sum(-1, keepdims=True))


def classes_in(labels: Array, *, multi_label: bool) -> Array:
    """Labels of one row a position as class ids, or with `multi_label` as a flag for each class."""
    if labels.ndim == 1:
        return labels.astype(np.intp, copy=False)
    if multi_label:
        return labels > 0.5
    return np.asarray(labels.argmax(-1) if labels.shape[1] > 1 else labels[:, 0] > 0.5, np.intp)


def _are_distributions(rows: Array) -> Array:
    # Half precision sums to 1 only roughly.
    return np.asarray((rows >= 0).all(-1) & (np.abs(rows.sum(-1) - 1) < 0.01))


def _log_odds(probabilities: Array) -> Array:
    probabilities = probabilities.clip(0, 1)
    return np.asarray(np.log(probabilities) - np.log1p(-probabilities))


def _softmax_log_odds(logits: Array) -> Array:
    if logits.shape[1] == 2:
        return logits - logits[:, ::-1]
    top = np.arange(len(logits)), logits.argmax(-1)
    shifted = logits - logits[top][:, None]
    # The top class's term is 1, which would swallow the small terms that are its odds.
    terms = np.exp(shifted)
    terms[top] = 0
    rest = terms.sum(-1)
    others = (1 + rest)[:, None] - terms
    others[top] = rest
    return np.asarray(shifted - np.log(others))
