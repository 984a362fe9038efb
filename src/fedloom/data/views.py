"""Sources that look at another source, and read it only when they are read."""

from collections.abc import Callable, Sequence
from typing import Any

from fedloom.data.examples import SYNTHETIC, Examples, copy, count_real_rows, count_rows
from fedloom.data.schema import SchemaCheck
from fedloom.data.source import Ids, Source
from fedloom.data.turns import examples_from
from fedloom.errors import UserCodeError, name_of, quoted, warn


class View(Source):
    """The same clients as `parent`, with other examples."""

    def __init__(self, parent: Source) -> None:
        self.parent = parent

    @property
    def ids(self) -> Sequence[str]:
        return self.parent.ids


class Selected(Source):
    """Some of the parent's clients, unchanged."""

    def __init__(self, parent: Source, ids: Ids) -> None:
        self.parent: Source = parent.parent if isinstance(parent, Selected) else parent
        self._ids = ids

    @property
    def ids(self) -> Ids:
        return self._ids

    def read(self, client_id: str) -> Examples:
        return self.parent.read(client_id)

    def size(self, client_id: str) -> int | None:
        return self.parent.size(client_id)

    def reference(self) -> dict[str, Any] | None:
        return self.parent.reference()


class Mapped(View):
    """Each client as a user's function gives it."""

    def __init__(self, parent: Source, function: Callable[[Examples], object]) -> None:
        super().__init__(parent)
        self._function = function
        self._check = SchemaCheck()

    def read(self, client_id: str) -> Examples:
        examples = self.parent.read(client_id)
        try:
            mapped = examples_from(self._function, copy(examples), client_id)
        except UserCodeError:
            if count_rows(examples):
                raise
            mapped = {}  # Ordinary code, such as x.reshape(len(x), -1) or x.max(), fails on no rows.
        real = count_real_rows(examples)
        if real < count_rows(examples) and SYNTHETIC not in mapped and count_rows(mapped) > real:
            warn(
                f"{name_of(self._function)} left out the column {quoted(SYNTHETIC)}, so added rows now count "
                'as real. Return it too, as in rows | {"x": ...}.'
            )
        return self._check(client_id, mapped)


class Cached(View):
    """Each client is kept once it has been read."""

    def __init__(self, parent: Source) -> None:
        super().__init__(parent)
        self._kept: dict[str, Examples] = {}

    def read(self, client_id: str) -> Examples:
        if client_id not in self._kept:
            # Where two threads race for a client, both get the one that was kept first.
            self._kept.setdefault(client_id, copy(self.parent.read(client_id)))
        return dict(self._kept[client_id])

    def size(self, client_id: str) -> int | None:
        return self.parent.size(client_id)

    def reference(self) -> dict[str, Any] | None:
        return self.parent.reference()
