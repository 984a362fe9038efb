"""How a batch in TFF's form becomes fedloom's columns."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from fedloom.engines.model import Columns
from fedloom.errors import DataError, SettingError, quoted

BATCH_IT = "Add .batch(n) to the pipeline, and take input_spec from the batched dataset."


class InputSpec:
    """`x` and `y` are each one tensor, or a tuple or dict of them, whose columns are `x/0` or `x/name`."""

    def __init__(self, spec: Any) -> None:
        self._forms = _pair(spec, "input_spec")
        self.inputs, self.target = (_named(name, form) for name, form in zip("xy", self._forms, strict=True))
        self.columns = self.split(spec, "input_spec")
        for name, part in self.columns.items():
            if not isinstance(part, tf.TensorSpec) or part.shape.rank is None:
                raise SettingError(
                    f"input_spec: {quoted(name)} must be a tf.TensorSpec of known rank, not {part!r}. After "
                    "tf.py_function or tf.numpy_function, give the shape with tf.ensure_shape."
                )
        leads = {part.shape[0] if part.shape.rank else "none" for part in self.columns.values()}
        if "none" in leads or len(leads - {None}) > 1:
            raise DataError(
                f"input_spec is of one example, not of a batch: {_shapes(self.columns)}. {BATCH_IT}"
            )
        self.has_open_length = None in leads
        """Whether it leaves the number of rows open, which one example's shape seldom does."""

    def split(self, batch: Any, where: str) -> dict[str, Any]:
        """The batch's parts by column, whatever they are."""
        columns = {}
        for name, form, value in zip("xy", self._forms, _pair(batch, where), strict=True):
            if _keys(form) is None and not isinstance(value, Mapping | tuple):
                columns[name] = value
            elif set(_keys(form) or ()) == set(_keys(value) or [None]):
                columns |= {f"{name}/{key}": value[key] for key in _keys(form) or ()}
            else:
                raise DataError(
                    f"{where}: {quoted(name)} has {_form(value)}, but input_spec has {_form(form)}."
                )
        return columns

    def check(self, columns: Mapping[str, Any], where: str) -> None:
        """Refuse arrays, or their specs, that do not fit. The number of rows and of bits are free."""
        for name, wanted in self.columns.items():
            given = columns[name]
            if isinstance(given, tf.TypeSpec) and not isinstance(given, tf.TensorSpec):
                raise DataError(
                    f"{where}: {quoted(name)} is a {type(given).__name__}. Make it a dense tensor."
                )
            if isinstance(given, tf.TensorSpec) and given.shape.rank is None:
                continue
            shape, row = tuple(given.shape), tuple(wanted.shape)[1:]
            if _agree(shape, row):
                raise DataError(
                    f"{where} is not batched: its elements have {_shapes(columns)}, and input_spec has "
                    f"{_shapes(self.columns)}. Add .batch(n) to its pipeline."
                )
            if not (shape and _agree(shape[1:], row)):
                raise DataError(
                    f"{where}: {quoted(name)} has shape {shape}, which does not fit {wanted.shape} in "
                    "input_spec. Preprocess every client alike, and batch it once."
                )
            if _kind(given.dtype) != _kind(wanted.dtype):
                raise DataError(
                    f"{where}: {quoted(name)} holds {given.dtype.name}, but input_spec says "
                    f"{wanted.dtype.name}. Cast it, or mend input_spec."
                )


def _pair(batch: Any, where: str) -> tuple[Any, Any]:
    if set(getattr(batch, "_fields", ())) == {"x", "y"}:
        return batch.x, batch.y
    if isinstance(batch, Mapping) and batch.keys() == {"x", "y"}:
        return batch["x"], batch["y"]
    if isinstance(batch, tuple | list) and len(batch) == 2:
        return batch[0], batch[1]
    raise DataError(
        f'{where}: a batch is a pair (x, y) or a dict with just the keys "x" and "y", but this has '
        f"{_form(batch)}. Map it to that form."
    )


def _keys(value: Any) -> list[Any] | None:
    if isinstance(value, Mapping):
        return list(value)
    return list(range(len(value))) if isinstance(value, tuple | list) else None


def _named(name: str, form: Any) -> Columns:
    if isinstance(form, Mapping):
        return {key: f"{name}/{key}" for key in form}
    return name if (keys := _keys(form)) is None else [f"{name}/{key}" for key in keys]


def _form(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"the keys {', '.join(map(quoted, value))}"
    return f"{len(value)} parts" if isinstance(value, tuple | list) else "one part"


def _shapes(columns: Mapping[str, Any]) -> str:
    return " and ".join(f"{quoted(name)} of shape {part.shape}" for name, part in columns.items())


def _agree(shape: tuple[int | None, ...], other: tuple[int | None, ...]) -> bool:
    return len(shape) == len(other) and all(
        a == b or None in (a, b) for a, b in zip(shape, other, strict=True)
    )


def _kind(dtype: Any) -> str:
    kind = np.dtype(getattr(dtype, "as_numpy_dtype", dtype)).kind
    return "i" if kind in "biu" else "f" if kind in "fV" else "text"
