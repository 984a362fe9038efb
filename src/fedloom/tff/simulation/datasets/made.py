"""Client data from arrays, from files, and from other client data."""

import copy
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf

from fedloom.errors import DataError, SettingError, name_of, quoted, user_code
from fedloom.tff.simulation.datasets.client_data import ClientData, FunctionClientData, plain_id


class TestClientData(FunctionClientData):
    """`{id: whatever tf.data.Dataset.from_tensor_slices takes}`, copied, with the ids in the order given."""

    __test__ = False  # pytest would collect it from any test module that imports it.

    def __init__(self, tensor_slices_dict: Mapping[Any, Any]) -> None:
        if not isinstance(tensor_slices_dict, Mapping):
            raise DataError(f"Expected a dict from id to arrays, not {type(tensor_slices_dict).__name__}.")
        self._slices = copy.deepcopy(dict(tensor_slices_dict))
        super().__init__(self._slices, self._sliced)

    def _sliced(self, client_id: Any) -> Any:
        try:
            return tf.data.Dataset.from_tensor_slices(self._slices[client_id])
        except (ValueError, TypeError) as error:
            raise DataError(
                f"client {quoted(client_id)}: every column needs one row an example. {error}"
            ) from error


class FilePerUserClientData(FunctionClientData):
    """One file a client, with the ids sorted. A file is read only when its client is asked for.

    `dataset_fn` gets the path as a `str`. It returns a dataset, a pair `(rows, labels)` or a dict of
    columns, in which a single label stands for every row.
    """

    def __init__(self, client_ids_to_files: Mapping[Any, Any], dataset_fn: Callable[[str], Any]) -> None:
        if not isinstance(client_ids_to_files, Mapping):
            raise DataError(f"Expected a dict from id to path, not {type(client_ids_to_files).__name__}.")
        self._paths = {plain_id(key): os.fsdecode(path) for key, path in client_ids_to_files.items()}
        self._dataset_fn = dataset_fn
        super().__init__(sorted(client_ids_to_files), self._read)

    @classmethod
    def create_from_dir(
        cls,
        path: str | os.PathLike[str],
        create_tf_dataset_fn: Callable[[str], Any] = tf.data.TFRecordDataset,
    ) -> "FilePerUserClientData":
        """One client for each name in a folder that does not begin with a dot. The whole name is its id."""
        if not Path(path).is_dir():
            raise DataError(f"There is no folder {quoted(path)}.")
        files = {file.name: file for file in Path(path).iterdir() if not file.name.startswith(".")}
        return cls(files, create_tf_dataset_fn)

    def _read(self, client_id: Any) -> Any:
        key = plain_id(client_id)
        with user_code(f"{self._where(key)}: {name_of(self._dataset_fn)}"):
            loaded = self._dataset_fn(self._paths[key])
            # An npz file is read only now, and so may fail only now.
            return dict(loaded) if isinstance(loaded, Mapping) else loaded

    def _where(self, client_id: str) -> str:
        return f"client {quoted(client_id)}, file {quoted(self._paths[client_id])}"


class TransformingClientData(FunctionClientData):
    """Each client's examples mapped through `make_transform_fn(id)`, with the ids sorted.

    `expand_client_id` turns one client into several, and `reduce_client_id` leads back from each to it.
    """

    def __init__(
        self,
        base_client_data: ClientData,
        make_transform_fn: Callable[[str], Any],
        expand_client_id: Callable[[str], Iterable[str]] | None = None,
        reduce_client_id: Callable[[str], Any] | None = None,
    ) -> None:
        if (expand_client_id is None) != (reduce_client_id is None):
            raise SettingError(
                "Give the functions expand_client_id and reduce_client_id together, or neither."
            )

        def transformed(client_id: str) -> Any:
            with user_code(f"client {quoted(client_id)}: its transform"):
                base_id = client_id if reduce_client_id is None else reduce_client_id(client_id)
                dataset = base_client_data.create_tf_dataset_for_client(base_id)
                return dataset.map(make_transform_fn(client_id))

        ids = base_client_data.client_ids
        if expand_client_id is not None:
            ids = [new for old in ids for new in expand_client_id(old)]
        super().__init__(sorted(ids), transformed)
