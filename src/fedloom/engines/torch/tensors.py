"""Between NumPy's arrays and torch's.

Every torch operation, however small, hands the GIL to the other worker and waits to get it back. So copies and
casts are left to NumPy, and `.data` stands in for `detach()`.
"""

from typing import Any

import numpy as np
import torch

from fedloom.data.examples import Array
from fedloom.trees import Nest, map_leaves


def copied(array: Array) -> Any:
    return torch.from_numpy(np.array(array, order="C"))


def viewed(array: Array) -> Any:
    """A tensor to read from, which shares the array's memory where torch allows that."""
    return torch.from_numpy(array) if array.flags.writeable and array.flags.c_contiguous else copied(array)


def as_array(tensor: Any) -> Array:
    return np.asarray(tensor.data.numpy(), order="C")


def cloned(tensor: Any) -> Any:
    """A copy with the same layout in memory."""
    return torch.from_numpy(tensor.data.numpy().copy("K"))


def with_tensors(extras: Nest) -> Nest:
    return map_leaves(lambda leaf: viewed(leaf) if isinstance(leaf, np.ndarray) else leaf, extras)
