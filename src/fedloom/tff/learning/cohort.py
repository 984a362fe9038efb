"""A round's datasets, each read into NumPy when its client's turn comes."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

import numpy as np
import tensorflow as tf

from fedloom.data.examples import Examples, as_examples, concatenate, copy, count_rows
from fedloom.errors import DataError, SettingError, quoted, user_code, warn
from fedloom.tff.learning.input_spec import BATCH_IT
from fedloom.tff.learning.models import VariableModel
from fedloom.tff.pipelines import drained, is_regular, never_ends, was_batched

# A client whose length cannot be known is taken to be endless beyond these.
_MOST_BATCHES = 20_000
_MOST_BYTES = 2 * 2**30


class Cohort(Mapping[str, list[Examples]]):
    """Each client's batches. A client is named by its place in the list. `whole` joins its batches into one."""

    def __init__(self, datasets: Any, model: VariableModel, *, whole: bool = False) -> None:
        one_client = isinstance(datasets, tf.data.Dataset) and not isinstance(
            datasets.element_spec, tf.data.DatasetSpec
        )
        if one_client or isinstance(datasets, Mapping | str) or not isinstance(datasets, Iterable):
            raise SettingError(
                f"Expected a list with one dataset for each client, not {type(datasets).__name__}. "
                "For one client, pass [dataset]."
            )
        if isinstance(datasets, tf.data.Dataset) and never_ends(datasets):
            raise DataError("The dataset of clients repeats for ever. Pass datasets.take(n).")
        self._datasets = {str(number): dataset for number, dataset in enumerate(datasets)}
        self._model, self._spec, self._whole = model, model.spec, whole
        self.num_batches: dict[str, int] = {}
        """Of the clients that have been read."""

    def __iter__(self) -> Iterator[str]:
        return iter(self._datasets)

    def __len__(self) -> int:
        return len(self._datasets)

    def __contains__(self, client_id: object) -> bool:
        return client_id in self._datasets

    def __getitem__(self, client_id: str) -> list[Examples]:
        dataset, where = self._datasets[client_id], f"client {quoted(client_id)}"
        read = self._pipeline if isinstance(dataset, tf.data.Dataset) else self._iterable
        batches = read(dataset, where)
        self.num_batches[client_id] = len(batches)
        if not self._whole or len(batches) < 2:
            return batches
        try:
            return [concatenate(batches)]
        except ValueError:
            raise DataError(f"{where}: FedSGD needs rows of one shape. Pad every batch alike.") from None

    def _pipeline(self, dataset: Any, where: str) -> list[Examples]:
        element = dataset.element_spec
        self._spec.check(self._spec.split(element, where), where)
        if not (self._spec.has_open_length or self._model.shows_batch_axis or was_batched(dataset)):
            raise DataError(
                f"{where} seems not to be batched: its pipeline has no batch step. {BATCH_IT} If its elements "
                "are batches, write None for their number of rows in input_spec."
            )
        count = int(dataset.cardinality())
        if count < 0 and never_ends(dataset):
            raise DataError(f"{where}: its dataset repeats for ever. Give repeat() a count, or add .take(n).")
        if count <= 0 or not is_regular(element, first_axis=1):
            return self._one_by_one(dataset, where, is_finite=count >= 0)
        places = self._spec.split(
            tf.nest.pack_sequence_as(element, range(len(tf.nest.flatten(element)))), where
        )
        with user_code(f"{where}: reading its dataset"):
            batches = [{name: parts[at] for name, at in places.items()} for parts in drained(dataset, count)]
        return [as_examples(batch, f"{where}, batch {number}") for number, batch in enumerate(batches)]

    def _iterable(self, dataset: Any, where: str) -> list[Examples]:
        if isinstance(dataset, Mapping | str | bytes | np.ndarray) or not isinstance(dataset, Iterable):
            raise DataError(
                f"{where}: expected a dataset, or anything else that yields batches, not "
                f"{type(dataset).__name__}. For an id, use create_tf_dataset_for_client; for one batch, [batch]."
            )
        if isinstance(dataset, tuple) and any(hasattr(part, "shape") for part in dataset):
            raise DataError(f"{where}: expected batches, not arrays. For one batch, pass [(x, y)].")
        if isinstance(dataset, itertools.cycle):
            raise DataError(f"{where}: its batches repeat for ever. Cut them short with itertools.islice.")
        batches = self._one_by_one(dataset, where, is_finite=_has_length(dataset))
        if not batches and isinstance(dataset, Iterator):
            message = f"{where} gave no batches. An iterator can be read only once: make one for every round."
            warn(message)
        return batches

    def _one_by_one(self, dataset: Any, where: str, *, is_finite: bool) -> list[Examples]:
        batches: list[Examples] = []
        held = 0
        for number, batch in enumerate(_read(dataset, where)):
            parts = self._spec.split(batch, where)
            # Copied, since a generator may fill the same arrays again.
            columns = copy({name: np.asarray(part) for name, part in parts.items()})
            self._spec.check(columns, where)
            if count_rows(columns := as_examples(columns, f"{where}, batch {number}")):
                batches.append(columns)
            held += sum(column.nbytes for column in columns.values())
            if not is_finite and (number >= _MOST_BATCHES or held > _MOST_BYTES):
                raise DataError(
                    f"{where} seems to repeat for ever: it has given {number:,} batches. Cut it short with "
                    ".take(n) or itertools.islice. If it is really that long, pass list(dataset)."
                )
        return batches


def _read(dataset: Any, where: str) -> Iterator[Any]:
    with user_code(f"{where}: reading its dataset"):
        yield from dataset


def _has_length(dataset: Any) -> bool:
    try:
        return isinstance(dataset, Sized) and len(dataset) >= 0
    except TypeError:  # A DataLoader over an IterableDataset.
        return False
