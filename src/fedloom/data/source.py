"""What a federation needs from the place where its clients are: their ids, and rows of one schema."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, overload

import numpy as np

from fedloom.data.examples import Array, Examples, count_rows
from fedloom.data.limits import MAX_CLIENTS, at_most
from fedloom.errors import DataError, quoted


def as_id(value: object) -> str:
    """A client's id as a plain `str`. Text stays as it was typed; a whole number or UTF-8 becomes text."""
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, (int, np.integer)) and not isinstance(value, bool):
        return str(int(value))
    if isinstance(value, bytes):
        with suppress(UnicodeDecodeError):
            return value.decode("utf-8")
    raise DataError(f"{value!r} cannot be a client's id. Use text, a whole number or UTF-8 bytes.")


class Ids(Sequence[str]):
    """Distinct client ids in a fixed order, with a fast `in`. Equal to a list or tuple of the same ids."""

    def __init__(self, ids: Iterable[object]) -> None:
        if isinstance(ids, str | bytes) or not isinstance(ids, Iterable):
            raise DataError(f"Expected a list of client ids, not {ids!r}. For one client, write [{ids!r}].")
        ordered = [
            value if type(value) is str else as_id(value) for value in at_most(ids, MAX_CLIENTS, "clients")
        ]
        if isinstance(ids, set | frozenset):
            ordered.sort()  # A set's order differs from one process to the next.
        self._ordered = tuple(ordered)
        self._members = frozenset(ordered)
        if len(self._members) < len(ordered):
            repeated, times = Counter(ordered).most_common(1)[0]
            raise DataError(f"The id {quoted(repeated)} is given {times} times. Give each client once.")

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice) -> list[str]: ...
    def __getitem__(self, index: int | slice) -> str | list[str]:
        return list(self._ordered[index]) if isinstance(index, slice) else self._ordered[index]

    def __contains__(self, client_id: object) -> bool:
        return isinstance(client_id, str) and client_id in self._members

    def __iter__(self) -> Iterator[str]:
        return iter(self._ordered)

    def __len__(self) -> int:
        return len(self._ordered)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Ids | list | tuple):
            return NotImplemented
        return len(self) == len(other) and self._ordered == tuple(other)

    def __hash__(self) -> int:
        return hash(self._ordered)

    def __repr__(self) -> str:
        more = f", and {len(self) - 10:,} more" if len(self) > 10 else ""
        return f"[{', '.join(map(quoted, self[:10]))}{more}]"


class Source(ABC):
    """Reads clients by id."""

    ids: Sequence[str]
    """The clients' ids in order. `in` must be fast on it, and it may be lazy."""
    has_holes = False
    """Whether it has shuffled its rows or left some out, so that neighbours may not have been neighbours."""

    @abstractmethod
    def read(self, client_id: str) -> Examples:
        """One known client's checked examples. The arrays may be shared: callers never write to them."""

    def size(self, client_id: str) -> int | None:
        """The client's rows if that is known without reading it. The answer never changes."""
        return None

    def reference(self) -> dict[str, Any] | None:
        """JSON values, with a `"kind"`, from which the same source can be opened again; or None."""
        return None


class SchemaCheck:
    """Holds every client to the schema of the first one with rows. Only the width of a type may differ."""

    def __init__(self) -> None:
        self._first: tuple[str, Examples] | None = None

    def __call__(self, client_id: str, examples: Examples) -> Examples:
        """The examples if they fit. A client with no rows, however it is written, takes the schema."""
        if count_rows(examples) == 0:
            return examples if self._first is None else dict(self._first[1])
        if self._first is None:
            self._first = client_id, {name: column[:0].copy() for name, column in examples.items()}
        first_id, expected = self._first

        def differs(here: str, there: str, fix: str) -> DataError:
            return DataError(
                f"client {quoted(client_id)}: {here}, but in client {quoted(first_id)} {there}. {fix}"
            )

        if examples.keys() != expected.keys():
            ours, theirs = (", ".join(map(quoted, names)) for names in (examples, expected))
            raise differs(
                f"the columns are {ours}", f"they are {theirs}", "Give every client the same columns."
            )
        for name, column in examples.items():
            if column.shape[1:] != (other := expected[name]).shape[1:]:
                fix = "Give rows one shape, or keep uneven rows in a one-dimensional array of dtype object."
                raise differs(f"a row of {quoted(name)} has {_shape(column)}", f"it has {_shape(other)}", fix)
            if _kind(column) != _kind(other):
                fix = "Give the column one type in every client."
                raise differs(f"{quoted(name)} holds {_type(column)}", f"it holds {_type(other)}", fix)
        return examples


def _kind(column: Array) -> str:
    # No integer type is wide enough for both uint64 and a signed one.
    return "i" if column.dtype.kind == "u" and column.dtype != np.uint64 else column.dtype.kind


def _shape(column: Array) -> str:
    return "no fixed shape" if column.dtype == object and column.ndim == 1 else f"shape {column.shape[1:]}"


def _type(column: Array) -> str:
    return "text or uneven rows" if column.dtype == object else str(column.dtype)
