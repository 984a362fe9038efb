"""A module's parameters and buffers: their names, other tensors in their place, and copies of the whole."""

import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from fedloom.engines.closures import rebound
from fedloom.engines.torch.snapshot import reachable
from fedloom.engines.torch.tensors import is_shared
from fedloom.errors import ModelError
from fedloom.trees import Tree

HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def registered(module: Any) -> Iterator[tuple[str, Any, str]]:
    """Each name of each weight, in the order of `state_dict`, with the dict that holds it and its key there."""
    for path, part in module.named_modules(remove_duplicate=False):
        for holder in (part._parameters, part._buffers):
            for key, tensor in holder.items():
                if tensor is not None:
                    yield f"{path}.{key}" if path else key, holder, key


def all_tensors(module: Any) -> Tree:
    return {name: holder[key] for name, holder, key in registered(module)}


def named_tensors(module: Any) -> Tree:
    """As in `state.weights`: a tied weight has only its first name."""
    found: dict[int, tuple[str, Any]] = {}
    for name, tensor in all_tensors(module).items():
        found.setdefault(id(tensor), (name, tensor))
    return dict(found.values())


def replace(module: Any, tensors: Tree, *, aliases: bool) -> Callable[[], None]:
    """Put these in the place of the weights of their names, and give the way back.

    With `aliases`, also wherever an attribute, list or dict refers to one.
    """
    places = list(registered(module)) if tensors else []
    new = {id(holder[key]): tensors[name] for name, holder, key in places if name in tensors}
    found: list[Any] = [(holder, key, holder[key]) for _, holder, key in places if id(holder[key]) in new]
    for holder in reachable([module]) if aliases and new else ():
        if isinstance(holder, dict | list):
            items = holder.items() if isinstance(holder, dict) else enumerate(holder)
            found += [(holder, key, value) for key, value in items if id(value) in new]
    for holder, key, old in found:
        holder[key] = new[id(old)]

    def undo() -> None:
        for holder, key, old in found:
            holder[key] = old

    return undo


def memory_of(tensors: Iterable[Any]) -> set[int]:
    return {x.untyped_storage()._cdata if is_shared(x) else x.untyped_storage().data_ptr() for x in tensors}


def share_memory(tensors: Iterable[Any]) -> bool:
    return len(memory_of(listed := list(tensors))) < len(listed)


def duplicate(module: Any, place: Any = None, *, views: bool = False) -> Any:
    """A copy, on the torch device `place` if that is given.

    With `views`, parameters that stay where they were view the original's memory.
    """
    if any(each.device == place for each in all_tensors(module).values()):
        # It is there already, and a tensor that it keeps elsewhere is there on purpose.
        place = None
    # Not `module.to`, which would untie buffers and leave plain attributes behind.
    tensors = (each for each in reachable([module]) if isinstance(each, torch.Tensor))
    memo = {id(tensor): _twin(tensor, place or tensor.device, views) for tensor in tensors}
    try:
        twin = copy.deepcopy(module, memo)
    except Exception as error:
        raise ModelError(
            f"The model cannot be copied ({error}). Keep open files, locks and the like outside the module."
        ) from error
    for part in twin.modules():
        for holder in (vars(part), *(vars(part).get(name, {}) for name in HOOKS)):
            holder.update({key: rebound(value, memo) for key, value in holder.items() if callable(value)})
    return twin


def _twin(tensor: Any, place: Any, views: bool) -> Any:
    if isinstance(tensor, nn.Parameter) and is_shared(tensor) and tensor.device == place:
        return nn.Parameter(tensor.data._lazy_clone(), tensor.requires_grad)
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(tensor.data.to(place, copy=not views), tensor.requires_grad)
    return tensor.detach().to(place, copy=True).requires_grad_(tensor.is_leaf and tensor.requires_grad)
