"""Names the rule or aggregator, the round and the client when a user's part of an algorithm raises."""

from collections.abc import Callable
from typing import Any, TypeVar

from fedloom.errors import FedloomError, quoted, user_code

T = TypeVar("T")


def call(round: int, client_id: str | None, method: Callable[..., T], *arguments: Any) -> T:
    """`method(*arguments)`. The message is put together only on failure, as this runs for every client."""
    try:
        return method(*arguments)
    except FedloomError:
        raise
    except Exception:
        who = "" if client_id is None else f"client {quoted(client_id)}, "
        with user_code(f"{who}round {round}: {method.__qualname__}"):
            raise
