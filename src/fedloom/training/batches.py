"""The path of a client's data: source, added rows, batches, transforms, preprocessing, engine."""

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import cycle, groupby, islice
from typing import Any, NamedTuple

import numpy as np

from fedloom import seeds
from fedloom.augment.pipeline import Pipeline
from fedloom.data.examples import (
    SYNTHETIC,
    Array,
    Examples,
    as_examples,
    column_of,
    concatenate,
    copy,
    count_real_rows,
    count_rows,
    is_real,
    real_rows,
    take,
)
from fedloom.data.federation import Federation
from fedloom.data.standardize import Standardize
from fedloom.engines.checks.binding import Binding
from fedloom.engines.engine import Batches, Feed, row_specs
from fedloom.engines.feed import given_labels, make_feed, naming, preprocessed, with_others
from fedloom.engines.sequences import uneven_columns
from fedloom.errors import DataError, SettingError, quoted, user_code
from fedloom.readers.batches import read_batches
from fedloom.training.cohorts import Sample
from fedloom.training.conditions import Visit
from fedloom.training.schedule import Schedule, Schedules
from fedloom.trees import Nest

# Rows are transformed and preprocessed about this many at a time, so a large client is never held twice.
_BLOCK_ROWS = 512
_EAGER_BYTES = 32 * 2**20
_INFERENCE_ROWS = 256
_USUAL = Visit()


@dataclass
class Loader:
    """Reads one client at a time. Its lock is held wherever the user's data code runs."""

    binding: Binding
    pipeline: Pipeline
    schedules: Schedules
    seed: int
    first: tuple[str, Examples] | None = None
    """A few of the first rows that it met, and whose they are."""
    watch: Callable[[str, Examples], None] | None = None
    """Is shown the rows of each client of a federation, as they are read for a round."""
    lock: threading.RLock = field(default_factory=threading.RLock)

    def meet(self, client_id: str, rows: Examples) -> None:
        """Check the model against these rows, if they are the first."""
        with self.lock:
            if self.first is None and count_rows(rows):
                if not self.binding.checked:
                    self.binding.check((_where(client_id), rows))
                self.first = client_id, copy(take(rows, slice(2)))
                self.pipeline.num_classes = self.binding.num_classes
                self.pipeline.classes = self.binding.classes

    def read(self, sample: Sample, round: int, broadcast: Nest) -> Iterator["ClientData"]:
        """The data of each client that takes part."""
        source, is_federation = sample.source, isinstance(sample.source, Federation)
        if not is_federation and self.pipeline.adds:
            raise SettingError(
                "Rows cannot be added to ready-made batches. Pass client ids, or leave out the adders."
            )
        pipeline = None
        for key, client_id, visit, _ in sample.present:
            with self.lock:
                schedule = self.schedules.of(client_id).done_in_part(visit.share)
                if isinstance(source, Federation):
                    self.meet(client_id, rows := source.peek(client_id))
                    if self.watch is not None:
                        self.watch(client_id, rows)
                else:
                    given = self.ready_made(source[key], client_id)
                if pipeline is None and self.first is not None:  # Only then are the classes known.
                    pipeline = self.pipeline.under(broadcast)
                if is_federation:
                    data = self.of_rows(client_id, rows, round, schedule, visit, pipeline)
                else:
                    given = [self._relabelled(client_id, visit, batch) for batch in given]
                    data = ReadyMade(
                        self, pipeline or self.pipeline, client_id, round, schedule, visit, given
                    )
            yield data

    def of_rows(
        self,
        client_id: str,
        rows: Examples,
        round: int,
        schedule: Schedule,
        visit: Visit = _USUAL,
        pipeline: Pipeline | None = None,
    ) -> "ClientData":
        with self.lock:
            pipeline, rows = pipeline or self.pipeline, self._relabelled(client_id, visit, rows)
            dropped = 0
            if pipeline.adds and count_rows(rows):
                held, rows = count_real_rows(rows), pipeline.add(rows, client_id, round)
                dropped = held - count_real_rows(rows)
            return ClientData(self, pipeline, client_id, round, schedule, visit, [rows], dropped)

    def ready_made(self, given: Any, client_id: str) -> list[Examples]:
        """As many of a client's ready-made batches as it will train on."""
        batches = read_batches(given, _where(client_id), self.schedules.of(client_id).steps)
        self.meet(client_id, batches[0] if batches else {})
        if not (self.schedules.full_batch and batches):
            return batches
        try:
            return [concatenate(batches)]
        except (KeyError, ValueError) as error:
            raise DataError(
                f"{_where(client_id)}: this algorithm takes one step on all of a client's rows, but its "
                "batches differ in their columns or shapes. Pad them alike."
            ) from error

    def _relabelled(self, client_id: str, visit: Visit, rows: Examples) -> Examples:
        if visit.relabel is None or not count_rows(rows):
            return rows
        where, engine, classes = _where(client_id), self.binding.engine, self.binding.num_classes
        name = next((head.target for head in engine.model.heads), "y")
        labels = column_of(rows, name, where, "target")
        if classes is None or labels.dtype.kind not in "biuf":
            raise SettingError(
                f"{where}: labels can be changed only for a classifier whose {quoted(name)} holds numbers of one "
                "shape. Change other labels with clients.map(...)."
            )
        with user_code(f"{where}: changing its labels"):
            changed = visit.relabel(labels.copy(), classes)
        padding = engine.labels[0].ignored
        return rows | {name: changed if padding is None else np.where(labels == padding, labels, changed)}


class LocalBatches(NamedTuple):
    """The batches of one training."""

    blocks: Iterable[Batches]
    steps: int
    processed: int
    synthetic: int
    """How many of the processed rows are synthetic."""


@dataclass
class ClientData:
    """A client's rows in a round, with those that adders gave it."""

    loader: Loader
    pipeline: Pipeline
    client_id: str
    round: int
    schedule: Schedule
    visit: Visit
    pieces: list[Examples]
    dropped: int = 0
    """The real rows that undersampling left out. They count for its weight and its steps."""

    def __post_init__(self) -> None:
        self.where = _where(self.client_id)
        self.examples = sum(map(count_real_rows, self.pieces)) + self.dropped
        self.lengths = self._lengths()
        """The rows in each step."""
        self.uneven: Examples | None = None
        """Some rows as an objective gets them, if they have sequences that are padded."""

    @property
    def _added(self) -> Array:
        return ~is_real(self.pieces[0])

    def stream(self, purpose: str, first_step: int) -> str:
        return f"{purpose} from step {first_step}" if first_step else purpose

    def varied(self, rows: Any, epochs: int | None, steps: int | None) -> "ClientData":
        """For a training on other rows, or of another length."""
        schedule = self.schedule.lasting(epochs, steps)
        if rows is None:
            return self if schedule is self.schedule else replace(self, schedule=schedule)
        given = as_examples(rows, f"{self.where}: the rows that its rule gave")
        if not count_rows(given):
            raise DataError(f"{self.where}: its rule gave rows= with no rows.")
        schedule = replace(schedule, match_steps=False)
        return ClientData(
            self.loader, self.pipeline, self.client_id, self.round, schedule, self.visit, [given]
        )

    def _lengths(self) -> Array:
        return self.schedule.lengths(self.examples, count_rows(self.pieces[0]))

    def batches(self, first_step: int = 0, *, all_columns: bool = False) -> LocalBatches:
        """`first_step` is how many steps the client has taken in this round. `all_columns` is for an objective."""
        rng = seeds.rng(self.loader.seed, self.stream("batches", first_step), self.round, self.client_id)
        order = self.schedule.order(self._added, int(self.lengths.sum()), rng)
        return self.batches_of(order, self.lengths, first_step, all_columns=all_columns)

    def batches_of(self, order: Array, lengths: Array, first_step: int, *, all_columns: bool) -> LocalBatches:
        rows, size = self.pieces[0], self.schedule.usual_size
        blocks: Iterable[Batches]
        if not len(lengths):
            blocks = []
        elif self.pipeline.transforms or self.loader.binding.engine.model.preprocess:
            blocks = self._ahead(self._blocks(rows, order, lengths, size, first_step, all_columns))
        else:
            feed, labels = self._feed(rows, True, all_columns)
            blocks = [Batches(feed, order, lengths, size, labels)]
        synthetic = np.count_nonzero(self._added[order]) if SYNTHETIC in rows else 0
        return LocalBatches(blocks, len(lengths), len(order), int(synthetic))

    def real_batches(
        self, *, training: bool = False, added: bool = False, all_columns: bool = False
    ) -> Iterator[tuple[Feed, tuple[Array, ...]]]:
        """One pass in order, with no transforms: each batch's feed, and its labels as given.

        Out of training the lengths are powers of two, so that few are compiled.
        """
        for rows in self.pieces if added else map(real_rows, self.pieces):
            start, count = 0, count_rows(rows)
            while left := count - start:
                size = min(_INFERENCE_ROWS, 1 << left.bit_length() - 1)
                size = min(left, self.schedule.batch_size or left) if training else size
                with self.loader.lock:
                    batch = self._feed(copy(take(rows, slice(start, start + size))), training, all_columns)
                yield batch
                start += size

    def _feed(self, rows: Examples, training: bool, all_columns: bool) -> tuple[Feed, tuple[Array, ...]]:
        engine, where = self.loader.binding.engine, self.where
        with naming(where):
            if self.pipeline.is_by_row and not isinstance(engine.model.preprocess, Standardize | None):
                singly = (take(rows, slice(at, at + 1)) for at in range(count_rows(rows)))
                rows = concatenate([preprocessed(engine.model, row, where) for row in singly])
            else:
                rows = preprocessed(engine.model, rows, where)
            feed = make_feed(engine, rows, training=training)
        if all_columns and uneven_columns(engine.model, rows):
            self.uneven = rows
        return with_others(engine, feed, rows) if all_columns else feed, given_labels(engine.model, rows)

    def _blocks(
        self, rows: Examples, order: Array, lengths: Array, size: int | None, step: int, all_columns: bool
    ) -> Iterator[Batches]:
        # Patches are small, but each is cut from a copy of its whole image.
        steps, start = 1 if self.pipeline.cuts_patches else max(1, _BLOCK_ROWS // int(lengths.max())), 0
        for first in range(0, len(lengths), steps):
            counts = lengths[first : first + steps]
            count = int(counts.sum())
            block = take(rows, order[start : start + count])
            if self.pipeline.transforms:
                place = self.client_id, self.round, step + first
                block = self.pipeline.transform(block, counts, *place, new_columns=all_columns)
            feed, labels = self._feed(block, True, all_columns)
            yield Batches(feed, np.arange(count), counts, size, labels)
            start += count

    def _ahead(self, blocks: Iterator[Batches]) -> Iterable[Batches]:
        """Make a client's batches now, while others train. A very large client makes the rest as it goes."""
        ready, held = list[Batches](), 0
        while held <= _EAGER_BYTES:
            if (block := self._next(blocks)) is None:
                return ready
            ready.append(block)
            held += sum(column.nbytes for column in block.rows.columns())
        return self._then(ready, blocks)

    def _then(self, ready: list[Batches], blocks: Iterator[Batches]) -> Iterator[Batches]:
        while ready:
            yield ready.pop(0)
        while (block := self._next(blocks)) is not None:
            yield block

    def _next(self, blocks: Iterator[Batches]) -> Batches | None:
        with self.loader.lock:
            return next(blocks, None)


class ReadyMade(ClientData):
    """Its pieces are batches, which are taken as they are. An epoch is one pass over them."""

    def _lengths(self) -> Array:
        lengths = np.array([count_rows(batch) for batch in self.pieces], np.int64)
        return np.resize(lengths, self.schedule.count_steps(len(lengths)) if len(lengths) else 0)

    def batches(self, first_step: int = 0, *, all_columns: bool = False) -> LocalBatches:
        given = list(islice(cycle(self.pieces), len(self.lengths)))
        counts = Counter(map(count_rows, given))
        longest = max(counts)
        # One batch may be a short one, and a width of its own would mean a compilation for each client.
        size = longest if counts[longest] > 1 or longest == self.schedule.usual_size else None

        def blocks(step: int) -> Iterator[Batches]:
            for _, alike in groupby(given, key=lambda batch: (list(batch), row_specs(batch.values()))):
                run = list(alike)
                rows, lengths = concatenate(run), np.array([count_rows(batch) for batch in run])
                yield from self._blocks(rows, np.arange(lengths.sum()), lengths, size, step, all_columns)
                step += len(run)

        processed = sum(map(count_rows, given))
        synthetic = processed - sum(map(count_real_rows, given))
        return LocalBatches(self._ahead(blocks(first_step)), len(given), processed, synthetic)


def _where(client_id: str) -> str:
    return f"client {quoted(client_id)}"
