"""From a client's columns to what the network takes: checked, and cast once."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress

import numpy as np

from fedloom.data.examples import Array, Examples, as_examples, copy, count_rows
from fedloom.engines.balance import with_class_weights
from fedloom.engines.engine import Engine, Feed, Labels, row_specs
from fedloom.engines.layout import Shape, id_axes
from fedloom.engines.model import Model, UncheckedModel
from fedloom.engines.sequences import longest, padded, uneven_columns, width_for
from fedloom.engines.targets import AXES, as_target, cast
from fedloom.errors import DataError, ModelError, name_of, quoted, user_code
from fedloom.trees import is_finite

MOST_ROWS = 256
_INPUT_VALUES, _OUTPUT_VALUES = 2**19, 2**22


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


def cast_inputs(model: Model, rows: Examples, engine: Engine | None = None) -> tuple[Array, ...]:
    if lengths := uneven_columns(model, rows, labelled=False):
        rows, _ = padded(model, rows, lengths, longest(lengths))
    return tuple(cast(_column(rows, name, "inputs"), name, engine) for name in model.input_columns)


def given_labels(model: Model, rows: Examples) -> tuple[Array, ...]:
    return tuple(rows[head.target] for head in model.heads)


def make_feed(
    engine: Engine, rows: Examples, *, labelled: bool = True, training: bool = False, width: int | None = None
) -> Feed:
    """`width` is what sequences of uneven length are padded to, if not to what suits the engine."""
    model, real = engine.model, None
    if lengths := uneven_columns(model, rows, labelled=labelled):
        width = width or width_for(lengths, compiles=engine.compiles)
        rows, real = padded(model, rows, lengths, width)
    inputs, checks_values = cast_inputs(model, rows, engine), not isinstance(model, UncheckedModel)
    for name, column in zip(model.input_columns, inputs, strict=True):
        if checks_values and not _is_finite(column):
            raise _not_finite(name, rows[name], column)
    if not model.heads:
        return Feed(inputs, (), None, None if labelled else real)
    shapes = engine.output_shapes(row_specs(inputs))
    by_position = [real is not None and len(shape) > 1 and width in (shape[0], shape[-1]) for shape in shapes]
    if not labelled:
        return Feed(inputs, (), None, real if any(by_position) else None)

    targets, mask = [], None
    for head, labels, shape, fits in zip(model.heads, engine.labels, shapes, by_position, strict=True):
        if head.target in lengths and not fits:
            raise ModelError(
                f"{quoted(head.target)} has a label for each of {width} positions, but the model's outputs have "
                f"shape {shape}. They need an axis of positions and one of values, even for a single value.{AXES}"
            )
        column = _column(rows, head.target, "target")
        if head.scale and labels.kind not in ("values", None):
            raise ModelError(
                f"target_scale is for quantities, but the loss takes {quoted(head.target)} for classes."
            )
        column = head.scale.scaled(column).astype(engine.float_type) if head.scale else column
        target = as_target(column, head.target, labels, shape, engine)
        if real is not None and head.target in lengths:
            target, mask = _with_padding_ignored(target, real, labels, shape), real
        targets.append(target)
    weights = None if model.sample_weight is None else _row_weights(engine, rows, model.sample_weight)
    feed = Feed(inputs, tuple(targets), weights, mask)
    for index, target in enumerate(targets):
        if checks_values and not engine.labels[index].masks_nan and not _is_finite(target):
            _require_masked(engine, feed, index, rows)
    if training and isinstance(model.class_weight, Mapping) and model.class_weight:
        return with_class_weights(engine, feed, model.class_weight)
    return feed


def with_others(engine: Engine, feed: Feed, rows: Examples) -> Feed:
    """`feed`, with the columns of numbers that the model does not name, for an objective."""
    taken = {*engine.model.input_columns, *(head.target for head in engine.model.heads)}
    others = {}
    for name in sorted(name for name in rows.keys() - taken if rows[name].dtype.kind in "biuf"):
        # Large ids and times are left out: the objective may never read them, and as floats they would merge.
        with suppress(DataError):
            others[name] = cast(rows[name], name, engine)
    return feed._replace(others=others)


def fitting_rows(engine: Engine, rows: Feed) -> int:
    """How many such rows to score at once: a power of two, smaller for large inputs or outputs."""
    outputs = sum(map(math.prod, engine.output_shapes(row_specs(rows.inputs)))) if engine.model.heads else 0
    return min(fitting_inputs(rows.inputs), rows_within(_OUTPUT_VALUES // max(1, outputs)))


def fitting_inputs(columns: Iterable[Array]) -> int:
    return max(8, rows_within(_INPUT_VALUES // max(1, sum(column[:1].size for column in columns))))


def rows_within(limit: int) -> int:
    """The largest power of two up to `limit` and `MOST_ROWS`."""
    return min(1 << (max(1, limit).bit_length() - 1), MOST_ROWS)


def _with_padding_ignored(target: Array, real: Array, labels: Labels, output: Shape) -> Array:
    """A loss of one value a batch can leave padding out only by its label."""
    if labels.ignored is None or target.dtype.kind != "i" or not id_axes(target.shape[1:], output):
        return target
    return np.where(real.reshape(*real.shape, *[1] * (target.ndim - 2)), target, labels.ignored)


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


def _is_finite(column: Array) -> bool:
    return column.dtype.kind in "biu" or bool(np.isfinite(column).all())


def _not_finite(name: str, given: Array, column: Array, cause: str = "") -> DataError:
    first = int(np.isfinite(column).argmin())
    value = given.flat[first if given.size == column.size else 0]
    index = np.unravel_index(first, column.shape)[1:]
    where = f" at index {', '.join(map(str, index))} of a row" if column[0].size > 1 else ""
    if np.isfinite(value):
        return DataError(
            f"{quoted(name)} has {value:g}{where}, which is too large for {column.dtype}. Scale it."
        )
    return DataError(
        f"{quoted(name)} has {'NaN' if np.isnan(value) else 'an infinite value'}{where}{cause}. Fill it in with "
        "fl.Model(..., preprocess=...), or drop such rows with clients.map(...)."
    )


def _require_masked(engine: Engine, feed: Feed, head: int, rows: Examples) -> None:
    """A label may be NaN only under a loss of the user's own, once a step has shown that it is left out."""
    labels, target, cause = engine.labels[head], feed.targets[head], ""
    if labels.kind is None or labels.as_given:
        whole = np.isfinite(target).reshape(len(target), -1).all(1)
        # Good rows too, since a mean over no labels at all is NaN under any mask.
        picks = np.concatenate([np.flatnonzero(~whole)[:8], np.flatnonzero(whole)[:8]])
        some = feed.map(lambda column: column[picks])
        if is_finite(engine.trial_steps(engine.initial_weights, some, 1e-6)):
            masking = labels._replace(masks_nan=True)
            engine.labels = (*engine.labels[:head], masking, *engine.labels[head + 1 :])
            return
        cause = ", which the loss does not keep out of the gradient"
    name = engine.model.heads[head].target
    raise _not_finite(name, rows[name], target, cause)


def _row_weights(engine: Engine, rows: Examples, name: str) -> Array:
    column = _column(rows, name, "sample_weight")
    if not (np.isfinite(column) & (column >= 0)).all():
        raise DataError(f"{quoted(name)} weighs the rows, so its values must be finite and not negative.")
    row = column.shape[1:]
    weights = cast(column if column.dtype.kind == "f" else column.astype(engine.float_type), name, engine)
    return weights.reshape(len(column), *(row[:-1] if row[-1:] == (1,) else row))
