"""Calling a user's function, which need not be safe to run in two threads at once."""

from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from fedloom.data.examples import Examples, as_examples, copy
from fedloom.errors import SettingError, name_of, quoted, user_code
from fedloom.processes import ProcessLock

# The locks live here, not in the federations, since several may share one function.
_locks: WeakValueDictionary[int, ProcessLock] = WeakValueDictionary()
_locks_guard = ProcessLock()


def turn_in(function: object) -> ProcessLock:
    """The lock that a thread holds while it runs `function`."""
    while isinstance(function, partial):
        function = function.func
    # A bound method is a new object each time it is named, so it goes by its owner.
    owner = getattr(function, "__self__", function)
    with _locks_guard:
        return _locks.setdefault(id(owner), ProcessLock())


def check_function(name: str, function: object) -> None:
    if not callable(function):
        raise SettingError(f"{name} must be a function, not {type(function).__name__}.")


def examples_from(function: Callable[[Any], object], argument: object, client_id: str) -> Examples:
    """What `function(argument)` gives for a client, checked. Any error names the client."""
    where = f"client {quoted(client_id)}: {name_of(function)}"
    with turn_in(function):
        with user_code(where):
            result = function(argument)
        # The function may keep its arrays, and fill them again on its next turn.
        return copy(as_examples(result, where))
