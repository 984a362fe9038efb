"""Sources that look at another source, and read it only when they are read."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import copy as shallow_copy
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from fedloom.data.examples import (
    SYNTHETIC,
    Array,
    Examples,
    as_examples,
    copy,
    count_rows,
    synthetic_marks,
    take,
)
from fedloom.data.labels import classes_of
from fedloom.data.source import Ids, SchemaCheck, Source
from fedloom.errors import DataError, FedloomError, SettingError, UserCodeError, name_of, quoted, user_code
from fedloom.processes import ProcessLock

_MOST_CLIENTS_TRIED = 1000
# The locks live here, not in the federations, since several may share one function.
_locks: WeakValueDictionary[int, ProcessLock] = WeakValueDictionary()
_locks_guard = ProcessLock()


class View(Source):
    """The same clients as `parent`, with other examples."""

    def __init__(self, parent: Source) -> None:
        self.parent = parent

    @property
    def ids(self) -> Sequence[str]:  # type: ignore[override]
        return self.parent.ids


class Unchanged(View):
    """Each client is just as `parent` has it."""

    def read(self, client_id: str) -> Examples:
        return self.parent.read(client_id)

    def size(self, client_id: str) -> int | None:
        return self.parent.size(client_id)

    def reference(self) -> dict[str, Any] | None:
        return self.parent.reference()


class Selected(Unchanged):
    """Some of the parent's clients."""

    def __init__(self, parent: Source, ids: Ids) -> None:
        super().__init__(parent.parent if isinstance(parent, Selected) else parent)
        self._ids = ids

    @property
    def ids(self) -> Ids:  # type: ignore[override]
        return self._ids


class Cached(Unchanged):
    """Each client is kept once it has been read."""

    def __init__(self, parent: Source) -> None:
        super().__init__(parent)
        self._kept: dict[str, Examples] = {}

    def read(self, client_id: str) -> Examples:
        if client_id not in self._kept:
            # Where two threads race for a client, both get the one that was kept first.
            self._kept.setdefault(client_id, copy(self.parent.read(client_id)))
        return dict(self._kept[client_id])


class Changed(View):
    """Each client is made from that client of `parent`, which a copy of the view may have replaced."""


def with_source(view: Source, old: Source, new: Source) -> Source:
    """The same views, over `new` in the place of `old`."""
    if view is old:
        return new
    assert isinstance(view, View)
    if isinstance(view, Cached):
        return Cached(with_source(view.parent, old, new))
    twin = shallow_copy(view)
    twin.parent = with_source(view.parent, old, new)
    return twin


class Mapped(Changed):
    """Each client as a user's function gives it."""

    def __init__(self, parent: Source, function: Callable[[Examples], object]) -> None:
        super().__init__(parent)
        self.function, self._check = function, SchemaCheck()

    def apply(self, examples: Examples, client_id: str) -> Examples:
        return examples_from(self.function, copy(examples), client_id)

    def read(self, client_id: str) -> Examples:
        examples = self.parent.read(client_id)
        try:
            mapped = self.apply(examples, client_id)
        except UserCodeError:
            if count_rows(examples):
                raise
            mapped = {}  # Ordinary code, such as x.reshape(len(x), -1) or x.max(), fails on no rows.
        if mapped and (marks := synthetic_marks(examples)) is not None:
            mapped[SYNTHETIC] = self._marks(marks, examples, mapped, client_id)
        return self._check(client_id, mapped)

    def _marks(self, marks: Array, examples: Examples, mapped: Examples, client_id: str) -> Array:
        """Which mapped rows are synthetic. Unmarked, they would be counted as real, and tested on."""
        rows, real = count_rows(mapped), np.count_nonzero(~marks)
        if SYNTHETIC in mapped:
            return np.asarray(mapped[SYNTHETIC].reshape(rows, -1 if rows else 1).astype(bool).any(axis=1))
        if real in (0, len(marks)) or rows == 0:
            return np.full(rows, real == 0)
        if rows == len(marks) and _share_a_column(examples, mapped):
            return marks.copy()
        with suppress(UserCodeError):
            alone = self.apply(take(examples, ~marks), client_id)
            if rows == len(marks) and _share_a_column(alone, take(mapped, ~marks)):
                return marks.copy()
            if _share_a_column(alone, mapped):
                return np.zeros(rows, bool)  # The function drops the added rows.
        raise DataError(
            f"client {quoted(client_id)}: {name_of(self.function)} left out the column {quoted(SYNTHETIC)}, "
            'so its added rows cannot be told from real ones. Return it too, as in rows | {"x": ...}.'
        )

    def keeps_labels(self, classes: int) -> bool:
        """Whether class names still hold. Clients from all over are tried, until every class has been met."""
        unmet, ids = set(range(classes)), self.ids
        for position in np.linspace(0, len(ids) - 1, min(len(ids), _MOST_CLIENTS_TRIED)).round().astype(int):
            # A client that fails is named when it is read for its own sake.
            with suppress(FedloomError):
                if not count_rows(examples := self.parent.read(client_id := ids[position])):
                    continue
                mapped = self.apply(examples, client_id)
                if "y" not in examples or ("y" not in mapped and count_rows(mapped)):
                    return True
                labels = _labels(examples)
                if not (np.array_equal(labels, _labels(mapped)) or self._only_moves(examples, client_id)):
                    return False
                if not (unmet := unmet - set(np.unique(labels).tolist())):
                    break
        return True

    def _only_moves(self, examples: Examples, client_id: str) -> bool:
        """Whether the rows of each class keep their label, though the function drops, repeats or reorders them."""
        labels = _labels(examples)
        with suppress(FedloomError):
            return len(labels) == count_rows(examples) and all(
                set(_labels(self.apply(take(examples, labels == label), client_id))) <= {label}
                for label in np.unique(labels)
            )
        return False


def _share_a_column(one: Examples, other: Examples) -> bool:
    """Whether some column of numbers is in both, which shows that their rows are in the same order."""
    ours, theirs = ([c.reshape(-1) for c in rows.values() if c.dtype.kind in "biuf"] for rows in (one, other))
    return any(np.array_equal(old, new, equal_nan=True) for old in ours for new in theirs)


def _labels(examples: Examples) -> Any:
    """A label a row, whether as an id or one-hot; or else all the values, as of masks or sequences."""
    if not count_rows(examples):
        return np.zeros(0)
    try:
        values, codes = classes_of(examples, "y", "map")
    except DataError:
        return np.concatenate([np.ravel(row) for row in examples["y"]])
    return np.array(values)[codes]


def lock_of(function: object) -> ProcessLock:
    """The lock that a thread holds while it runs a user's function, which need not be safe to run in two."""
    while isinstance(function, partial):
        function = function.func
    # A bound method is a new object each time it is named, so it goes by its owner.
    with _locks_guard:
        return _locks.setdefault(id(getattr(function, "__self__", function)), ProcessLock())


def check_function(name: str, function: object) -> None:
    if not callable(function):
        raise SettingError(f"{name} must be a function, not {type(function).__name__}.")


def examples_from(function: Callable[[Any], object], argument: object, client_id: str) -> Examples:
    """What `function(argument)` gives for a client, checked. Any error names the client."""
    where = f"client {quoted(client_id)}: {name_of(function)}"
    with lock_of(function):
        with user_code(where):
            result = function(argument)
        # The function may keep its arrays, and fill them again at its next call.
        return copy(as_examples(result, where))
