"""The state of a module and of all that it holds, to be put back in place.

Every object stays the one that it was, so whatever refers to it, such as a hook or a loss, stays tied to it.
"""

import random
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack
from functools import lru_cache, partial
from operator import is_
from types import MemberDescriptorType, MethodType, SimpleNamespace
from typing import Any, cast

import numpy as np
import torch
from torch import nn

from fedloom.engines.torch.tensors import equal

_ATOMS = frozenset({type(None), bool, int, float, str, bytes})
_UNSET = object()
# Compilers' caches, and a simulation that a loss may know of, are no part of a model.
_FOREIGN = ("torch._", "torch.fx.", "torch.jit.", "fedloom.")


def reachable(roots: Iterable[Any]) -> Iterator[Any]:
    """The roots, and what their attributes and containers hold. Functions and classes are not looked into."""
    seen: dict[int, Any] = {}
    waiting = list(roots)
    while waiting:
        value = waiting.pop()
        if type(value) not in _ATOMS and id(value) not in seen:
            seen[id(value)] = value
            yield value
            if (held := _held(value)) and not _ATOMS.issuperset(map(type, held)):
                waiting += held


def is_dense(value: Any) -> bool:
    """Whether it is a tensor with ordinary memory."""
    if not isinstance(value, torch.Tensor) or nn.parameter.is_lazy(value):
        return False
    return value.layout == torch.strided and not (value.is_nested or value.is_meta or value.is_quantized)


class Snapshot:
    """`copies` holds, by the id of a tensor, another that is equal to it and will not change.

    The `skipped` tensors are left out.
    """

    def __init__(
        self, roots: Iterable[Any], copies: Mapping[int, Any] | None = None, skipped: Iterable[Any] = ()
    ) -> None:
        left = set(map(id, skipped))
        self.tensors: list[Any] = []
        self._undo: list[Callable[[], object]] = []
        self._empty: list[Any] = []
        for value in reachable(roots):
            if isinstance(value, dict | list | set | deque):
                self._keep_items(value)
            elif not isinstance(value, torch.Tensor):
                self._keep_other(value)
            elif id(value) not in left:
                self._keep_tensor(value, (copies or {}).get(id(value)))

    def restore(self) -> None:
        for container in filter(None, self._empty):
            container.clear()
        # An interruption halfway must not leave the rest undone.
        with ExitStack() as stack:
            for undo in reversed(self._undo):
                stack.callback(undo)

    def _keep_items(self, container: Any) -> None:
        if not container:
            self._empty.append(container)
        elif isinstance(container, dict):
            self._undo.append(partial(_refill_dict, container, list(container), list(container.values())))
        else:
            self._undo.append(partial(_refill, container, list(container)))

    def _keep_tensor(self, tensor: Any, copy: Any) -> None:
        if nn.parameter.is_lazy(tensor):
            self.tensors.append(tensor)
            self._undo.append(partial(_make_lazy, tensor, type(tensor), tensor.data))
        elif is_dense(tensor):
            self.tensors.append(tensor)
            values = tensor.data.clone() if copy is None else copy
            self._undo.append(partial(_put_values, tensor, type(tensor), tensor.data, values))
            if tensor.is_leaf:
                hooks = [dict(each or {}) for each in _hooks(tensor)]
                self._undo.append(partial(_put_autograd, tensor, tensor.requires_grad, tensor.grad, hooks))

    def _keep_other(self, value: Any) -> None:
        keep, kind = self._undo.append, cast(Any, type(value))
        for slot in _slots(kind):
            keep(partial(_put_slot, value, slot, getattr(value, slot, _UNSET)))
        if isinstance(value, torch.jit.RecursiveScriptModule):
            for name, attribute in _script_attributes(value).items():
                keep(partial(value._c.setattr, name, attribute))
        elif isinstance(value, nn.Module):
            # A lazy layer takes another class once it is built.
            keep(partial(_put_class, value, type(value)))
        elif isinstance(value, np.ndarray) and value.flags.writeable:
            keep(partial(np.copyto, value, value.copy()))
        elif isinstance(value, torch.Generator | np.random.RandomState):
            keep(partial(value.set_state, value.get_state()))
        elif isinstance(value, np.random.Generator):
            keep(partial(setattr, value.bit_generator, "state", value.bit_generator.state))
        elif type(value) is random.Random:
            keep(partial(value.setstate, value.getstate()))


def _held(value: Any) -> Collection[Any]:
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, list | tuple | set | deque):
        return value
    if isinstance(value, torch.jit.RecursiveScriptModule):
        return [vars(value), *value.children(), *_script_attributes(value).values()]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__self__] if isinstance(value.__self__, nn.Module) else []
    kind: Any = type(value)
    held = [getattr(value, slot, None) for slot in _slots(kind)]
    return [*held, vars(value)] if _has_state(kind) and hasattr(value, "__dict__") else held


@lru_cache(1024)
def _has_state(kind: type) -> bool:
    """Not for loggers, queues and the rest of the standard library, which other threads may be using."""
    if issubclass(kind, nn.Module | SimpleNamespace | Namespace):
        return True
    if issubclass(kind, type | torch.Tensor) or kind.__module__.startswith(_FOREIGN):
        return False
    return kind.__module__.partition(".")[0] not in sys.stdlib_module_names


@lru_cache(1024)
def _slots(kind: type) -> tuple[str, ...]:
    bases = [base for base in kind.__mro__ if "__slots__" in vars(base) and _has_state(kind)]
    return tuple(name for base in bases for name, x in vars(base).items() if type(x) is MemberDescriptorType)


def _script_attributes(module: Any) -> dict[str, Any]:
    """TorchScript keeps a module's attributes on its own side."""
    found = torch._C._jit_debug_module_iterators(module._c)["named_attributes"]
    return {name: value for name, value in found if name not in module._modules}


def _holds(found: Collection[Any], items: list[Any]) -> bool:
    return len(found) == len(items) and all(map(is_, found, items))


def _refill(container: Any, items: list[Any]) -> None:
    if not _holds(container, items):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(items)


def _refill_dict(container: dict[Any, Any], keys: list[Any], values: list[Any]) -> None:
    if not _holds(container, keys):
        container.clear()
    if not _holds(container.values(), values):
        for key, value in zip(keys, values, strict=True):
            container[key] = value


def _put_slot(value: Any, slot: str, item: Any) -> None:
    if getattr(value, slot, _UNSET) is not item:
        object.__delattr__(value, slot) if item is _UNSET else object.__setattr__(value, slot, item)


def _put_class(value: Any, kind: type) -> None:
    if type(value) is not kind:
        value.__class__ = kind


def _make_lazy(tensor: Any, kind: type, data: Any) -> None:
    tensor.data = data
    _put_class(tensor, kind)


def _put_values(tensor: Any, kind: type, data: Any, values: Any) -> None:
    _put_class(tensor, kind)
    if tensor.device != data.device or not tensor.is_set_to(data):
        tensor.data = data
    # Compared, since a write through `.data` leaves no other trace, and the memory may be read-only.
    if not equal(data, values):
        data.copy_(values)


def _hooks(tensor: Any) -> tuple[Any, Any]:
    return tensor._backward_hooks, tensor._post_accumulate_grad_hooks


def _put_autograd(tensor: Any, requires_grad: bool, grad: Any, hooks: list[dict[Any, Any]]) -> None:
    if not tensor.is_leaf:
        tensor.detach_()
    tensor.requires_grad, tensor.grad = requires_grad, grad
    for found, kept in zip(_hooks(tensor), hooks, strict=True):
        if found is not None:
            _refill_dict(found, list(kept), list(kept.values()))
