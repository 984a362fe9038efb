"""Aggregators that need every client's reply at once."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from fedloom.aggregate.aggregator import Aggregate, Aggregator, Cohort, Reply, Turn
from fedloom.errors import SettingError
from fedloom.trees import Nest, each

Replies: TypeAlias = dict[str, Reply]
"""By client."""

# A block stays in the processor's cache, unless there are so many clients that its rows would be too short.
_CACHED_VALUES, _LEAST_WIDTH, _BLOCK_VALUES = 2**17, 2**11, 2**22


class Stack(Aggregator):
    """Holds the round's replies until `finish`, which gets them by client."""

    def check(self, cohort: Cohort) -> None:
        if cohort.size and cohort.reply_bytes and cohort.size * cohort.reply_bytes > (free := free_bytes()):
            raise SettingError(
                f"{type(self).__name__} holds all {cohort.size:,} updates of a round at once, which takes "
                f"{cohort.size * cohort.reply_bytes / 1e9:,.1f} GB, but {free / 1e9:,.1f} GB of memory is free. Keep "
                f"clients_per_round under {free // cohort.reply_bytes:,}, or use Clip, which holds only a sum."
            )

    def encode(self, reply: Reply, memory: Nest, client_id: str, turn: Turn) -> tuple[Replies, Nest]:
        return {client_id: reply}, memory

    def reduce(self, total: Replies | None, message: Replies) -> Replies:
        total = total or {}
        total.update(message)
        return total


@dataclass(frozen=True)
class Collect(Stack):
    """Hands the server every client's arrays, stacked on a new first axis in the cohort's order.

    It is for one small channel, inside `ByChannel`.
    """

    def check(self, cohort: Cohort) -> None:
        """The size of a whole reply says nothing of one channel's."""

    def finish(self, total: Replies, turn: Turn) -> Aggregate:
        replies = [each(lambda channel: channel.value, reply) for reply in total.values()]
        return Aggregate(each(partial(each, lambda *arrays: np.stack(arrays)), *replies), turn.state)


def blocks(arrays: Sequence[Any]) -> Iterator[np.ndarray]:
    """Some columns at a time of the matrix with one flattened array a row, so that it is never held twice."""
    rows = [np.ravel(array) for array in arrays]
    width = max(1, min(max(_CACHED_VALUES // len(rows), _LEAST_WIDTH), _BLOCK_VALUES // len(rows)))
    for start in range(0, max(1, rows[0].size), width):
        yield np.array([row[start : start + width] for row in rows])


def free_bytes() -> int:
    import psutil

    free: int = psutil.virtual_memory().available
    # In a container psutil sees the host's memory.
    for limit in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            allowed = int(Path("/sys/fs/cgroup", limit).read_bytes())
            free = min(free, max(0, allowed - psutil.Process().memory_info().rss))
    return free
