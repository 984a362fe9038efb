"""Copies of a user's module, so that each thread has its own and the user's is never run or changed."""

import copy
from collections.abc import Mapping
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import nn

from fedloom.engines.closures import rebound
from fedloom.engines.torch.dropout import Masks
from fedloom.engines.torch.hardware import Hardware
from fedloom.engines.torch.shortcuts import Products, suit_stacks, take_shortcuts
from fedloom.errors import ModelError
from fedloom.trees import Tree

_HOOKS = ("_forward_hooks", "_forward_pre_hooks")


def named_tensors(module: Any) -> Tree:
    """Parameters and buffers in the order of `state_dict`. A tied one has only its first name."""
    found: dict[int, tuple[str, Any]] = {}
    for prefix, part in module.named_modules():
        own = part.named_parameters(prefix, recurse=False), part.named_buffers(prefix, recurse=False)
        for name, tensor in chain(*own):
            found.setdefault(id(tensor), (name, tensor))
    return dict(found.values())


def duplicate(module: Any, place: Any = None) -> Any:
    """A copy with buffers of its own, on the torch device `place` if that is given.

    Parameters that stay where they were view the original's memory, until they are given other data.
    """
    memo: dict[int, Any] = {}
    weights = [*module.parameters(), *module.buffers()]
    if any(each.device == place for each in weights):
        # It is there already, and a tensor that it keeps elsewhere is there on purpose.
        place = None
    attributes = (value for part in module.modules() for value in vars(part).values())
    # Not `module.to`, which would untie buffers and leave plain attributes behind.
    for tensor in chain(weights, attributes):
        if isinstance(tensor, torch.Tensor) and id(tensor) not in memo:
            memo[id(tensor)] = _twin(tensor, place or tensor.device)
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


def _twin(tensor: Any, place: Any) -> Any:
    if nn.parameter.is_lazy(tensor):
        return type(tensor)(tensor.requires_grad, place, tensor.dtype)
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(tensor.data.to(place), tensor.requires_grad)
    return tensor.detach().to(place, copy=True).requires_grad_(tensor.is_leaf and tensor.requires_grad)


class Role(NamedTuple):
    """What a replica is for."""

    training: bool
    own_dropout: bool = False
    shortcuts: bool = False
    stacked: bool = False


class Replica:
    """A copy that serves one thread at a time."""

    def __init__(self, module: Any, hardware: Hardware, role: Role) -> None:
        self.module = duplicate(module)
        self.masks, self.products = Masks(hardware), Products()
        if role.training:
            _set_training(self.module)
        else:
            self.module.eval()
        if role.own_dropout:
            self.masks.serve(self.module)
        if role.shortcuts:
            take_shortcuts(self.module, self.products)
        if role.stacked:
            suit_stacks(self.module)
        parts = dict(self.module.named_modules())
        self._homes = {name: _home(parts, name) for name in named_tensors(self.module)}
        self._recurrent = [part for part in parts.values() if isinstance(part, nn.RNNBase)]

    def __getitem__(self, name: str) -> Any:
        # Looked up afresh, since a module may replace a buffer instead of writing to it.
        holder, key = self._homes[name]
        return holder[key]

    def load(self, tensors: Tree) -> None:
        for name, tensor in tensors.items():
            self[name].data = tensor
        # cuDNN wants a recurrent layer's weights in one piece, and would otherwise gather them in each step.
        for part in self._recurrent:
            part.flatten_parameters()


def _home(parts: Mapping[str, Any], name: str) -> tuple[Mapping[str, Any], str]:
    path, _, key = name.rpartition(".")
    owner = parts[path]
    return (owner._parameters if key in owner._parameters else owner._buffers), key


def _set_training(module: Any) -> None:
    """Training mode, but for the parts that the user put in `eval()` while the whole was not."""
    held = [part for part in module.modules() if not part.training] if module.training else []
    module.train()
    for part in held:
        part.training = False
