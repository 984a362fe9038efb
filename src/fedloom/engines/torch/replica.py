"""Copies of a user's module, so that each thread has its own and the user's is never run or changed."""

import copy
from collections.abc import Mapping
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import nn

from fedloom.engines.closures import rebound
from fedloom.errors import ModelError
from fedloom.trees import Tree

_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_LEVELS = 2**32


def named_tensors(module: Any) -> Tree:
    """Parameters and buffers in the order of `state_dict`. A tied one has only its first name."""
    found: dict[int, tuple[str, Any]] = {}
    for prefix, part in module.named_modules():
        own = part.named_parameters(prefix, recurse=False), part.named_buffers(prefix, recurse=False)
        for name, tensor in chain(*own):
            found.setdefault(id(tensor), (name, tensor))
    return dict(found.values())


def duplicate(module: Any) -> Any:
    """A copy with buffers of its own. Its parameters view the original's memory until they are given other data."""
    memo: dict[int, Any] = {}
    for tensor in module.parameters():
        if not nn.parameter.is_lazy(tensor):
            memo[id(tensor)] = nn.Parameter(tensor.data, tensor.requires_grad)
    for tensor in module.buffers():
        if nn.parameter.is_lazy(tensor):
            memo[id(tensor)] = nn.UninitializedBuffer(dtype=tensor.dtype)
    for value in (value for part in module.modules() for value in vars(part).values()):
        if isinstance(value, torch.Tensor) and not value.is_leaf:
            memo[id(value)] = value.detach()
    try:
        twin = copy.deepcopy(module, memo)
    except Exception as error:
        raise ModelError(
            f"The model cannot be copied ({error}). Keep open files, locks and the like outside the module."
        ) from error
    for part in twin.modules():
        for holder in (vars(part), *(vars(part).get(name, {}) for name in _HOOKS)):
            holder.update({key: rebound(value, memo) for key, value in holder.items() if callable(value)})
    return twin


def set_training(module: Any) -> None:
    """Training mode, but for the parts that the user put in `eval()` while the whole was not."""
    held = [part for part in module.modules() if not part.training] if module.training else []
    module.train()
    for part in held:
        part.training = False


class Replica:
    """A copy that serves one thread at a time."""

    def __init__(self, module: Any, *, training: bool, own_dropout: bool = False) -> None:
        self.module = duplicate(module)
        self.masks = _Masks()
        if training:
            set_training(self.module)
        else:
            self.module.eval()
        for part in self.module.modules() if own_dropout else ():
            if type(part) is nn.Dropout and "forward" not in vars(part):
                part.forward = partial(self.masks.dropout, part)
        self._homes = {name: self._home(name) for name in named_tensors(self.module)}

    def __getitem__(self, name: str) -> Any:
        # Looked up afresh, since a module may replace a buffer instead of writing to it.
        holder, key = self._homes[name]
        return holder[key]

    def load(self, tensors: Tree) -> None:
        for name, tensor in tensors.items():
            self[name].data = tensor

    def _home(self, name: str) -> tuple[Mapping[str, Any], str]:
        path, _, key = name.rpartition(".")
        owner = dict(self.module.named_modules())[path]
        return (owner._parameters if key in owner._parameters else owner._buffers), key


class _Masks:
    """Dropout from a generator of the client's own, where torch's would be shared by all threads."""

    def __init__(self) -> None:
        self.seed(0)

    def seed(self, seed: int) -> None:
        self._seed, self.drawn = seed, 0

    def dropout(self, layer: Any, x: Any) -> Any:
        if not layer.training or layer.p in (0, 1):
            return nn.functional.dropout(x, layer.p, layer.training)
        if not self.drawn:
            self._bits = np.random.SFC64(self._seed)
        self.drawn += 1
        words = self._bits.random_raw((x.numel() + 1) // 2).view(np.uint32)[: x.numel()]
        scales = np.multiply(words >= int(layer.p * _LEVELS), 1 / (1 - layer.p), dtype=np.float32)
        mask = torch.from_numpy(scales).view(x.shape).to(x.dtype)
        return x.mul_(mask) if layer.inplace else x * mask
