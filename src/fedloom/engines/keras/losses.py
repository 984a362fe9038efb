"""A Keras loss, row by row, so that padding can be left out of it."""

from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from fedloom.data.examples import Array
from fedloom.engines.engine import ClassAxis, Labels, Scores
from fedloom.engines.keras.scope import attributes_restored
from fedloom.engines.layout import as_stated
from fedloom.engines.model import Model
from fedloom.errors import ModelError, SettingError, quoted
from fedloom.keras_private import get_keras_mask
from fedloom.metrics.metric import Kind

# By the name of the function behind one of Keras's own losses. The others compare quantities.
_KINDS: dict[str, Kind] = {
    "sparse_categorical_crossentropy": "classes",
    "categorical_crossentropy": "one_hot",
    "categorical_focal_crossentropy": "one_hot",
    "binary_crossentropy": "binary",
    "binary_focal_crossentropy": "binary",
}
_OWN_SHAPES = ("ctc", "circle", "categorical_generalized_cross_entropy")
_ACROSS_ROWS = ("dice", "tversky")


class RowLoss(NamedTuple):
    """A loss before it is reduced over rows. Its mean is `sum(totals) / sum(counts)`."""

    totals: Any
    counts: Any
    mask: Any
    whole: Any
    """The loss itself, where it is one value for the batch and its reduction is a sum."""


class Loss:
    """A loss object, name or function, with the arithmetic of `keras.Loss.__call__`."""

    def __init__(self, loss: Any, model: Model) -> None:
        try:
            self._loss = loss = keras.losses.get(loss)
        except ValueError:
            raise SettingError(
                f'loss: Keras has none called {quoted(loss)}. Try one such as "sparse_categorical_crossentropy".'
            ) from None
        is_plain = isinstance(loss, keras.Loss) and type(loss).__call__ is keras.Loss.__call__
        self._call = loss.call if is_plain else loss
        self._reduction = loss.reduction if is_plain else "sum_over_batch_size"
        self._sums = self._reduction in ("sum", "none", None)
        own = _labels_of(loss)
        self.labels = as_stated(own, loss, model)
        self._ignored = self.labels.ignored if own.kind and own.ignored is None else None
        """A label that one of Keras's losses was not told of."""
        self._moves_axis = own.kind in ("classes", "one_hot") and self.labels.class_axis == "second"
        self.is_known = self.labels.kind is not None and _name_of(loss) not in _ACROSS_ROWS
        """Whether it is one of Keras's own that treat each row by itself."""
        if self.labels.kind is None:
            # `fit` gives a function labels of the outputs' rank, and a subclass the labels as they are.
            is_subclass = isinstance(loss, keras.Loss) and not hasattr(loss, "fn")
            self.labels = self.labels._replace(as_given=is_subclass, call=self._on_arrays)

    def by_row(self, target: Any, output: Any, weights: Any, real: Any = None) -> RowLoss:
        """`real` marks the positions that are not padding, for labels of uneven length."""
        mask = both(get_keras_mask(output), _positions(output, target, real))
        counted = None if self._ignored is None else ops.not_equal(target, self._ignored)
        values = self._values(target if counted is None else target * ops.cast(counted, target.dtype), output)
        mask = both(mask, get_keras_mask(values))
        if counted is not None:
            counted = counted if len(counted.shape) == len(values.shape) else ops.all(counted, -1)
            mask = both(counted, None if mask is None else _spread(mask, counted))
        whole = values if self._sums and weights is None and not len(values.shape) else None
        if not len(values.shape):
            values = ops.broadcast_to(values, ops.shape(output)[:1])
        elif not self.is_known and weights is None:
            values = self._by_first_axis(values, ops.shape(output)[0])
        if None not in (values.shape[0], output.shape[0]) and values.shape[0] != output.shape[0]:
            raise ModelError(
                "class_weight and sample_weight need a loss that gives a value for each row, not one of shape "
                f"{values.shape}."
            )

        counts = ops.ones_like(values)
        if mask is not None and leads(mask, values):
            counts = counts * _spread(ops.cast(mask, values.dtype), values)
            values = ops.where(counts > 0, values, 0)
        if weights is not None:
            if len(weights.shape) > len(values.shape):
                raise ModelError(f"sample_weight has shape {weights.shape}, but the loss has {values.shape}.")
            weights = _spread(ops.cast(weights, values.dtype), values)
            values = values * weights
            if self._reduction == "mean_with_sample_weight":
                counts = counts * weights
        if positions := tuple(range(1, len(values.shape))):
            values, counts = ops.sum(values, positions), ops.sum(counts, positions)
        return RowLoss(values, counts, mask, whole)

    def scores(self, loss: RowLoss | None, output: Any, real: Any, *, keep: bool) -> Scores:
        """`loss` is None in prediction, and under a model's own objective. `keep` is whether the outputs are wanted."""
        kept = wide(output) if keep else None
        if loss is None:
            return Scores(None, kept, _positions(output, output, real))
        return Scores(loss.totals, kept, loss.mask if keep else None, loss.counts)

    def reduced(self, loss: RowLoss, real: Any = None) -> Any:
        """What the gradient is taken of. `real` is 1 for a true row and 0 for padding."""
        totals, counts = (
            (loss.totals, loss.counts) if real is None else (loss.totals * real, loss.counts * real)
        )
        if self._sums:
            return ops.sum(totals) if loss.whole is None else loss.whole
        return ops.divide_no_nan(ops.sum(totals), ops.sum(counts))

    def _by_first_axis(self, values: Any, rows: Any) -> Any:
        """Values that are not one for each row, such as those of all tokens in a list, are shared out evenly."""

        def shared() -> Any:
            total = ops.sum(values, 0)
            parts = ops.cast(rows if self._sums else ops.shape(values)[0], values.dtype)
            return ops.repeat(ops.divide_no_nan(total, parts)[None], rows, 0)

        # On TensorFlow, the sizes may be known only as the graph runs.
        fits = ops.shape(values)[0] == rows
        return (
            (values if fits else shared())
            if isinstance(fits, bool)
            else ops.cond(fits, lambda: values, shared)
        )

    def _values(self, target: Any, output: Any) -> Any:
        output = without_logits(wide(output))
        target, kind = ops.cast(target, output.dtype), self.labels.kind
        if self._moves_axis:
            output = ops.moveaxis(output, 1, -1)
            target = ops.moveaxis(target, 1, -1) if kind == "one_hot" else target
        if kind == "binary" and self._ignored is not None and tuple(output.shape[1:][-1:]) != (1,):
            output, target = ops.expand_dims(output, -1), ops.expand_dims(target, -1)
        if kind == "classes" and len(target.shape) == len(output.shape) and target.shape[-1] != 1:
            # Soft labels, as MixUp makes them.
            return keras.losses.categorical_crossentropy(target, output, from_logits=self.labels.logits)
        if kind not in ("classes", None):
            # With one number a row, Keras's losses would average over the batch in place of the row.
            output = output if len(output.shape) > 1 else ops.expand_dims(output, -1)
            target = target if len(target.shape) >= len(output.shape) else ops.expand_dims(target, -1)
        return ops.convert_to_tensor(self._call(target, output))

    def _on_arrays(self, labels: Array, outputs: Array) -> float:
        # A loss with state must not remember made-up rows.
        with (
            keras.StatelessScope(),
            attributes_restored([self._loss] if hasattr(self._loss, "__dict__") else []),
        ):
            values = self._values(ops.convert_to_tensor(labels), ops.convert_to_tensor(outputs))
        return float(np.mean(ops.convert_to_numpy(values)))


def without_logits(output: Any) -> Any:
    """On TensorFlow, a cross-entropy takes the logits kept with an output, even a sigmoid's for a softmax's.

    Without them it looks at the operation in the graph, and takes its input only if that is the loss's own activation.
    """
    if hasattr(output, "_keras_logits") and keras.backend.backend() == "tensorflow":
        del output._keras_logits
    return output


def wide(output: Any) -> Any:
    """A cast would hide from Keras the logits behind a softmax, so there is none unless needed."""
    is_wide = keras.backend.standardize_dtype(output.dtype) in ("float32", "float64")
    return output if is_wide else ops.cast(output, "float32")


def _positions(output: Any, target: Any, real: Any) -> Any:
    """`Feed.real` if this head has a label for each position, and otherwise None."""
    return real if real is not None and len(output.shape) > 2 and leads(real, target) else None


def both(mask: Any, other: Any) -> Any:
    if mask is None or other is None:
        return other if mask is None else mask
    return ops.logical_and(mask, other)


def leads(mask: Any, values: Any) -> bool:
    """Whether the mask has the first axes of the values. TensorFlow gives None for a size that it cannot tell."""
    sizes = zip(mask.shape, values.shape, strict=False)
    return len(mask.shape) <= len(values.shape) and all(a is None or b is None or a == b for a, b in sizes)


def _spread(leading: Any, values: Any) -> Any:
    return leading[(..., *[None] * (len(values.shape) - len(leading.shape)))]


def _function_of(loss: Any) -> Any:
    return getattr(loss, "fn", getattr(loss, "func", loss))


def _name_of(loss: Any) -> str:
    return getattr(_function_of(loss), "__name__", "")


def _labels_of(loss: Any) -> Labels:
    settings = {
        **getattr(loss, "__dict__", {}),
        **getattr(loss, "_fn_kwargs", {}),
        **getattr(loss, "keywords", {}),
    }
    # A subclass of one of Keras's losses is the user's own if it computes anything itself.
    parts = [_function_of(loss), *([loss.call, loss.__call__] if isinstance(loss, keras.Loss) else [])]
    is_keras = all(getattr(part, "__module__", "").startswith("keras.") for part in parts)
    name, logits, ignored = _name_of(loss), settings.get("from_logits"), settings.get("ignore_class")
    usual: ClassAxis = "second" if keras.config.image_data_format() == "channels_first" else "last"
    if settings.get("axis") == 1 and is_keras and name in _KINDS:
        return Labels(None, logits, ignored, class_axis="second", states_axis=True)
    if not is_keras or name in _OWN_SHAPES or settings.get("axis", -1) not in (-1, None):
        return Labels(None, logits, ignored, class_axis=usual)
    if (kind := _KINDS.get(name, "values")) == "values":
        return Labels(kind, True if name in ("hinge", "squared_hinge") else None, class_axis=usual)
    if kind == "binary":
        return Labels(kind, bool(logits), class_axis=usual)
    return Labels(kind, bool(logits), ignored, class_axis="last", states_axis=True)
