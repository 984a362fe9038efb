"""Named arrays, and the little that the mathematics of a round needs from any framework."""

import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

Tree: TypeAlias = dict[str, Any]
"""Arrays by name. They are NumPy's, except inside a client's steps, where they are the engine's."""

Nest: TypeAlias = dict[str, Any]
"""Arrays, numbers and further nests by name: the form of all state, so that any state can be saved."""


def each(function: Callable[..., Any], first: Mapping[str, Any], *others: Mapping[str, Any]) -> Tree:
    """`function` of the arrays that share a name, for each name in `first`."""
    return {name: function(array, *(other[name] for other in others)) for name, array in first.items()}


def leaves(nest: Mapping[str, Any]) -> Iterator[Any]:
    for value in nest.values():
        if isinstance(value, Mapping):
            yield from leaves(value)
        else:
            yield value


def map_leaves(function: Callable[[Any], Any], nest: Mapping[str, Any]) -> Nest:
    """A new nest of the same form, with `function` of each leaf, taken in the order of `leaves`."""
    return each(
        lambda value: map_leaves(function, value) if isinstance(value, Mapping) else function(value), nest
    )


def namespace(array: Any) -> Any:
    """The module with `sqrt`, `sign`, `zeros_like` and so on for this array."""
    if hasattr(array, "__array_namespace__"):
        return array.__array_namespace__()
    return sys.modules[type(array).__module__.partition(".")[0]]


def zeros_like(tree: Mapping[str, Any]) -> Tree:
    return each(lambda array: namespace(array).zeros_like(array), tree)


def count_bytes(tree: Mapping[str, Any]) -> int:
    return sum(array.nbytes for array in tree.values())


def is_finite(tree: Mapping[str, Any]) -> bool:
    return all(np.isfinite(array).all() for array in tree.values())


def read_only(array: Any) -> Any:
    """A NumPy array that nobody can write to. One that is writable is copied."""
    array = np.asarray(array)
    if array.flags.writeable:
        array = array.copy()
        array.flags.writeable = False
    return array
