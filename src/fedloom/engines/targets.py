"""A column of labels as a head's loss takes it, or an error that says why it cannot."""

import numpy as np

from fedloom.data.examples import Array
from fedloom.engines.engine import Engine, Labels
from fedloom.engines.layout import Shape, align, are_distributions, from_classes_last, id_axes, same_values
from fedloom.errors import DataError, ModelError, quoted

AXES = (
    " For torch's losses over classes, a sequence's outputs are (rows, classes, positions). If the classes come "
    "last, pass class_axis=-1 to fl.Model."
)


def as_target(column: Array, name: str, labels: Labels, output: Shape, engine: Engine) -> Array:
    """Unless they are wanted as given, labels take the one shape in which (n,) never broadcasts against (n, 1)."""
    if labels.as_given:
        return cast(
            column.astype(np.int64, copy=False) if column.dtype.kind in "iu" else column, name, engine
        )
    if labels.kind is not None:
        return _checked(column, quoted(name), labels, output, engine)
    found = align(labels, column, output)
    if found and found.are_ids and column.dtype.kind in "biu":
        return cast(found.labels.astype(np.int64), name, engine)
    row = output if same_values(column.shape[1:], output) else column.shape[1:]
    return _floats(column, engine).reshape(len(column), *row)


def cast(column: Array, name: str, engine: Engine | None) -> Array:
    if column.dtype.kind == "f":
        return _floats(column, engine)
    if column.dtype.itemsize == 8:
        narrow = column.astype(np.int32)
        # Before there is an engine, only the shapes matter.
        if engine is None or np.array_equal(narrow, column):
            return narrow
        if not engine.keeps_float64:
            raise DataError(f"{quoted(name)} has whole numbers too large for 32 bits. Scale them, as floats.")
    return column.astype(column.dtype.newbyteorder("="), copy=False)


def _floats(column: Array, engine: Engine | None) -> Array:
    wanted = np.float32 if engine is None else engine.float_type
    if column.dtype == wanted or (engine is not None and engine.keeps_float64 and column.dtype == np.float64):
        return column
    with np.errstate(over="ignore"):
        return column.astype(wanted)


def _checked(column: Array, name: str, labels: Labels, output: Shape, engine: Engine) -> Array:
    row, classes = column.shape[1:], output[0 if labels.class_axis == "second" else -1] if output else 1
    if labels.kind == "classes" and classes == 1:
        raise ModelError(
            "a loss over classes needs one output a class, but the model has one. Use a binary loss."
        )
    if (found := align(labels, column, output)) is None:
        if labels.kind != "classes" and id_axes(row, output):
            raise ModelError(
                f"{name} has one label where the model has {classes} outputs, and this loss needs one for "
                "each. For class ids, use a loss that takes them, such as SparseCategoricalCrossentropy."
            )
        raise ModelError(
            f"{name} has rows of shape {row}, which do not fit the model's outputs of shape {output}. "
            f"Check the last layer and the loss.{AXES if len(output) > 1 else ''}"
        )
    if found.are_ids:
        return _class_ids(found.labels, name, classes, labels.ignored)
    values = _floats(found.labels, engine)
    if labels.kind == "classes":
        if not are_distributions(values):
            raise ModelError(
                f"{name} has rows of shape {row} that are neither class ids nor class probabilities."
            )
        return values
    if values.shape[1:] == row and not same_values(row, output):
        raise ModelError(
            f"{name} has rows of shape {row}, but the model's outputs have {output}. Give both the same order "
            "of axes."
        )
    counted = values
    if labels.kind == "binary" and labels.ignored is not None:
        counted = values[values != labels.ignored]
        if values.shape[-1] > 1:
            raise ModelError(
                f"ignore= needs one label a position, and {name} has {values.shape[-1]}. Write a loss of your own "
                "that leaves that label out."
            )
    if labels.kind in ("binary", "one_hot") and (outside := counted[(counted < 0) | (counted > 1)]).size:
        raise DataError(
            f"{name} has the label {outside[0]:g}, but this loss needs labels from 0 to 1. Recode the labels; "
            "for more than two classes, use one output a class and a loss that takes class ids. If it marks "
            "positions to leave out, pass it as ignore= to fl.Model."
        )
    return from_classes_last(values, output, found.axis)


def _class_ids(column: Array, name: str, classes: int, ignored: int | None) -> Array:
    wrong = ~((column >= 0) & (column < classes))
    if column.dtype.kind == "f":
        wrong |= column != np.floor(column)
    if ignored is not None:
        wrong &= column != ignored
    if wrong.any():
        raise DataError(
            f"{name} has the label {column[wrong][0]}, but the model's {classes} outputs stand for the classes "
            f"0 to {classes - 1}. Number the classes from 0, and give the last layer one unit for each. If it "
            "marks positions to leave out, pass it as ignore= to fl.Model."
        )
    return column.astype(np.int32, copy=False)
