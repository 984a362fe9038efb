"""Neighbouring clients in groups that fit an accelerator's memory."""

from collections.abc import Callable, Iterable, Iterator

from fedloom.engines.engine import J


def packed(jobs: Iterable[J], size: Callable[[J], int], most: int, most_bytes: int) -> Iterator[list[J]]:
    """The jobs in order. One that is too large, or whose batches are still to be made, is by itself."""
    group: list[J] = []
    held = 0
    for job in jobs:
        needed = size(job) if isinstance(job.batches, list) else most_bytes + 1
        if group and (len(group) == most or held + needed > most_bytes):
            yield group
            group, held = [], 0
        group.append(job)
        held += needed
    if group:
        yield group
