"""Weights that training sets directly, such as batch normalisation's statistics."""

from typing import Any

import numpy as np

VARIANCES = ("moving_variance", "running_var")
"""How the name of a running variance ends, in Keras and in PyTorch."""


def is_count(weight: Any) -> bool:
    return weight.dtype.kind in "biu"


def moved(name: str, weight: np.ndarray, change: Any) -> np.ndarray:
    """`weight - change`, in the weight's own type."""
    if is_count(weight):
        return np.asarray(np.rint(weight - change), weight.dtype)
    if name.endswith(VARIANCES):
        # Noise or a bad client could make it negative, and every output NaN.
        return np.asarray(np.maximum(weight - change, 0), weight.dtype)
    return np.asarray(weight - change, weight.dtype)
