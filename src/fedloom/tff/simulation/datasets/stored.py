"""Client data in TFF's SQLite and HDF5 files."""

import os
import sqlite3
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from fedloom.data.examples import Array, Examples, count_rows, join, objects
from fedloom.data.federation import Federation
from fedloom.data.source import Ids
from fedloom.errors import DataError, FedloomError, SettingError, quoted
from fedloom.formats import cache
from fedloom.formats.sqlite import SqliteSplit
from fedloom.readers.load import format_of, load, split_names
from fedloom.readers.memory import from_function
from fedloom.tff.pipelines import as_columns, is_regular
from fedloom.tff.simulation.datasets.client_data import (
    ClientData,
    FederationClientData,
    FunctionClientData,
    plain_id,
)

File: TypeAlias = str | os.PathLike[str]

_TABLES = """
CREATE TABLE examples (split_name TEXT NOT NULL, client_id TEXT NOT NULL, serialized_example_proto BLOB NOT NULL);
CREATE TABLE client_metadata (client_id TEXT NOT NULL, split_name TEXT NOT NULL, num_examples INTEGER NOT NULL);
CREATE INDEX examples_by_client ON examples (client_id, split_name);
"""


class ExistingFileError(FedloomError, FileExistsError):
    """Saving would replace a file."""


class HDF5ClientData(FederationClientData):
    """One of TFF's HDF5 files."""

    def __init__(self, hdf5_filepath: File) -> None:
        super().__init__(load(hdf5_filepath))


class SqlClientData(FunctionClientData):
    """One split of a SQLite file, or all of them together. An element is a serialized `tf.train.Example`."""

    def __init__(self, database_filepath: File, split_name: str | None = None) -> None:
        path = Path(database_filepath).expanduser().absolute()
        records = _opened(path, split_name, lambda split: Federation(_Serialized(path, split, {})))
        super().__init__(records.client_ids, lambda client_id: records.peek(client_id)["record"])


class _Serialized(SqliteSplit):
    def read(self, client_id: str) -> Examples:
        return {"record": objects(self._records(client_id))}


def load_and_parse_sql_client_data(
    database_filepath: File, element_spec: Mapping[str, Any], split_name: str | None = None
) -> ClientData:
    """One split of a SQLite file, or all of them together, with the features in `element_spec`."""
    _check_flat(element_spec, "element_spec")
    features = {
        name: ("bytes" if spec.dtype == tf.string else spec.dtype.name, tuple(spec.shape))
        for name, spec in element_spec.items()
    }
    path = Path(database_filepath).expanduser()
    clients = _opened(path, split_name, lambda split: load(path, split, features=features))
    if any(clients.peek(client_id).keys() != features.keys() for client_id in clients.client_ids[:1]):
        # Only where it must be: a mapped cohort cannot be saved as a reference.
        clients = clients.map(lambda rows: {name: rows[name] for name in features})
    return FederationClientData(clients)


def save_to_sql_client_data(
    client_ids: Iterable[Any],
    dataset_fn: Callable[[Any], Any],
    database_filepath: File,
    allow_overwrite: bool = False,
    split_names_by_client_id: Mapping[Any, str] | None = None,
) -> None:
    """Write clients whose examples are flat dicts of tensors. Floats are kept in 32 bits, as in TFF."""
    path, given = Path(database_filepath).expanduser(), list(client_ids)
    if path.exists() and not allow_overwrite:
        raise ExistingFileError(f"{quoted(path)} exists. Pass allow_overwrite=True to replace it.")
    if (splits := split_names_by_client_id) is None:
        splits = dict.fromkeys(given, "default_split")
    clients = ClientData.from_clients_and_tf_fn(given, dataset_fn)
    with cache.writing(path) as partial, closing(sqlite3.connect(partial)) as database, database:
        database.executescript(_TABLES)
        first = None
        for client_id, key in zip(given, Ids(map(plain_id, given)), strict=True):
            dataset, where = clients.create_tf_dataset_for_client(client_id), f"client {quoted(key)}"
            _check_flat(dataset.element_spec, f"{where}: its element_spec")
            if dataset.element_spec != (first := first or dataset.element_spec):
                raise DataError(f"{where} has the elements {dataset.element_spec}, but others have {first}.")
            if client_id not in splits:
                raise SettingError(f"{where} is not in split_names_by_client_id. Give every client a split.")
            rows, split = as_columns(dataset, where, batched=False), splits[client_id]
            records = ((split, key, _record(rows, row)) for row in range(count_rows(rows)))
            database.executemany("INSERT INTO examples VALUES (?, ?, ?)", records)
            database.execute("INSERT INTO client_metadata VALUES (?, ?, ?)", (key, split, count_rows(rows)))


def as_published(named: Federation) -> ClientData:
    """A split from `fedloom.datasets`, with the features' own names in the place of `x` and `y`."""
    reference = named.source.reference()
    assert reference is not None
    source = SqliteSplit(Path(reference["files"][""]), reference["split"], {})
    return FederationClientData(Federation(source))


def _opened(path: Path, split_name: str | None, open_split: Callable[[str], Federation]) -> Federation:
    if format_of(path) != "sqlite":
        raise DataError(f"{quoted(path)} is not a SQLite file. fedloom.load opens the other formats.")
    splits = [open_split(name) for name in (split_names(path) if split_name is None else [split_name])]
    if len(splits) == 1:
        return splits[0]
    ids = sorted({client_id for split in splits for client_id in split})
    return from_function(ids, lambda key: join([split.peek(key) for split in splits if key in split]))


def _check_flat(spec: Any, what: str) -> None:
    if not isinstance(spec, Mapping) or any(map(tf.nest.is_nested, spec.values())) or not is_regular(spec):
        raise DataError(
            f"{what} must be a flat dict of tf.TensorSpec with known shapes, not {spec}. "
            "For other data, use to_federation().save(path) and fedloom.load(path)."
        )


def _record(rows: Examples, row: int) -> bytes:
    features = {name: _feature(np.ravel(column[row : row + 1])) for name, column in rows.items()}
    return bytes(tf.train.Example(features={"feature": features}).SerializeToString())


def _feature(values: Array) -> Any:
    if values.dtype.kind in "biu":
        return tf.train.Feature(int64_list={"value": [int(value) for value in values.tolist()]})
    kind = "bytes_list" if values.dtype == object else "float_list"
    return tf.train.Feature(**{kind: {"value": values.tolist()}})
