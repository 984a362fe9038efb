"""From a client's columns to what the network takes: checked, and cast once."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np

from fedloom.data.examples import Array, Examples, as_examples, copy, count_rows
from fedloom.engines.engine import Engine, Feed, Labels, row_specs
from fedloom.engines.model import Head, Model
from fedloom.engines.sequences import bucket, longest, padded, uneven_columns
from fedloom.errors import DataError, ModelError, name_of, quoted, user_code
from fedloom.metrics.metric import Kind

_AXES = " For torch's losses over classes, a sequence's outputs are (rows, classes, positions)."


@contextmanager
def naming(where: str) -> Iterator[None]:
    """Say whose rows an error about the data or the model came from."""
    try:
        yield
    except (DataError, ModelError) as error:
        if str(error).startswith(where):
            raise
        raise type(error)(f"{where}: {error}") from error.__cause__


def preprocessed(model: Model, rows: Examples, where: str) -> Examples:
    """`rows` after the model's `preprocess`, which may write to them."""
    if model.preprocess is None:
        return rows
    count, where = count_rows(rows), f"{where}: preprocess ({name_of(model.preprocess)})"
    with user_code(where):
        result = model.preprocess(dict(rows))
    made = as_examples(result, where)
    if count_rows(made) != count:
        raise DataError(
            f"{where} returned {count_rows(made)} rows for {count}. To drop rows, use clients.map."
        )
    # Copied, since it may fill the same arrays again while these wait their turn.
    return rows | copy(made)


def cast_inputs(model: Model, rows: Examples) -> tuple[Array, ...]:
    if lengths := uneven_columns(model, rows, labelled=False):
        rows, _ = padded(model, rows, lengths, longest(lengths))
    return tuple(_cast(_column(rows, name, "inputs"), name) for name in model.input_columns)


def make_feed(
    engine: Engine, rows: Examples, *, labelled: bool = True, training: bool = False, width: int | None = None
) -> Feed:
    """`width` is what sequences of uneven length are padded to, if not to what suits the engine."""
    model, real = engine.model, None
    if lengths := uneven_columns(model, rows, labelled=labelled):
        width = width or (bucket(longest(lengths)) if engine.compiles else longest(lengths))
        rows, real = padded(model, rows, lengths, width)
    inputs = cast_inputs(model, rows)
    shapes = engine.output_shapes(row_specs(inputs))
    by_position = [real is not None and len(shape) > 1 and shape[0] == width for shape in shapes]
    if not labelled:
        return Feed(inputs, (), None, real if any(by_position) else None)
    for head, shape, fits in zip(model.heads, shapes, by_position, strict=True):
        if head.target in lengths and not fits:
            raise ModelError(
                f"{quoted(head.target)} has a label for each of {width} positions, but the model's outputs have "
                f"shape {shape}. They need an axis of positions and one of values, even for a single value.{_AXES}"
            )
    targets = tuple(
        _target(_column(rows, head.target, "target"), head, labels, shape)
        for head, labels, shape in zip(model.heads, engine.labels, shapes, strict=True)
    )
    weights = None
    if model.sample_weight is not None:
        weights = _row_weights(_column(rows, model.sample_weight, "sample_weight"), model.sample_weight)
    feed = Feed(
        inputs, targets, weights, real if any(head.target in lengths for head in model.heads) else None
    )
    if training and isinstance(model.class_weight, Mapping) and model.class_weight:
        return weigh(engine, feed, _class_table(model.class_weight, class_shares(engine, feed)[1]))
    return feed


def class_shares(engine: Engine, rows: Feed) -> tuple[Array, int]:
    """The labels as class ids or as distributions over the classes, and the number of classes."""
    target, outputs = rows.targets[0], engine.output_shapes(row_specs(rows.inputs))[0][-1]
    classes = max(outputs, 2)
    if target.dtype.kind == "i":
        return target, classes
    if outputs == 1 and (engine.labels[0].kind == "binary" or np.isin(target, (0, 1)).all()):
        target = np.concatenate([1 - target, target], axis=-1)
    if target.shape[-1] != classes or not _are_distributions(target):
        raise ModelError("class_weight needs one class for each row. Use sample_weight for other labels.")
    return target, classes


def weigh(engine: Engine, rows: Feed, table: Array) -> Feed:
    """`rows`, with their weights multiplied by the table's entry for their class."""
    shares, table = class_shares(engine, rows)[0], table.astype(np.float32)
    by_class = np.take(table, shares, mode="clip") if shares.dtype.kind == "i" else shares @ table
    return rows._replace(weights=by_class if rows.weights is None else (by_class.T * rows.weights.T).T)


def kind_of(labels: Labels, target: Array) -> Kind:
    """What a fed target is. Class ids are the only ones that are fed as integers."""
    return labels.kind or ("classes" if target.dtype.kind == "i" else "values")


def count_classes(engine: Engine, rows: Feed) -> int | None:
    """How many classes the first head tells apart, if it is a classifier."""
    kind, width = (
        kind_of(engine.labels[0], rows.targets[0]),
        engine.output_shapes(row_specs(rows.inputs))[0][-1],
    )
    if kind == "binary":
        return 2 if width == 1 else None
    return None if kind == "values" else width


def _column(rows: Examples, name: str, argument: str) -> Array:
    if name not in rows:
        raise DataError(
            f"there is no column {quoted(name)}, only {', '.join(map(quoted, rows)) or 'none'}. "
            f"Name the right one with fl.Model(..., {argument}=...), or make it with clients.map(...). "
            "For a table, fl.from_table(..., label=...) makes x and y."
        )
    column = rows[name]
    if column.dtype.kind not in "biuf" and column.dtype.name != "bfloat16":
        raise DataError(
            f"{quoted(name)} holds {type(column.flat[0]).__name__} values, not numbers of one shape. "
            "Turn them into numbers with clients.map(...) or fl.Model(..., preprocess=...)."
        )
    return column


def _cast(column: Array, name: str) -> Array:
    if column.dtype.kind == "f":
        return column.astype(np.float32, copy=False)
    if column.dtype.itemsize == 8:
        narrow = column.astype(np.int32)
        if not np.array_equal(narrow, column):
            raise DataError(f"{quoted(name)} has whole numbers too large for 32 bits. Scale them, as floats.")
        return narrow
    return column.astype(column.dtype.newbyteorder("="), copy=False)


def _target(column: Array, head: Head, labels: Labels, output: tuple[int, ...]) -> Array:
    """Labels in the one shape that suits the output, so that (n,) never broadcasts against (n, 1)."""
    name, row = quoted(head.target), column.shape[1:]
    like_output, one_a_position = (
        _squeezed(row) == _squeezed(output),
        _squeezed(row) == _squeezed(output[:-1]),
    )
    if labels.kind == "classes" and output[-1] == 1:
        raise ModelError(
            "a loss over classes needs one output a class, but the model has one. Use a binary loss."
        )
    if one_a_position and output[-1] > 1:
        if labels.kind == "classes" or (labels.kind is None and column.dtype.kind in "biu"):
            return _class_ids(column.reshape(len(column), *output[:-1]), name, output[-1], labels.ignored)
        if labels.kind is not None:
            raise ModelError(
                f"{name} has one label where the model has {output[-1]} outputs, and this loss needs one for "
                "each. For class ids, use a loss that takes them, such as SparseCategoricalCrossentropy."
            )
    if labels.kind == "binary" and output == (1,) and row == (2,) and _are_distributions(column):
        column, like_output = column[:, 1], True
    if labels.kind is not None and not like_output:
        raise ModelError(
            f"{name} has rows of shape {row}, which do not fit the model's outputs of shape {output}. "
            f"Check the last layer and the loss.{_AXES if len(output) > 1 else ''}"
        )
    if labels.kind is None and column.dtype.kind in "iu" and not like_output and row and row == output[1:]:
        # A loss of the user's own, over outputs that have their classes first.
        return _cast(column, head.target)
    values = column.astype(np.float32, copy=False).reshape(len(column), *(output if like_output else row))
    if labels.kind == "classes" and not _are_distributions(values):
        raise ModelError(
            f"{name} has rows of shape {row} that are neither class ids nor class probabilities."
        )
    if labels.kind in ("binary", "one_hot") and (outside := values[(values < 0) | (values > 1)]).size:
        raise DataError(
            f"{name} has the label {outside[0]:g}, but this loss needs labels from 0 to 1. Recode the labels; "
            "for more than two classes, use one output a class and a loss that takes class ids."
        )
    return values


def _class_ids(column: Array, name: str, classes: int, ignored: int | None) -> Array:
    wrong = ~((column >= 0) & (column < classes))
    if column.dtype.kind == "f":
        wrong |= column != np.floor(column)
    if ignored is not None:
        wrong &= column != ignored
    if wrong.any():
        raise DataError(
            f"{name} has the label {column[wrong][0]}, but the model's {classes} outputs stand for the classes "
            f"0 to {classes - 1}. Number the classes from 0, and give the last layer one unit for each."
        )
    return column.astype(np.int32, copy=False)


def _row_weights(column: Array, name: str) -> Array:
    if not (np.isfinite(column) & (column >= 0)).all():
        raise DataError(f"{quoted(name)} weighs the rows, so its values must be finite and not negative.")
    return column.astype(np.float32, copy=False).reshape(len(column), *_squeezed(column.shape[1:]))


def _class_table(given: Mapping[int, float], classes: int) -> Array:
    if max(given) >= classes:
        raise ModelError(f"class_weight names the class {max(given)}, but the model has {classes} classes.")
    table = np.ones(classes)
    table[list(given)] = list(given.values())
    return table


def _are_distributions(values: Array) -> bool:
    return bool((values >= 0).all() and np.allclose(values.sum(-1), 1, atol=1e-3))


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return shape[:-1] if shape[-1:] == (1,) else shape
