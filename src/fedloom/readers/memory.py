"""Federations from arrays that are in memory, and from a function."""

import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from fedloom.data.examples import (
    Examples,
    as_examples,
    count_rows,
    detach,
    join,
    keep_uneven,
    take,
    uneven_names,
)
from fedloom.data.federation import Federation
from fedloom.data.labels import as_classes, class_values, with_numbered_labels
from fedloom.data.limits import MAX_CLIENTS, at_most
from fedloom.data.source import Ids, SchemaCheck, Source, as_id
from fedloom.data.views import check_function, examples_from
from fedloom.errors import DataError, SettingError, quoted
from fedloom.partition import ByColumn, Partitioner


class InMemory(Source):
    """Clients laid end to end in one set of columns, which become its own. Reading a client is a slice."""

    def __init__(self, ids: Ids, columns: Examples, sizes: Sequence[int]) -> None:
        self.ids, self._columns = ids, columns
        for column in columns.values():
            column.flags.writeable = False
        ends = np.cumsum(sizes, dtype=np.int64).tolist()
        self._rows = {key: slice(end - size, end) for key, size, end in zip(ids, sizes, ends, strict=True)}

    def read(self, client_id: str) -> Examples:
        return take(self._columns, self._rows[client_id])

    def size(self, client_id: str) -> int:
        return int(self._rows[client_id].stop - self._rows[client_id].start)


class OnDemand(Source):
    """Clients that a function makes or loads."""

    def __init__(
        self, ids: Iterable[object], load: Callable[[Any], object], classes: Sequence[str | int] | None
    ) -> None:
        given = at_most(ids, MAX_CLIENTS, "clients") if iter(ids) is ids else ids
        self.ids, self._numbered = Ids(given), isinstance(given, range)
        self._as_given = {} if self._numbered else {as_id(k): k for k in given if not isinstance(k, str)}
        self._load, self._classes, self._check = load, classes, SchemaCheck()

    def read(self, client_id: str) -> Examples:
        key = int(client_id) if self._numbered else self._as_given.get(client_id, client_id)
        examples, where = examples_from(self._load, key, client_id), f"client {quoted(client_id)}"
        return self._check(client_id, with_numbered_labels(examples, self._classes, where))


def from_clients(clients: Mapping[Any, object], *, classes: Sequence[str] | None = None) -> Federation:
    """A federation of `{id: examples}`, in the order given. The arrays are copied.

    A client's examples are a dict of columns or a pair `(x, y)`. `classes` names the values of `y`, and
    text in `y` becomes its place in that list.
    """
    if not isinstance(clients, Mapping):
        raise DataError(
            f"from_clients takes a dict from id to examples, not {type(clients).__name__}. "
            "To number the clients of a list, pass dict(enumerate(clients))."
        )
    ids, values, parts = Ids(clients), class_values(classes), []
    for client_id, value in zip(ids, clients.values(), strict=True):
        where = f"client {quoted(client_id)}"
        parts.append(with_numbered_labels(as_examples(value, where), values, where))
    uneven = {name for part in parts for name in uneven_names(part)}
    parts = list(map(SchemaCheck(), ids, (keep_uneven(part, uneven) for part in parts)))
    return Federation(InMemory(ids, join(parts), list(map(count_rows, parts))), classes=as_classes(values))


def from_arrays(
    examples: object, partition: Partitioner, seed: int = 0, *, classes: Sequence[str] | None = None
) -> Federation:
    """One data set, a dict of columns or a pair `(x, y)`, partitioned among clients. The arrays are copied.

    `partition` comes from `fedloom.partition`, or is any object with the same `split` method. `classes`
    names the values of `y`, and text in `y` becomes its place in that list.
    """
    if isinstance(partition, type | str) or not isinstance(partition, Partitioner):
        raise SettingError(
            f"partition must be a partitioner, such as fl.partition.IID(num_clients=10), not {reprlib.repr(partition)}."
            + " Give x and y as one pair: from_arrays((x, y), partition)." * hasattr(partition, "shape")
        )
    values = class_values(classes)
    whole = with_numbered_labels(as_examples(examples, "from_arrays"), values, "from_arrays")
    parts = {key: np.asarray(rows) for key, rows in partition.split(whole, seed).items()}
    for key, rows in parts.items():
        are_numbers = rows.ndim == 1 and rows.dtype.kind in "iu"
        if rows.shape != (0,) and not (are_numbers and 0 <= rows.min() <= rows.max() < count_rows(whole)):
            last = count_rows(whole) - 1
            raise DataError(f"client {quoted(key)}: the partitioner must give row numbers from 0 to {last}.")
    order = np.concatenate([[], *parts.values()], dtype=np.intp, casting="unsafe")
    source = InMemory(Ids(parts), detach(take(whole, order)), list(map(len, parts.values())))
    is_natural = isinstance(partition, ByColumn)
    source.has_holes = not is_natural and any((np.diff(rows) != 1).any() for rows in parts.values())
    return Federation(source, classes=as_classes(values))


def from_function(
    ids: Iterable[object], load: Callable[[Any], object], *, classes: Sequence[str] | None = None
) -> Federation:
    """A federation that calls `load(id)` each time a client is read, and keeps nothing.

    `load` gets each id as it was given in `ids`, so a number stays a number, and returns a dict of columns
    or a pair `(x, y)`. It never runs in two threads at once. `classes` is as in `from_clients`.
    """
    check_function("load", load)
    if not isinstance(ids, Iterable):
        raise DataError(f"ids must list the clients' ids, such as range(100), not {ids!r}.")
    values = class_values(classes)
    return Federation(OnDemand(ids, load, values), classes=as_classes(values))
