"""The `[data]` table: a reader's arguments, and what to hold out."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from inspect import Parameter
from pathlib import Path
from typing import Any, Literal

import numpy as np

from fedloom.data.examples import count_rows
from fedloom.data.federation import Federation
from fedloom.data.times import TIME
from fedloom.errors import DataError, SettingError, name_of, quoted
from fedloom.experiments.data import as_federation
from fedloom.experiments.file.building import Builder, parameters_of, typed
from fedloom.experiments.file.catalogue import path_in
from fedloom.experiments.file.tables import Table
from fedloom.experiments.messages import at, call
from fedloom.readers.files import from_files
from fedloom.readers.images import from_image_folder
from fedloom.readers.listing import list_files
from fedloom.readers.load import load
from fedloom.readers.masks import from_mask_folder
from fedloom.readers.table import from_table
from fedloom.readers.table.read import tables_of
from fedloom.readers.table.selection import as_keys
from fedloom.runs.fingerprints import digest

_PARTS = ("test", "validation", "pool")
_HINTS = dict.fromkeys(_PARTS, float | str | dict[str, Any] | None) | {"task": Literal["classes", "quantity"]}
_HINTS |= {"group": str | int, "order": str | int | list[str | int], "gap": int, "windows": dict[str, Any]}
_OWN = {key: Parameter(key, Parameter.KEYWORD_ONLY, default=None, annotation=_HINTS[key]) for key in _HINTS}
_PATHS = ("source", "path", "files", "cache_dir")
_LEARNED = ("features", "categorical", "classes", "fill", "size", "positive", "ignore", "threshold")
_MOST_NUMBERED_CLASSES = 20


@dataclass(frozen=True)
class DataReader:
    """Reads each distinct source once, however many arms and conditions name it."""

    builder: Builder
    _read: dict[str, Any] = field(default_factory=dict)

    def parts(self, table: Any) -> dict[str, Any]:
        """`train`, and those of `test`, `validation` and `pool` that are set, as `Experiment` takes them."""
        kind, given = typed(table, "data")
        reading = {"type": kind} | {name: value for name, value in given.items() if name not in _PARTS}
        # All keys are checked before anything is read.
        checked = self._arguments(table, "data")[1]
        checked |= {name: None for name in _PARTS if checked.get(name) == "none"}
        found = self._once(reading, "data", None)
        parts = {"train": found[0], "test": found[1]} if isinstance(found, tuple) else {"train": found}
        parts |= {name: checked[name] for name in ("group", "order", "gap") if name in checked}
        if self._arguments(table, "data")[0] is from_table:
            parts |= {"order": TIME} if "order" in parts else {}
            if isinstance(parts.get("group"), int):
                parts["group"] = parts["train"].encoding["names"][parts["group"]]
        tables = {
            name: self._table_of(reading, checked[name])
            for name in _PARTS
            if isinstance(checked.get(name), str | dict)
        }
        trained_on = {"data": reading} | ({"data.pool": tables["pool"]} if "pool" in tables else {})
        for name, part in tables.items():
            for other, training in trained_on.items():
                if training is not part:
                    self._refuse_same_rows(part, f"data.{name}", training, other)
        for name in _PARTS:
            if name in tables:
                names_client = isinstance(checked[name], dict) and "client" in checked[name]
                parts[name] = self._other(tables[name], f"data.{name}", parts["train"], names_client)
            elif name in checked:
                parts[name] = checked[name]
        return parts

    def _source_key(self, table: Table) -> str:
        return next(iter(parameters_of(self.builder.maker(table["type"], "data", ["data"]))))

    def _table_of(self, reading: Table, part: str | Table) -> Table:
        """Another file for the same reader: its path, or the keys in which it differs."""
        own = {self._source_key(reading): part} if isinstance(part, str) else part
        # Row numbers, and what is given by a table's id, belong to the training files.
        theirs = [name for name in ("skip", "charset") if not isinstance(reading.get(name), int | str)]
        return {name: each for name, each in reading.items() if name not in theirs} | own

    def _other(self, table: Table, key: str, train: Any, names_client: bool) -> Any:
        try:
            return self._once(table, key, train)
        except DataError:
            if names_client or "client" not in table:
                raise
        # Held-out rows need not say whose they are.
        return self._once({name: each for name, each in table.items() if name != "client"}, key, train)

    def _refuse_same_rows(self, table: Table, key: str, reading: Table, other: str) -> None:
        differing = {name for name in table | reading if table.get(name) != reading.get(name)}
        if differing & {"type", "load"}:
            return
        reader, first = self._arguments(table, key)[0], self._source_key(table)
        if reader in (from_table, from_files, from_image_folder, from_mask_folder, load):
            with at(key):
                ours, theirs = (self._files(reader, each[first]) for each in (table, reading))
            shared = {path for path in ours if not theirs.isdisjoint([path, *path.parents])}
            # One file or folder may hold several sheets or splits.
            has_parts = "sheet" in differing or reader is load
            if not shared or (has_parts and not self._begin_alike(table, key, reading, other)):
                return
            what = quoted(min(shared))
        elif differing:
            return
        else:
            what = "the same data"
        raise SettingError(
            f"{key}: this reads {what}, as {other} does, so nothing is held out. Give a fraction of the "
            f"training rows, or files that {other} does not take in."
        )

    def _begin_alike(self, table: Table, key: str, reading: Table, other: str) -> bool:
        """Whether the first rows that `table` reads are a whole client of those that `reading` does."""
        training = self._once(reading, other, None)
        part = self._other(table, key, training, names_client=False)
        client_id = next((each for each in part if count_rows(part.peek(each))), None)
        return client_id in training and digest(part.peek(client_id)) == digest(training.peek(client_id))

    def _files(self, reader: Callable[..., Any], value: Any) -> set[Path]:
        paths = self._paths(value)
        if reader is from_table:
            return {Path(path).resolve() for path in tables_of(paths).values()}
        return set(map(Path.resolve, list_files(paths).values() if reader is from_files else [Path(paths)]))

    def _arguments(self, table: Table, key: str) -> tuple[Callable[..., Any], dict[str, Any]]:
        kind, given = typed(table, key)
        reader = self.builder.maker(kind, key, ["data"])
        # The experiment partitions the rows itself, under its own seed.
        not_here = ["like", "partition", "seed"] if "partition" in parameters_of(reader) else ["like"]
        parameters = parameters_of(reader, but=not_here) | _OWN
        if misplaced := [
            name for name in ("baselines", "threshold") if name in given and name not in parameters
        ]:
            raise SettingError(
                f"{key}: {quoted(misplaced[0])} is a plain key, which goes above the first [table]."
            )
        # Their keys are the table's own words, and a column may be named "type".
        plain = {k: given.pop(k) for k in ("labels", "replace") if k in given and reader is from_table}
        return reader, self.builder.arguments(given, parameters, key) | plain

    def _once(self, table: Table, key: str, like: Any) -> Any:
        name = json.dumps([table, id(like)], sort_keys=True, default=str)
        if name not in self._read:
            reader, arguments = self._arguments(table, key)
            with at(key):
                self._read[name] = self._load(reader, arguments, like)
        return self._read[name]

    def _load(self, reader: Callable[..., Any], arguments: dict[str, Any], like: Any) -> Any:
        windows = arguments.pop("windows", None)
        if reader is from_table and "group" in (windows or {}):
            arguments = arguments | {"keep": [*as_keys(arguments.get("keep")), windows["group"]]}
        found = self._rows(reader, arguments, like)
        if windows is None:
            return found
        settings = self.builder.arguments(windows, parameters_of(Federation.windows, but=["self"]), "windows")
        cut = [
            as_federation(part).windows(**settings)
            for part in (found if isinstance(found, tuple) else [found])
        ]
        return tuple(cut) if isinstance(found, tuple) else cut[0]

    def _rows(self, reader: Callable[..., Any], arguments: dict[str, Any], like: Any) -> Any:
        task, group, order, _ = (arguments.pop(name, None) for name in ("task", "group", "order", "gap"))
        if reader is from_table and like is None:
            # The table has to carry the columns that it is split by.
            arguments |= {} if group is None else {"keep": [*as_keys(arguments.get("keep")), group]}
        if reader is from_table and order is not None:
            arguments.setdefault("time", order)
        arguments |= {name: self._paths(arguments[name]) for name in _PATHS if name in arguments}
        if like is not None and "like" in parameters_of(reader):
            arguments = {name: arguments[name] for name in arguments if name not in _LEARNED} | {"like": like}
        if reader is from_table:
            return _table(arguments, task)
        if task is not None:
            raise SettingError(
                "task is for tables. Elsewhere, whole numbers are classes and floats are quantities."
            )
        found = call(name_of(reader), reader, **arguments)
        if isinstance(found, tuple) and len(found) == 2 and isinstance(found[0], np.ndarray):
            found = {"x": found[0], "y": found[1]}
        parts = found if isinstance(found, tuple) and len(found) == 2 and like is None else (found,)
        if not all(isinstance(part, Federation | dict) for part in parts):
            raise DataError(
                "the reader must return a federation or examples, or a pair of them: train and test."
            )
        return found

    def _paths(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(map(self._paths, value))
        if isinstance(value, dict):
            return {name: self._paths(each) for name, each in value.items()}
        return str(path_in(self.builder.folder, value)) if isinstance(value, str) else value


def _table(arguments: dict[str, Any], task: str | None) -> Federation:
    """Labels that are a few whole numbers become classes, and other numbers floats."""
    if "like" not in arguments and arguments.get("label") is None:
        raise SettingError('the key "label" is missing. Name the column to predict.')
    table: Federation = call("from_table", from_table, **arguments)
    if "multi_label" in (table.encoding or {}):
        return table
    if table.classes is not None:
        if task == "quantity":
            raise SettingError(
                'task is "quantity", but the labels are classes. Give each a number with labels = {...}.'
            )
        return table
    labels = np.unique(np.concatenate([table.peek(client_id)["y"] for client_id in table]))
    is_few = labels.dtype.kind == "i" and len(labels) <= _MOST_NUMBERED_CLASSES
    if "like" not in arguments and (task == "classes" or (task is None and is_few)):
        return from_table(**arguments | {"classes": labels.tolist()})
    return table.map(lambda rows: rows | {"y": rows["y"].astype(np.float64)}).cache()
