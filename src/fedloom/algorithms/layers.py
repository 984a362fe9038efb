"""Weights by their names: those of some layers, and buffers such as batch normalisation's statistics."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

from fedloom.errors import SettingError, quoted

Layers: TypeAlias = str | Iterable[str]
"""Names of layers or weights, as in `state.weights`, in which `*` stands for any text."""

# How the name of a running variance ends, in Keras and in PyTorch.
_VARIANCES = ("moving_variance", "running_var")


def matching(names: tuple[str, ...], layers: Layers, batch_norm: bool = False) -> frozenset[str]:
    """The weights of these layers and, with `batch_norm`, of every layer that has running statistics."""
    return _matching(names, (layers,) if isinstance(layers, str) else tuple(layers), batch_norm)


@lru_cache(maxsize=64)
def _matching(names: tuple[str, ...], patterns: tuple[str, ...], batch_norm: bool) -> frozenset[str]:
    listing = f"The model's weights are {', '.join(map(quoted, names))}."
    chosen: set[str] = set()
    for pattern in patterns:
        found = {name for name in names if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}[/.]*")}
        if not found:
            raise SettingError(f"The layer {quoted(pattern)} matches no weight. {listing}")
        chosen |= found
    if batch_norm:
        layers = {_layer(name) for name in names if name.endswith(_VARIANCES)}
        if not layers:
            raise SettingError(
                f"The model has no layer with running statistics. Name the layers to keep, with fedper. {listing}"
            )
        chosen |= {name for name in names if _layer(name) in layers}
    return frozenset(chosen)


def _layer(name: str) -> str:
    return re.sub(r"[^/.]*$", "", name)


def is_count(weight: Any) -> bool:
    return weight.dtype.kind in "biu"


def moved(name: str, weight: np.ndarray, change: Any) -> np.ndarray:
    """`weight - change`, in the weight's own type."""
    if is_count(weight):
        return np.asarray(np.rint(weight - change), weight.dtype)
    if name.endswith(_VARIANCES):
        # Noise or a bad client could make it negative, and every output NaN.
        return np.asarray(np.maximum(weight - change, 0), weight.dtype)
    return np.asarray(weight - change, weight.dtype)


def as_patterns(layers: Any) -> tuple[Any, ...]:
    """One pattern, or several. The caller checks them."""
    return tuple(layers) if isinstance(layers, Iterable) and not isinstance(layers, str) else (layers,)
