"""TensorFlow Federated's SQLite files, which are only ever opened to be read."""

import sqlite3
import zipfile
from array import array
from collections.abc import Collection, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from itertools import groupby, islice
from operator import itemgetter
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from fedloom.data.examples import Array, Examples
from fedloom.data.source import Ids, Source, as_id
from fedloom.errors import DataError, SettingError, quoted
from fedloom.formats import cache, tf_example
from fedloom.formats.features import Feature, as_types
from fedloom.progress import progress

MAGIC = b"SQLite format 3\0"
INDEX_CACHED_FROM_BYTES = 2**28

# The file stores neither shapes nor types, so these are TFF's for the data sets that it publishes.
_PUBLISHED = (
    {"label": Feature("int32"), "pixels": Feature("float32", (28, 28))},
    {"coarse_label": Feature("int64"), "image": Feature("uint8", (32, 32, 3)), "label": Feature("int64")},
)
_CELEBA_IMAGE = Feature("int64", (84, 84, 3))


def split_names(path: Path) -> list[str]:
    with _connect(_database(path), path) as connection:
        found = connection.execute("SELECT DISTINCT split_name FROM client_metadata")
        return sorted(as_id(name) for (name,) in found)


def choose_split(path: Path, splits: Collection[str], split: str | None) -> str:
    """The split that was asked for. A sole split needs no name."""
    if not splits:
        raise DataError(f"{quoted(path)} holds no clients.")
    if split is None and len(splits) == 1:
        return next(iter(splits))
    if split is None or split not in splits:
        problem = "has several splits" if split is None else f"has no split {quoted(split)}"
        raise SettingError(f"{quoted(path)} {problem}. Set split to one of {', '.join(map(quoted, splits))}.")
    return split


class SqliteSplit(Source):
    """One split, with its ids sorted as TFF sorts them. `rename` gives features other names, in its order."""

    def __init__(
        self,
        path: Path,
        split: str | None,
        features: Mapping[str, Feature],
        rename: Mapping[str, str] | None = None,
    ) -> None:
        self._path, self._database, self._rename = path, _database(path), dict(rename or {})
        self._split = choose_split(path, split_names(path), split)
        self._stamp = _stamp(self._database)
        with _connect(self._database, path) as connection:
            query = "SELECT client_id, num_examples FROM client_metadata WHERE split_name = ?"
            listed = {as_id(key): rows for key, rows in connection.execute(query, [self._split])}
            self.ids = Ids(sorted(listed))
            self._numbers = {client_id: number for number, client_id in enumerate(self.ids)}
            owners, firsts, lasts, counts = self._cached_runs(connection)
        self._runs = np.stack([firsts, lasts], axis=1)
        self._bounds = np.searchsorted(owners, np.arange(len(self.ids) + 1))
        self._sizes = np.bincount(owners, counts, len(self.ids)).astype(np.int64)
        for key, rows in listed.items():
            if isinstance(rows, int) and self.size(key) < rows:
                raise DataError(
                    f"{quoted(path)} is incomplete: client {quoted(key)} has {self.size(key):,} rows, but "
                    f"client_metadata says {rows:,}. Fetch or write it again."
                )
        everything = (data for key in self.ids for data in self._records(key))
        records = tf_example.parse(islice(everything, tf_example.SAMPLED_RECORDS), quoted(path))
        published = _published(tf_example.infer(records, {}, quoted(path)))
        self._features = tf_example.infer(records, {**published, **features}, quoted(path))

    def size(self, client_id: str) -> int:
        return int(self._sizes[self._numbers[client_id]])

    def read(self, client_id: str) -> Examples:
        where = f"{quoted(self._path)}, client {quoted(client_id)}"
        records = tf_example.parse(self._records(client_id), where)
        columns = tf_example.to_columns(records, self._features, where)
        renamed = {new: columns.pop(old) for old, new in self._rename.items() if old in columns}
        return renamed | columns

    def reference(self) -> dict[str, Any]:
        reading = {"split": self._split, "features": as_types(self._features), "rename": self._rename}
        return {"kind": "sqlite", "files": {"": str(self._path)}, **reading}

    def _records(self, client_id: str) -> list[bytes]:
        number = self._numbers[client_id]
        runs = self._runs[self._bounds[number] : self._bounds[number + 1]].tolist()
        query = "SELECT serialized_example_proto FROM examples WHERE rowid BETWEEN ? AND ? ORDER BY rowid"
        # A connection for each read costs little, belongs to one thread and leaves no file open.
        with _connect(self._database, self._path) as connection:
            if _stamp(self._database) != self._stamp:
                raise DataError(f"{quoted(self._path)} has changed since it was opened. Load it again.")
            return [data for run in runs for (data,) in connection.execute(query, run)]

    def _cached_runs(self, connection: sqlite3.Connection) -> Array:
        if self._stamp[0] < INDEX_CACHED_FROM_BYTES or _has_log(self._database):
            return self._scan(connection)
        kept = cache.derived_from(self._database, f".{split_names(self._path).index(self._split)}.npz")
        with suppress(OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile), kept.open("rb") as file:
            return np.asarray(np.load(file, allow_pickle=False)["runs"])
        runs = self._scan(connection)
        with suppress(OSError), cache.writing(kept) as pending, pending.open("wb") as out:
            np.savez(out, runs=runs)
        return runs

    def _scan(self, connection: sqlite3.Connection) -> Array:
        """Our own index: the owner, first rowid, last rowid and length of each run of one client's rows."""
        runs = array("q")
        (total,) = connection.execute("SELECT max(rowid) FROM examples").fetchone()
        query = "SELECT CASE WHEN split_name = ? THEN client_id END, rowid FROM examples ORDER BY rowid"
        with progress("Indexing", total) as advance:
            for key, rows in groupby(connection.execute(query, [self._split]), itemgetter(0)):
                rowids = array("q", map(itemgetter(1), rows))
                if key is not None:
                    if (number := self._numbers.get(as_id(key))) is None:
                        raise DataError(
                            f"{quoted(self._path)} is incomplete: client {quoted(as_id(key))} has examples, but "
                            "is not in client_metadata. Fetch or write it again."
                        )
                    runs.extend((number, rowids[0], rowids[-1], len(rowids)))
                advance(len(rowids))
        table = np.array(runs, np.int64).reshape(-1, 4)
        return table[np.argsort(table[:, 0], kind="stable")].T


def _published(flat: Mapping[str, Feature]) -> Mapping[str, Feature]:
    """The shapes and types of the published data set that has just these features, if there is one."""

    def outline(features: Mapping[str, Feature]) -> dict[str, tuple[bool, bool, int | None]]:
        return {name: (f.dtype == "bytes", "float" in f.dtype, f.size) for name, f in features.items()}

    celeba = {**dict.fromkeys(flat, Feature("bool")), "image": _CELEBA_IMAGE}
    candidates = (*_PUBLISHED, celeba) if len(flat) == 41 else _PUBLISHED
    return next((features for features in candidates if outline(features) == outline(flat)), {})


def _database(path: Path) -> Path:
    return cache.unpacked(path) if path.suffix.lower() in (".lzma", ".xz") else path


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _has_log(database: Path) -> bool:
    return any(database.with_name(f"{database.name}-{kind}").exists() for kind in ("wal", "journal"))


@contextmanager
def _connect(database: Path, shown: Path) -> Iterator[sqlite3.Connection]:
    # "immutable" keeps SQLite from making files beside the database, but would overlook a log of changes.
    mode = "mode=ro" if _has_log(database) else "mode=ro&immutable=1"
    name = database.absolute().as_posix()
    uri = f"file://{'' if name.startswith('/') else '/'}{quote(name, safe='/:', errors='surrogateescape')}"
    try:
        with closing(sqlite3.connect(f"{uri}?{mode}", uri=True)) as connection:
            yield connection
    except (sqlite3.Error, UnicodeError) as error:
        raise DataError(
            f"{quoted(shown)} cannot be read as a TFF database, with the tables examples and "
            f"client_metadata: {quoted(error)}. If it is cut short or damaged, delete it and fetch it again."
        ) from error
