"""Run a model over held-out rows, in batches that ignore the borders between clients."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np

from fedloom import seeds
from fedloom.data.examples import Array, Examples, concatenate, count_rows, take
from fedloom.engines.engine import Engine, Feed, Scores
from fedloom.engines.feed import make_feed, naming, preprocessed
from fedloom.engines.threads import ordered_map
from fedloom.errors import FedloomError, quoted
from fedloom.simulation.tally import Measures, measure
from fedloom.trees import Tree

if TYPE_CHECKING:
    from fedloom.simulation.simulation import Simulation

Piece: TypeAlias = tuple[str | None, Examples]
"""Some rows, after the id of their client if they have one."""
Task: TypeAlias = tuple[Tree, Iterable[Piece]]
"""Weights, and the rows to run them on."""

_BATCH_VALUES = 2**19
_BATCH_ROWS = 256


class Batch(NamedTuple):
    """Rows of which the first `lengths[0]` are `owners[0]`'s, and so on."""

    owners: list[str | None]
    lengths: Array
    rows: Feed


class Scored(NamedTuple):
    """A batch once the model has seen it."""

    owners: list[str | None]
    lengths: Array
    targets: tuple[Array, ...]
    scores: list[Scores]
    measures: Measures | None
    """Of the batch as a whole, where they were asked for."""


def where_of(owner: str | None) -> str:
    return "The data" if owner is None else f"client {quoted(owner)}"


def scored(
    sim: "Simulation", tasks: Iterable[Task], *, labelled: bool = True, measured: bool = False
) -> Iterator[Scored]:
    """The model's scores for every row, in order. The user's code runs on the calling thread alone."""
    engine = sim.binding.engine

    def score(numbered: tuple[int, tuple[Tree, Batch]]) -> Scored:
        number, (weights, (owners, lengths, rows)) = numbered
        scores = engine.evaluate(weights, rows, seeds.integer(sim.seed, "evaluation", number))
        whole = lengths.sum(keepdims=True)
        measures = measure(engine, rows.targets, slice(None), whole, scores) if measured else None
        return Scored(owners, lengths, rows.targets, scores, measures)

    work = ((weights, batch) for weights, pieces in tasks for batch in batches(engine, pieces, labelled))
    return ordered_map(score, enumerate(work), sim.workers)


def batches(engine: Engine, pieces: Iterable[Piece], labelled: bool = True) -> Iterator[Batch]:
    """The rows as the network takes them, preprocessed and checked."""

    def feed(batch: list[Piece]) -> Feed:
        where, rows = where_of(batch[0][0]), concatenate([rows for _, rows in batch])
        with naming(where):
            return make_feed(engine, preprocessed(engine.model, rows, where), labelled=labelled)

    for batch, lengths in _regrouped(pieces):
        try:
            made = feed(batch)
        except FedloomError:
            # Go through the clients one by one, to name the right one.
            for piece in batch:
                feed([piece])
            raise
        yield Batch([owner for owner, _ in batch], np.array(lengths), made)


def _regrouped(pieces: Iterable[Piece]) -> Iterator[tuple[list[Piece], list[int]]]:
    """Slices of the pieces and their lengths, in batches of one size as long as the columns stay alike."""
    batch: list[Piece] = []
    lengths: list[int] = []
    form: object = None
    size = room = 0
    for owner, rows in pieces:
        start, count = 0, count_rows(rows)
        if count and form != (form := [(name, c.shape[1:], c.dtype) for name, c in rows.items()]):
            if batch:
                yield batch, lengths
            batch, lengths = [], []
            room = size = _batch_rows(rows)
        while start < count:
            length = min(room, count - start)
            batch.append((owner, rows if length == count else take(rows, slice(start, start + length))))
            lengths.append(length)
            start, room = start + length, room - length
            if not room:
                yield batch, lengths
                batch, lengths, room = [], [], size
    if batch:
        yield batch, lengths


def _batch_rows(rows: Examples) -> int:
    """A power of two, smaller for large rows."""
    fit = max(1, _BATCH_VALUES // max(1, sum(column[:1].size for column in rows.values())))
    return int(np.clip(1 << (fit.bit_length() - 1), 8, _BATCH_ROWS))
