"""A lazy, immutable mapping from client id to examples."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fedloom.data.examples import Examples, copy
from fedloom.data.source import Source
from fedloom.errors import UnknownClientError, quoted


class Federation(Mapping[str, Examples]):
    """Clients by id. A client is read when it is asked for, and what comes back is the caller's own copy.

    `classes` names the values of `y`, where they have names. `encoding` is how a table or an image folder
    became columns, as JSON values, for `like=`. Views and saved copies keep both.
    """

    def __init__(
        self,
        source: Source,
        *,
        classes: Sequence[str] | None = None,
        encoding: Mapping[str, Any] | None = None,
    ) -> None:
        self.source = source
        self.classes = None if classes is None else tuple(classes)
        self.encoding = encoding

    @property
    def client_ids(self) -> Sequence[str]:
        return self.source.ids

    def peek(self, client_id: str) -> Examples:
        """A client's examples without the copy. Do not write to them."""
        if client_id not in self:
            raise UnknownClientError(f"There is no client {quoted(client_id)}.")
        return self.source.read(client_id)

    def __getitem__(self, client_id: str) -> Examples:
        return copy(self.peek(client_id))

    def __contains__(self, client_id: object) -> bool:
        return client_id in self.source.ids

    def __iter__(self) -> Iterator[str]:
        return iter(self.source.ids)

    def __len__(self) -> int:
        return len(self.source.ids)
