"""A cache of compiled programs that cannot grow without end."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

T = TypeVar("T")


class Same:
    """A key for this very object, which may not be hashable. It holds it, so its id cannot pass to another."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and other._value is self._value

    def __hash__(self) -> int:
        return id(self._value)


class BoundedCache:
    """Keeps what was used last. Things are made one at a time, since tracing a network is not thread-safe."""

    def __init__(self, capacity: int = 256) -> None:
        self._capacity = capacity
        self._items: OrderedDict[Hashable, Any] = OrderedDict()
        self._reading, self._making = threading.Lock(), threading.RLock()

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        found: T | None = self._find(key)
        if found is not None:
            return found
        with self._making:
            found = self._find(key)
            made = make() if found is None else found
            with self._reading:
                self._items[key] = made
                if len(self._items) > self._capacity:
                    self._items.popitem(last=False)
            return made

    def _find(self, key: Hashable) -> Any:
        with self._reading:
            if key in self._items:
                self._items.move_to_end(key)
            return self._items.get(key)
