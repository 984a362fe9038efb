"""The type and shape of a feature, for formats that do not store them."""

import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from fedloom.data.examples import Array
from fedloom.errors import DataError, SettingError, quoted

FeatureTypes: TypeAlias = Mapping[str, tuple[Any, Sequence[int] | None]]
"""What the user gives: `{"pixels": ("float32", (28, 28))}`. A shape of None means rows of uneven length."""


@dataclass(frozen=True)
class Feature:
    """`dtype` is "bytes", "str" or the name of a NumPy number type. `shape` is one row's, None if uneven."""

    dtype: str
    shape: tuple[int, ...] | None = ()
    is_inferred: bool = False

    @property
    def size(self) -> int | None:
        return None if self.shape is None else math.prod(self.shape)


def as_features(types: FeatureTypes | None) -> dict[str, Feature]:
    features = {}
    for name, given in (types or {}).items():
        try:
            dtype, shape = given
            features[name] = Feature(_dtype_name(dtype), None if shape is None else _shape(shape))
        except (TypeError, ValueError):
            raise SettingError(
                f'features[{quoted(name)}] must be a type and a shape, such as ("float32", (28, 28)), '
                f'("str", ()) or, for rows of uneven length, ("int64", None); not {given!r}.'
            ) from None
    return features


def as_types(features: Mapping[str, Feature]) -> FeatureTypes:
    return {name: (feature.dtype, feature.shape) for name, feature in features.items()}


def refuse_unknown(features: Mapping[str, Feature], names: Sequence[str], where: str) -> None:
    for name in features:
        if name not in names:
            raise SettingError(
                f"{where} has no feature {quoted(name)}. It has {', '.join(map(quoted, names)) or 'none'}."
            )


def cast(values: Array, dtype: str, where: str) -> Array:
    """`values` as `dtype`. Floats may be rounded to fewer bits; any other change of value is an error."""
    with np.errstate(all="ignore"):
        result = values.astype(dtype, copy=False)
    if result is not values:
        kept = np.isfinite(result) == np.isfinite(values) if result.dtype.kind == "f" else result == values
        if not kept.all():
            raise DataError(
                f"{where} holds {values[~kept][0]}, which is not a value of {dtype}. "
                "Give it another type in features=."
            )
    return result


def cells(rows: Sequence[Any]) -> Array:
    """A one-dimensional object column, even where the rows happen to have one length."""
    return np.fromiter(rows, dtype=object, count=len(rows))


def _dtype_name(dtype: Any) -> str:
    found = np.dtype(dtype)
    if dtype is None or found.kind not in "biufSU":
        raise TypeError(dtype)
    return {"S": "bytes", "U": "str"}.get(found.kind, found.name)


def _shape(shape: Sequence[int]) -> tuple[int, ...]:
    if not all(isinstance(length, numbers.Integral) and length >= 0 for length in shape):
        raise ValueError(shape)
    return tuple(map(int, shape))
