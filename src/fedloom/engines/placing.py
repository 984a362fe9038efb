"""A framework's copies of NumPy weights."""

from collections.abc import Callable
from typing import Any

from fedloom.data.examples import Array
from fedloom.trees import Tree


class Placer:
    """An array that cannot change is copied once, so a frozen backbone serves all clients and rounds."""

    def __init__(self, place: Callable[[Array], Any]) -> None:
        self._place = place
        self._placed: dict[str, tuple[Array, Any]] = {}

    def __call__(self, weights: Tree) -> Tree:
        placed = {}
        for name, array in weights.items():
            source, copy = self._placed.get(name, (None, None))
            if array.flags.writeable or source is not array:
                copy = self._place(array)
                self._placed[name] = array, copy
            placed[name] = copy
        return placed
