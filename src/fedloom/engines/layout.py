"""Which axis of a head's outputs has the classes, and which label belongs to which output."""

from typing import Any, NamedTuple

import numpy as np

from fedloom.data.examples import Array
from fedloom.engines.engine import ClassAxis, Engine, Feed, Labels, row_specs
from fedloom.engines.model import Model
from fedloom.errors import SettingError
from fedloom.metrics.metric import Kind

Shape = tuple[int, ...]

_UNSET = object()
_AXES: dict[object, ClassAxis] = {1: "second", -1: "last", None: "none"}


class Aligned(NamedTuple):
    """Labels that line up with `classes_last(outputs, axis)`: an id for each position, or a value for each output."""

    labels: Array
    kind: Kind
    axis: ClassAxis | None
    """None if it cannot be told. The last then stands in."""
    are_ids: bool


def as_stated(labels: Labels, loss: Any, model: Model) -> Labels:
    """`labels`, with the model's `class_axis` and `ignore`, or else the loss's own attribute `class_axis`."""
    axis: object = _UNSET if labels.states_axis else getattr(loss, "class_axis", _UNSET)
    if (axis := model.class_axis or axis) is not _UNSET:
        if axis not in _AXES:
            raise SettingError(f"The loss's class_axis must be 1, -1 or None, not {axis!r}.")
        labels = labels._replace(class_axis=_AXES[axis], states_axis=True)
    if model.ignore is None or (labels.kind in ("values", "one_hot") and len(model.heads) > 1):
        return labels
    if labels.kind in ("values", "one_hot"):
        raise SettingError(
            "ignore= needs a cross-entropy that takes class ids or a yes or no, or a loss of your own that leaves "
            "that label out. With this loss, give such positions a sample_weight of 0."
        )
    if labels.ignored not in (None, -100, model.ignore):
        raise SettingError(f"ignore is {model.ignore}, but the loss ignores {labels.ignored}. Give only one.")
    return labels._replace(ignored=model.ignore)


def align(labels: Labels, target: Array, output: Shape) -> Aligned | None:
    """`output` is the shape of a row. None if the labels fit it in no way."""
    row, axis = target.shape[1:], labels.class_axis if len(output) > 1 else "last"
    fits = id_axes(row, output)
    if labels.kind == "classes":
        fits = [each for each in fits if each == axis]
    if fits and labels.kind in ("classes", None):
        axis = fits[0] if len(fits) == 1 else axis
        ids = target.reshape(len(target), *shape_classes_last(output, axis)[:-1])
        return Aligned(ids, "classes", axis, True)

    kind, last = labels.kind or labels.read_as or "values", shape_classes_last(output, axis)
    # MixUp makes soft labels with their classes last, whatever the network does, and two columns of one label.
    if same_values(row, output):
        values = classes_last(target.reshape(len(target), *output), axis)
        if kind == "classes" and row == last and not are_distributions(values):
            values = target
    elif row == last:
        values = target
    elif last == (1,) and row == (2,) and kind == "binary" and are_distributions(target):
        values = target[:, 1:]
    else:
        return None
    return Aligned(values, kind, axis, False)


def aligned_labels(engine: Engine, rows: Feed, head: int = 0) -> tuple[Aligned | None, int]:
    """A head's labels, and how many outputs it has along its class axis."""
    output = engine.output_shapes(row_specs(rows.inputs))[head]
    found = align(engine.labels[head], rows.targets[head], output)
    return found, shape_classes_last(output, None if found is None else found.axis)[-1]


def id_axes(row: Shape, output: Shape) -> list[ClassAxis]:
    """The axes that could hold the classes, if labels with rows of this shape are class ids."""
    found: list[ClassAxis] = []
    if len(output) > 1 and output[0] > 1 and same_values(row, output[1:]):
        found.append("second")
    if output and output[-1] > 1 and same_values(row, output[:-1]):
        found.append("last")
    return found


def classes_last(outputs: Array, axis: ClassAxis | None) -> Array:
    if outputs.ndim == 1 or axis == "none":
        return outputs[..., None]
    return np.moveaxis(outputs, 1, -1) if axis == "second" and outputs.ndim > 2 else outputs


def from_classes_last(values: Array, output: Shape, axis: ClassAxis | None) -> Array:
    """The inverse of `classes_last`."""
    return (np.moveaxis(values, -1, 1) if axis == "second" else values).reshape(len(values), *output)


def shape_classes_last(output: Shape, axis: ClassAxis | None) -> Shape:
    if not output or axis == "none":
        return (*output, 1)
    return (*output[1:], output[0]) if axis == "second" else output


def same_values(shape: Shape, other: Shape) -> bool:
    """Whether two shapes differ only in axes of length 1."""
    return shape == other or [n for n in shape if n != 1] == [n for n in other if n != 1]


def are_distributions(values: Array) -> bool:
    return bool((values >= 0).all() and np.allclose(values.sum(-1), 1, atol=1e-3))
