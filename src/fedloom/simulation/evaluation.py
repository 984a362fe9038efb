"""Run a model over held-out rows, in batches that ignore the borders between clients."""

from collections.abc import Iterator, Mapping
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np

from fedloom import seeds
from fedloom.data.examples import Array, Examples, as_examples, concatenate, count_rows, real_rows, take
from fedloom.data.federation import Federation
from fedloom.engines.engine import Engine, Feed, Scores, join_scores, row_specs
from fedloom.engines.feed import make_feed, naming, preprocessed
from fedloom.engines.threads import ordered_map
from fedloom.errors import DataError, FedloomError, quoted
from fedloom.simulation.binding import Part
from fedloom.simulation.state import State
from fedloom.simulation.tally import Measures, Tally, measure
from fedloom.trees import Tree

if TYPE_CHECKING:
    from fedloom.simulation.simulation import Simulation

_BATCH_VALUES = 2**19
_BATCH_ROWS = 256


def evaluate(self: "Simulation", state: State, data: Federation | Examples) -> dict[str, Any]:
    """The loss and metrics over all real rows of `data`, and their number as `examples`."""
    engine, parts = self.engine_of(state), parts_of(data, self.model.input_columns)
    if not self.binding.checked and (first := next((part for part in parts if count_rows(part[1])), None)):
        self.binding.check(first)
        parts = chain([first], parts)
    return _pooled(engine, state.weights, parts, self.seed, self.workers)


def predict(self: "Simulation", state: State, data: Federation | Examples) -> Any:
    """The model's outputs for each row of `data`, in order. It needs no labels."""
    engine = self.engine_of(state)
    feeds = enumerate(_feeds(engine, parts_of(data, self.model.input_columns), False))
    scores = list(
        ordered_map(lambda each: _scores(engine, state.weights, self.seed, each), feeds, self.workers)
    )
    if not scores:
        raise DataError("The data has no rows to predict.")
    return self.model.arrange_outputs([np.array(head.outputs) for head in join_scores(scores)])


def parts_of(data: Any, inputs: tuple[str, ...]) -> Iterator[Part]:
    """The parts of a federation, of examples, or of a bare array for a model's only input."""
    if isinstance(data, Federation):
        return ((f"client {quoted(client_id)}", data.peek(client_id)) for client_id in data)
    if isinstance(data, np.ndarray) and len(inputs) == 1:
        data = {inputs[0]: data}
    if isinstance(data, Mapping) and any(isinstance(value, Mapping) for value in data.values()):
        raise DataError("The data is a dict of clients. Make it a federation with fl.from_clients(data).")
    return iter([("The data", as_examples(data, "The data"))])


def _pooled(engine: Engine, weights: Tree, parts: Iterator[Part], seed: int, workers: int) -> dict[str, Any]:
    def measured(numbered: tuple[int, Feed]) -> tuple[int, Measures]:
        rows, count = numbered[1], len(numbered[1].inputs[0])
        scores = _scores(engine, weights, seed, numbered)
        return count, measure(engine, rows.targets, slice(None), np.array([count]), scores)

    feeds = _feeds(engine, ((where, real_rows(rows)) for where, rows in parts), True)
    tally, examples = Tally(engine), 0
    for count, measures in ordered_map(measured, enumerate(feeds), workers):
        tally.add(measures)
        examples += count
    if not examples:
        raise DataError("The data has no real rows to evaluate on.")
    return tally.result() | {"examples": examples}


def _scores(engine: Engine, weights: Tree, seed: int, numbered: tuple[int, Feed]) -> list[Scores]:
    return engine.evaluate(weights, numbered[1], seeds.integer(seed, "evaluation", numbered[0]))


def _feeds(engine: Engine, parts: Iterator[Part], labelled: bool) -> Iterator[Feed]:
    def feed(where: str, rows: Examples) -> Feed:
        with naming(where):
            return make_feed(engine, preprocessed(engine.model, rows, where), labelled=labelled)

    for batch in _regrouped(parts):
        try:
            made = feed(batch[0][0], concatenate([rows for _, rows in batch]))
        except FedloomError:
            # Go through the clients one by one, to name the right one.
            for where, rows in batch:
                feed(where, concatenate([rows]))
            raise
        yield made


def _regrouped(parts: Iterator[Part]) -> Iterator[list[Part]]:
    """Slices of the parts, in batches of one size as long as the columns stay alike."""
    batch: list[Part] = []
    form: object = None
    size = room = 0
    for where, rows in parts:
        if count_rows(rows) and form != (form := (list(rows), row_specs(rows.values()))):
            if batch:
                yield batch
            batch, size = [], _batch_rows(rows)
            room = size
        start = 0
        while start < count_rows(rows):
            count = min(room, count_rows(rows) - start)
            batch.append((where, take(rows, slice(start, start + count))))
            start, room = start + count, room - count
            if not room:
                yield batch
                batch, room = [], size
    if batch:
        yield batch


def _batch_rows(rows: Mapping[str, Array]) -> int:
    """A power of two, smaller for large rows."""
    fit = max(1, _BATCH_VALUES // max(1, sum(column[:1].size for column in rows.values())))
    return int(np.clip(1 << (fit.bit_length() - 1), 8, _BATCH_ROWS))
