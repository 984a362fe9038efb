"""What a federation needs from the place where its clients are."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from fedloom.data.examples import Examples


class Source(ABC):
    """Reads clients by id."""

    @property
    @abstractmethod
    def ids(self) -> Sequence[str]:
        """The clients' ids in order. `in` must be fast on it, and it may be lazy."""

    @abstractmethod
    def read(self, client_id: str) -> Examples:
        """One known client's checked examples. The arrays may be shared: callers never write to them."""

    def size(self, client_id: str) -> int | None:
        """The client's rows if that is known without reading it. The answer never changes."""
        return None
