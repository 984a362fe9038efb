"""One client, from NumPy columns to a tf.data.Dataset and back."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from fedloom.data.examples import Array, Examples, as_examples
from fedloom.errors import DataError, SettingError, user_code
from fedloom.tff.pipelines import is_regular, named_parts, never_ends, was_batched


def as_dataset(loaded: Any, where: str) -> Any:
    """A dataset as it is; or one of the rows of an array, a pair `(x, y)` or a dict of columns.

    A single value beside the columns, such as a label, stands for every row.
    """
    if isinstance(loaded, tf.data.Dataset):
        return loaded
    if isinstance(loaded, np.ndarray) or tf.is_tensor(loaded):
        return _slices(as_examples({"x": loaded}, where)["x"])
    is_pair = isinstance(loaded, tuple) and len(loaded) == 2
    if not (is_pair or isinstance(loaded, Mapping)):
        raise DataError(
            f"{where}: expected a tf.data.Dataset, a pair (rows, labels) or a dict of columns, "
            f"not {type(loaded).__name__}."
        )
    given = dict(zip("xy", loaded, strict=True) if is_pair else loaded)
    singles = {name: v for name, v in given.items() if np.isscalar(v) or getattr(v, "shape", None) == ()}
    count = next((len(value) for name, value in given.items() if name not in singles), None)
    if count is not None:
        given |= {name: np.repeat(value, count) for name, value in singles.items()}
    columns = as_examples(given, where)
    return _slices(tuple(columns.values()) if is_pair else OrderedDict(columns))


def as_columns(dataset: Any, where: str, batched: bool | None) -> Examples:
    """All of a dataset's examples. A pair is `x` and `y`, and what is nested is named by its path."""
    if never_ends(dataset):
        raise DataError(f"{where}: its dataset repeats for ever. Give repeat() a count, or add .take(n).")
    ranks = [part.shape.rank for part in tf.nest.flatten(dataset.element_spec)]
    if batched is None and 0 not in ranks and was_batched(dataset):
        raise SettingError(
            f"{where}: its pipeline has a batch step, so an element may be a batch or one example. "
            "Pass to_federation(batched=True) or batched=False."
        )
    dataset = dataset.unbatch() if batched else dataset
    specs, regular = _by_column(dataset.element_spec), is_regular(dataset.element_spec)
    with user_code(f"{where}: reading its dataset"):
        parts = [_by_column(part) for part in (dataset.batch(1024) if regular else dataset)]
    if not regular:
        return as_examples(
            {name: _rows([part[name] for part in parts], specs[name]) for name in specs}, where
        )
    return {
        name: np.concatenate([_no_rows(spec), *(part[name].numpy() for part in parts)])
        for name, spec in specs.items()
    }


def _by_column(element: Any) -> dict[str, Any]:
    if type(element) is tuple and len(element) == 2:
        element = {"x": element[0], "y": element[1]}
    return named_parts(element, "" if isinstance(element, Mapping | tuple) else "x")


def _no_rows(spec: Any) -> Array:
    return np.empty((0, *spec.shape), spec.dtype.as_numpy_dtype)


def _rows(tensors: list[Any], spec: Any) -> Any:
    rows = [tensor.numpy() for tensor in tensors]
    if rows:
        return rows
    return _no_rows(spec) if is_regular(spec) else np.empty(0, object)


def _slices(columns: Any) -> Any:
    tensors = tf.nest.map_structure(_tensor, columns)
    dataset = tf.data.Dataset.from_tensor_slices(tensors)
    if any(isinstance(tensor, tf.RaggedTensor) for tensor in tf.nest.flatten(tensors)):
        # A slice of a ragged tensor is dense, but is declared so only once it has been through a map.
        return dataset.map(lambda *parts: parts if isinstance(columns, tuple) else parts[0])
    return dataset


def _tensor(column: Array) -> Any:
    if column.dtype != object:
        return tf.convert_to_tensor(column)
    if column.size and isinstance(column.flat[0], np.ndarray):
        return tf.RaggedTensor.from_row_lengths(np.concatenate(list(column)), [len(row) for row in column])
    return tf.convert_to_tensor(column, tf.string)
