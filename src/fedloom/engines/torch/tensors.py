"""Between NumPy's arrays and torch's.

Every torch operation, however small, gives the GIL to the other worker and waits to get it back. So on the CPU,
copies and casts are left to NumPy, and `.data` stands in for `detach()`.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import torch

from fedloom.data.examples import Array
from fedloom.trees import Nest

_BFLOAT16 = np.dtype(ml_dtypes.bfloat16)


def numpy_type(dtype: Any) -> np.dtype[Any]:
    return _BFLOAT16 if dtype == torch.bfloat16 else np.dtype(str(dtype).removeprefix("torch."))


def copied(array: Array, place: Any) -> Any:
    return _on(np.array(array, order="C"), place)


def viewed(array: Array, place: Any) -> Any:
    """A tensor to read from, which shares the array's memory where torch allows that."""
    return _on(array, place) if array.flags.writeable and array.flags.c_contiguous else copied(array, place)


def as_array(tensor: Any) -> Array:
    if tensor.dtype == torch.bfloat16:
        return np.asarray(as_array(tensor.data.view(torch.int16)).view(_BFLOAT16))
    return np.asarray((tensor.data if tensor.is_cpu else tensor.data.cpu()).numpy(), order="C")


def cloned(tensor: Any) -> Any:
    """A copy with the same layout in memory."""
    # A kernel with one input channel shows its layout only in that axis's stride, which NumPy would not keep.
    by_numpy = tensor.is_cpu and tensor.ndim != 4
    return torch.from_numpy(tensor.data.numpy().copy("K")) if by_numpy else tensor.data.clone()


class Stacked(NamedTuple):
    """A leaf of a nest that has a first axis of clients."""

    values: Any


def merged(nests: Sequence[Nest], convert: Callable[[Any], Any]) -> Nest:
    """One nest of tensors for several clients. A leaf is `Stacked` unless they all have the same."""
    found: Nest = {}
    for key, first in nests[0].items():
        values = [each[key] for each in nests]
        if isinstance(first, Mapping):
            found[key] = merged(values, convert)
        elif all(each is first or (np.isscalar(each) and each == first) for each in values):
            found[key] = convert(first)
        else:
            found[key] = Stacked(convert(np.stack(values)))
    return found


def laid_out(weight: Any) -> Any:
    """A kernel with its channels last, which the CPU's convolutions are faster on."""
    return weight.to(memory_format=torch.channels_last) if weight.ndim == 4 else weight


def unwrapped(tensor: Any) -> Any:
    """What lies beneath vmap's and grad's wrappers. `torch.func.debug_unwrap` does this from torch 2.7 on."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def address(tensor: Any) -> int:
    """`data_ptr()`, which would count as a write. `const_data_ptr()` is only in the newest torch."""
    return int(torch._C._data_address(tensor) + tensor.storage_offset() * tensor.element_size())


def version(tensor: Any) -> int:
    """It grows with each write in place. Under vmap, only the whole stack's does."""
    return int(unwrapped(tensor)._version)


def same(tensor: Any, other: Any) -> bool:
    """NaN equals NaN. Under vmap, it is for the whole stack."""
    one, two = unwrapped(tensor), unwrapped(other)
    if one.shape != two.shape:
        return False
    return equal(one, two) or bool(((one == two) | (one.isnan() & two.isnan())).all())


def equal(tensor: Any, other: Any) -> bool:
    """`torch.equal`, which reads nothing of two tensors that still share their memory by copy-on-write."""
    if is_shared(tensor) and is_shared(other):
        ours, theirs = ((address(x), x.shape, x.stride(), x.dtype) for x in (tensor, other))
        if ours == theirs:
            return True
    return bool(torch.equal(tensor, other))


def is_shared(tensor: Any) -> bool:
    """Whether its memory is copied on writing, as it is on asking for `data_ptr()`."""
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return bool(is_plain and torch._C._has_storage(tensor) and torch._C._is_cow_tensor(tensor))


def _on(array: Array, place: Any) -> Any:
    if array.dtype == _BFLOAT16:
        return _on(array.view(np.int16), place).view(torch.bfloat16)
    tensor = torch.from_numpy(array)
    return tensor if place.type == "cpu" else tensor.to(place)
