"""What a step returns is checked before anything trains on it."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from fedloom.augment.steps import USE_PREPROCESS, Context
from fedloom.data.examples import SYNTHETIC, Array, Examples, as_examples, count_rows, take
from fedloom.errors import DataError, FedloomError, quoted, user_code

_DRAWS = 64


def check_added(result: object, given: Examples, context: Context, where: str) -> Examples:
    """An adder's rows in the types of the client's own, marked as synthetic."""
    if isinstance(result, Mapping) and not result:
        return take(given, slice(0))
    if isinstance(result, Mapping) and np.isscalar(label := result.get(context.label)):
        # One label stands for every row, as it does in a client's file.
        count = next((len(each) for each in result.values() if isinstance(each, np.ndarray | list)), 0)
        result = {**result, context.label: [label] * count}
    rows = _columns(result, given, where)
    if not count_rows(rows):
        return take(given, slice(0))
    rows = {name: _like(given[name], column, name, context, where) for name, column in rows.items()}
    return rows | {SYNTHETIC: np.ones(count_rows(rows), bool)}


def check_transformed(result: object, given: Examples, context: Context, where: str, grows: bool) -> Examples:
    """A transform's batch in the types of the batch that it was given. If it `grows`, it may have more columns."""
    rows = _columns(result, given, where, grows)
    if count_rows(rows) != count_rows(given):
        raise DataError(
            f"{where} returned {count_rows(rows)} rows for a batch of {count_rows(given)}. A transform keeps "
            "the number of rows. To add rows, use fl.augment.Add; to drop some, clients.map."
        )
    for name, new in rows.items():
        old = given.get(name, new[:0])
        were_ids = name == context.label and old.dtype.kind in "iub" and old.shape[1:] in ((), (1,))
        if were_ids and new.dtype.kind == "f" and new.shape[1:] == (context.num_classes,):
            old = np.zeros((0, *new.shape[1:]), np.float32)  # They have become soft labels.
        rows[name] = _like(old, new, name, context, where)
    return given | rows


def check_not_normalised(
    before: Examples, after: Examples, again: Callable[[Context], Examples], context: Context, where: str
) -> None:
    """Normalised floats keep their shape and type. What gives them away is a new scale that never varies."""
    for name in context.inputs:
        if name not in before or before[name].dtype.kind != "f":
            continue
        old, new = (rows[name].ravel()[:100_000].astype(np.float64) for rows in (before, after))
        old, new = old[known := np.isfinite(old + new)], new[known]
        if old.size < 16 or not old.std() or not new.std():
            continue
        centred = new.min() < 0 <= old.min()
        rescaled = centred or not 1 / 20 < new.std() / old.std() < 20
        if rescaled and np.corrcoef(old, new)[0, 1] > 0.98 and _is_fixed(after[name], name, again, context):
            raise DataError(
                f"{where} takes {quoted(name)} from {old.min():.3g}..{old.max():.3g} to "
                f"{new.min():.3g}..{new.max():.3g}. {USE_PREPROCESS}"
            )


def _is_fixed(result: Array, name: str, again: Callable[[Context], Examples], context: Context) -> bool:
    """Whether a step gives this whatever the draw, the client and the round."""
    others = (replace(context, client_id="", round=n, rng=np.random.default_rng(n)) for n in range(_DRAWS))
    try:
        return all(np.array_equal(result, again(other)[name], equal_nan=True) for other in others)
    except FedloomError:
        return False  # It looks its client or its round up.


def _columns(result: object, given: Examples, where: str, grows: bool = False) -> Examples:
    """The result's columns in the order of the given ones. The marks are not a step's to set."""
    if isinstance(result, Mapping):
        result = {name: column for name, column in result.items() if name != SYNTHETIC}
    with user_code(where, or_ours=True):
        rows = as_examples(result, "its result")
    names = [name for name in given if name != SYNTHETIC]
    if not (rows.keys() >= set(names) if grows else rows.keys() == set(names)):
        raise DataError(
            f"{where} returned the columns {', '.join(map(quoted, rows)) or '(none)'} but was given "
            f"{', '.join(map(quoted, names))}. Return every column, changed or not. Only a transform "
            "under an algorithm with an objective may add one."
        )
    return {name: rows[name] for name in names} | rows


def _like(old: Array, new: Array, name: str, context: Context, where: str) -> Array:
    """`new` in the type of `old`, where that loses nothing but a float's last digits."""
    if new.dtype == old.dtype and new.shape == old.shape and new.dtype.kind in "iub" and (new == old).all():
        return new
    returned = f"{where} returned {quoted(name)}"
    fix = "Keep the labels' shape and type." if name == context.label else USE_PREPROCESS
    if name == context.label and {new.shape[1:], old.shape[1:]} == {(), (1,)}:
        new = new.reshape(-1, *old.shape[1:])
    if new.shape[1:] != old.shape[1:]:
        raise DataError(f"{returned} with rows of shape {new.shape[1:]}, not {old.shape[1:]}. {fix}")
    if old.dtype.kind in "OUS" and new.dtype.kind in "OUS":
        return new.astype(object) if old.dtype == object else new
    # A mask may gain the id that its loss ignores.
    if name == context.label and old.ndim <= 2 and old.dtype.kind in "iu" and new.dtype.kind in "iu":
        _check_labels(old, new, context, where)
    if new.dtype != old.dtype:
        floats = old.dtype.kind == "f" and new.dtype.kind in ("fiub" if name == context.label else "f")
        integers = old.dtype.kind in "iub" and new.dtype.kind in "iub"
        with np.errstate(over="ignore"):
            cast = new.astype(old.dtype) if floats or integers else None
        if cast is None or (integers and not np.array_equal(cast, new)):
            raise DataError(f"{returned} as {new.dtype}, but was given {old.dtype}. {fix}")
        new = cast
    if new.dtype.kind == "f" and not np.isfinite(new).all():
        _check_missing(old, new, returned)
    return new


def _check_missing(old: Array, new: Array, returned: str) -> None:
    """A table may come with gaps, and a step may pass those on, but only in the features that had them."""
    for word, find in (("NaN", np.isnan), ("infinite values", np.isinf)):
        had = find(old).any(axis=0 if old.ndim == 2 else None)
        if (find(new) & ~had).any():
            raise DataError(
                f"{returned} with {word}, where its input had none. Look for a division by zero, a logarithm "
                "or an overflow."
            )


def _check_labels(old: Array, new: Array, context: Context, where: str) -> None:
    classes = context.num_classes
    outside = new[(new < 0) | (new >= classes)] if classes else new[new < 0]
    unknown = np.setdiff1d(outside, old) if outside.size else outside
    if unknown.size:
        known = f"The classes are 0 to {classes - 1}" if classes else "Classes count from 0"
        fix = " If there are more, give the model more outputs, or fl.augment.apply num_classes=." * int(
            unknown[0] > 0
        )
        raise DataError(
            f"{where} returned unknown label {unknown[0]} in {quoted(context.label)}. {known}.{fix}"
        )
