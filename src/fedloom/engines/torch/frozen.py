"""A large frozen backbone, held once.

The module and the states share its memory by torch's copy-on-write: whoever writes to a tensor gets a copy first,
so neither can change the other.
"""

import ctypes
from typing import Any

import numpy as np
import torch

from fedloom.data.examples import Array
from fedloom.engines.torch.hugging_face import pretrained_parts
from fedloom.engines.torch.tensors import address, numpy_type
from fedloom.trees import Tree

_LEAST_BYTES = 2**20


def shared_frozen(module: Any) -> Tree:
    """Copy-on-write twins of the frozen parameters, where they are worth it and can have one."""
    frozen = {
        name: each
        for name, each in module.named_parameters()
        if type(each) is torch.nn.Parameter and not each.requires_grad and _is_ordinary(each)
    }
    if sum(each.nbytes for each in frozen.values()) < _LEAST_BYTES:
        return {}
    loaded = {id(each) for part in pretrained_parts(module) for each in part.parameters()}
    twins = {}
    for name, parameter in frozen.items():
        if (twin := _twin(parameter)) is None and id(parameter) in loaded:
            # `from_pretrained` maps its file, and torch shares only memory of its own.
            parameter.data = parameter.data.clone()
            twin = _twin(parameter)
        if twin is not None:
            twins[name] = twin
    return twins


def viewing(twin: Any) -> Array:
    """A read-only array of a twin's memory. `numpy()` would count as a write."""
    keeper = twin._lazy_clone()
    memory: Any = (ctypes.c_byte * twin.nbytes).from_address(address(keeper))
    memory.keeper = keeper
    return np.frombuffer(memoryview(memory).toreadonly(), numpy_type(twin.dtype)).reshape(twin.shape)


def _is_ordinary(tensor: Any) -> bool:
    is_dense = tensor.is_cpu and tensor.layout == torch.strided and tensor.is_floating_point()
    return bool(is_dense and tensor.numel() and tensor.is_contiguous() and not tensor.is_shared())


def _twin(parameter: Any) -> Any:
    # NumPy may be looking at memory that cannot be resized, and would write to it unseen.
    if not parameter.untyped_storage().resizable():
        return None
    try:
        return parameter.data._lazy_clone()
    except RuntimeError:
        return None
