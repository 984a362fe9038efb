"""Tell what a path holds, and open it: a store of ours, or another tool's format."""

import os
import re
from collections.abc import Callable
from pathlib import Path

import numpy as np

from fedloom.data import fills
from fedloom.data.federation import Federation
from fedloom.data.source import Source
from fedloom.data.views import Selected
from fedloom.errors import DataError, FedloomError, SettingError, quoted
from fedloom.formats import hdf5, leaf, sqlite, tfrecord
from fedloom.formats.features import FeatureTypes, as_features
from fedloom.formats.paths import as_path
from fedloom.formats.store import index, manifest, read, references
from fedloom.readers.files import FileSource, Loader
from fedloom.readers.listing import split_in
from fedloom.storage.versioned import damaged

_SPLIT_FOLDERS = ("train", "val", "valid", "validation", "eval", "test")
_RECORD_SUFFIX = re.compile(r"\.tfrec(ords?)?(\.gz)?$", re.IGNORECASE)
_NAMES = {
    "tfrecord": re.compile(r".*(\.tfrec(ords?)?|[._-]tfrec(ords?)?-\d+-of-\d+)(\.gz)?", re.IGNORECASE),
    "leaf": re.compile(r".*\.json", re.IGNORECASE),
    "hdf5": re.compile(r".*\.(h5|hdf5)", re.IGNORECASE),
    "sqlite": re.compile(r".*\.(sqlite3?|lzma)|.*\.(sqlite3?|db)\.xz", re.IGNORECASE),
}


def load(
    path: str | os.PathLike[str],
    split: str | None = None,
    *,
    features: FeatureTypes | None = None,
    load: Callable[[str], object] | None = None,
) -> Federation:
    """Open a saved federation, or a TFF SQLite, TFF HDF5, LEAF or TFRecord source.

    `split` names one of several splits. `features` gives the types and row shapes that SQLite, TFRecord and
    LEAF do not store, as in `{"pixels": ("float32", (28, 28))}`; a shape of None means uneven rows. `load` is
    the loader of a cohort that was saved as a reference to `from_files(files, load=...)`.
    """
    place = Path(os.path.abspath(as_path(path)))  # noqa: PTH100  (a link keeps its own name)
    try:
        if place.name == manifest.NAME and place.is_file() and manifest.is_store(place.parent):
            place = place.parent
        kind = format_of(place)
        if kind is None:
            raise DataError(
                f"{quoted(place)} is not a fedloom store, nor in a format of TFF (SQLite, HDF5), LEAF or "
                "TFRecord. For a table use from_table, for images from_image_folder, and for one file a "
                "client from_files."
            )
        if features and kind in ("store", "hdf5"):
            raise SettingError(f"{quoted(place)} stores its own types and shapes. Leave features= out.")
        if kind == "store":
            _refuse_split(place, split)
            return _open_store(place.resolve(), load)
        if load is not None:
            raise SettingError(f"{quoted(place)} is not a saved cohort. Leave load= out, or use from_files.")
        return Federation(_open(place, kind, split, features))
    except OSError as error:
        raise DataError(f"{quoted(error.filename or place)} cannot be read: {error.strerror}.") from error


def format_of(path: Path) -> str | None:
    """One of "store", "sqlite", "hdf5", "leaf" and "tfrecord", or None for anything else."""
    if not path.exists():
        raise DataError(f"There is no file or folder {quoted(path)}.")
    if path.is_dir():
        if manifest.is_store(path):
            return "store"
        return next((kind for kind in _NAMES if _files_by_split(path, kind)), None)
    if not path.is_file():
        return None
    with path.open("rb") as file:
        head = file.read(16)
    if head.startswith(sqlite.MAGIC):
        return "sqlite"
    if head.startswith(hdf5.MAGIC):
        return "hdf5"
    if tfrecord.holds_records(path):
        return "tfrecord"
    return next((kind for kind, name in _NAMES.items() if name.fullmatch(path.name)), None)


def split_names(path: Path) -> list[str]:
    """What `split` can be for this path. Empty where there is nothing to choose."""
    kind = format_of(path)
    if kind == "sqlite" and path.is_file():
        return sqlite.split_names(path)
    if kind is None or kind == "store" or path.is_file():
        return []
    return [name for name in _files_by_split(path, kind) if name]


def _open(path: Path, kind: str, split: str | None, types: FeatureTypes | None) -> Source:
    features = as_features(types)
    if kind == "sqlite" and path.is_file():
        return sqlite.SqliteSplit(path, split, features)
    splits = _files_by_split(path, kind) if path.is_dir() else {"": [path]}
    if "" in splits:
        _refuse_split(path, split)
    files = splits.get("") or splits[sqlite.choose_split(path, splits, split)]
    if kind == "hdf5":
        return hdf5.Hdf5File(files[0])
    if kind == "leaf":
        return leaf.LeafFiles(files, features)
    by_id = {_RECORD_SUFFIX.sub("", file.name): file for file in files}
    if len(by_id) < len(files):
        twin = next(file for file in files if file not in by_id.values())
        raise DataError(f"{quoted(twin)} gives the same client id as another file. Remove one of them.")
    return tfrecord.RecordFiles(by_id, features)


def _refuse_split(path: Path, split: str | None) -> None:
    """A source without splits takes no name but its own, so that "test" never gives the training rows."""
    if split is not None and split not in (path.stem, path.parent.name, *re.split(r"[\W_]", path.name)):
        raise SettingError(f"{quoted(path)} has no splits, so it has no {quoted(split)}. Leave split out.")


def _files_by_split(folder: Path, kind: str) -> dict[str, list[Path]]:
    """A folder's files of one kind. The key is "" where they are not divided into splits."""

    def files_in(place: Path) -> list[Path]:
        found = sorted(place.iterdir(), key=lambda path: path.name) if place.is_dir() else []
        found = [path for path in found if path.name[0] != "."]
        chosen = {path for path in found if _NAMES[kind].fullmatch(path.name)}
        if kind == "tfrecord":
            unnamed = (path for path in found if path not in chosen and path.is_file())
            chosen |= set(filter(tfrecord.holds_records, unnamed))
            # A damaged shard has to be named, not passed over.
            patterns = {re.sub(r"\d+", "0", path.name) for path in chosen}
            chosen |= {path for path in found if re.sub(r"\d+", "0", path.name) in patterns}
        return [path for path in found if path in chosen]

    if kind == "sqlite":
        return {}
    if kind == "hdf5":
        # As TFF names them: shakespeare_train.h5 and shakespeare_test.h5.
        files = files_in(folder)
        short = {file.stem.rpartition("_")[2]: [file] for file in files}
        return short if len(short) == len(files) else {file.name: [file] for file in files}
    for root in (folder, folder / "data"):
        for prefix in ("", "Split-"):  # The second is TFX's.
            found = {name: files_in(root / f"{prefix}{name}") for name in _SPLIT_FOLDERS}
            if splits := {name: files for name, files in found.items() if files}:
                return splits
    # As TensorFlow Datasets names them: mnist-train.tfrecord-00000-of-00001, and mnist-test beside it.
    files, by_name = files_in(folder), dict[str, list[Path]]()
    for file in files:
        by_name.setdefault(split_in(file.name) or "other", []).append(file)
    if len(by_name.keys() - {"other"}) > 1:
        return by_name
    return {"": files} if files else {}


def _open_store(folder: Path, load: Loader | None) -> Federation:
    while True:
        contents = manifest.read(folder)
        if load is not None and not contents.get("reference", {}).get("loader"):
            raise SettingError(f"{quoted(folder)} was not saved with a loader of your own. Leave load= out.")
        try:
            source = (
                _cohort(folder, contents, load) if "reference" in contents else read.Store(folder, contents)
            )
            if filling := contents.get("fills"):
                source = fills.Filled(source, np.array(filling["means"], float), own=filling["own"])
            return Federation(source, classes=contents["classes"], encoding=contents["encoding"])
        except (FedloomError, PermissionError):
            raise
        except FileNotFoundError as error:
            # A save may have replaced the files since the manifest was read.
            if manifest.read(folder)["index"] == contents["index"]:
                raise damaged(folder, f"{quoted(Path(error.filename).name)} is missing") from error
        except read.MALFORMED as error:
            raise damaged(folder, f"its files do not fit its manifest ({error!r})") from error


def _cohort(folder: Path, contents: manifest.Manifest, load: Loader | None) -> Source:
    """The clients of a store that holds only their ids, and a reference to their source."""
    (ids, _), saved = index.read(folder, contents["index"]), contents["reference"]
    if saved.get("loader") and load is None:
        raise SettingError(
            f"{quoted(folder)} refers to files that were read with {quoted(saved['loader'])}. Stored "
            "code is never run, so pass that function yourself: fl.load(path, load=...)."
        )
    files, features = references.locate(saved, folder), as_features(saved.get("features"))
    openers: dict[str, Callable[[], Source]] = {
        "store": lambda: read.reopen(files[""], saved["identity"]),
        "files": lambda: FileSource(files, load, saved["classes"], saved.get("columns")),
        "tfrecord": lambda: tfrecord.RecordFiles(files, features),
        "sqlite": lambda: sqlite.SqliteSplit(files[""], saved["split"], features, saved["rename"]),
        "hdf5": lambda: hdf5.Hdf5File(files[""]),
        "leaf": lambda: leaf.LeafFiles(list(files.values()), features),
    }
    if saved["kind"] not in openers:
        raise DataError(f"A reference of the kind {quoted(saved['kind'])} needs a later fedloom. Upgrade it.")
    parent = openers[saved["kind"]]()
    if missing := [client_id for client_id in ids if client_id not in parent.ids]:
        raise damaged(folder, f"its source has no client {quoted(missing[0])}")
    return Selected(parent, ids)
