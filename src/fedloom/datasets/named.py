"""The federated data sets that TensorFlow Federated publishes as databases."""

import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from fedloom.data.federation import Federation
from fedloom.datasets.downloads import Folder, download, writing
from fedloom.errors import DataError, quoted, warn
from fedloom.formats import cache
from fedloom.formats.sqlite import SqliteSplit

TFF_URL = "https://storage.googleapis.com/tff-datasets-public"


@dataclass(frozen=True)
class _Database:
    name: str
    sha256: str | None
    """Of the .lzma file, where its publisher gives one."""
    counts: Mapping[str, tuple[int, int]]
    """Each split's clients and rows."""
    rename: Mapping[str, str]


_EMNIST = _Database(
    "emnist_all.sqlite",
    None,
    {
        "digits_only_train": (3_383, 341_873),
        "digits_only_test": (3_383, 40_832),
        "all_train": (3_400, 671_585),
        "all_test": (3_400, 77_483),
    },
    {"pixels": "x", "label": "y"},
)
_CIFAR100 = _Database(
    "cifar100.sqlite",
    "23d3916c9caa33395737ee560cc7cb77bbd05fc7b73647ee7be3a7e764172939",
    {"train": (500, 50_000), "test": (100, 10_000)},
    {"image": "x", "label": "y"},
)
_CIFAR100_CLASSES = """
    apple aquarium_fish baby bear beaver bed bee beetle bicycle bottle
    bowl boy bridge bus butterfly camel can castle caterpillar cattle
    chair chimpanzee clock cloud cockroach couch crab crocodile cup dinosaur
    dolphin elephant flatfish forest fox girl hamster house kangaroo keyboard
    lamp lawn_mower leopard lion lizard lobster man maple_tree motorcycle mountain
    mouse mushroom oak_tree orange orchid otter palm_tree pear pickup_truck pine_tree
    plain plate poppy porcupine possum rabbit raccoon ray road rocket
    rose sea seal shark shrew skunk skyscraper snail snake spider
    squirrel streetcar sunflower sweet_pepper table tank telephone television tiger tractor
    train trout tulip turtle wardrobe whale willow_tree wolf woman worm
"""
_SHAKESPEARE = _Database(
    "shakespeare.sqlite",
    "d3d11fceb9e105439ac6f4d52af6efafed5a2a1e1eb24c5bd2dd54ced242f5c4",
    {"train": (715, 16_068), "test": (715, 2_356)},
    {"snippets": "x"},
)


def emnist(only_digits: bool = True, cache_dir: Folder = None) -> tuple[Federation, Federation]:
    """Federated EMNIST: one client a writer, the same writers in both splits (Caldas et al., 2018).

    `x` is float32 `(n, 28, 28)`, where **1.0 is background** and 0.0 is ink. `y` is int32: ten digits, or
    with `only_digits=False` the digits, the capitals and the small letters.
    """
    prefix = "digits_only_" if only_digits else "all_"
    letters = "" if only_digits else string.ascii_uppercase + string.ascii_lowercase
    return _federations(_EMNIST, cache_dir, prefix, list(string.digits + letters))


def cifar100(cache_dir: Folder = None) -> tuple[Federation, Federation]:
    """CIFAR-100 (Krizhevsky, 2009), partitioned among 500 training and 100 test clients by Reddi et al. (2021).

    `x` is uint8 `(n, 32, 32, 3)`. `y`, of 100 named classes, and `coarse_label`, of 20, are int64.
    """
    return _federations(_CIFAR100, cache_dir, classes=_CIFAR100_CLASSES.split())


def shakespeare(cache_dir: Folder = None) -> tuple[Federation, Federation]:
    """Shakespeare's plays, one client a role (McMahan et al., 2017).

    `x` holds snippets of speech as bytes. The data has no labels, so there is no `y`: cut the text into
    inputs and targets with `map`, as examples/shakespeare_lstm.py does.
    """
    return _federations(_SHAKESPEARE, cache_dir)


def _federations(
    database: _Database, cache_dir: Folder, prefix: str = "", classes: Sequence[str] | None = None
) -> tuple[Federation, Federation]:
    tff = Path("~/.tff").expanduser()
    home = (tff if cache_dir is None else Path(cache_dir).expanduser()).absolute()
    places = [folder / f"{database.name}{suffix}" for folder in (home, tff) for suffix in ("", ".lzma")]
    path = next((place for place in places if place.is_file()), places[0])
    if not path.is_file():
        _download_database(database, path)
    splits = {
        name: SqliteSplit(path, name, {}, database.rename) for name in (f"{prefix}train", f"{prefix}test")
    }
    if difference := _difference(database, splits):
        message = f"{quoted(path)} is not the published file: {difference}. Delete it to download that one"
        if cache_dir is None or path.parent != home:
            raise DataError(f"{message}, or use it as it is with cache_dir={quoted(path.parent)}.")
        warn(f"{message}.")
    train, test = (Federation(source, classes=classes) for source in splits.values())
    return train, test


def _download_database(database: _Database, path: Path) -> None:
    url = f"{TFF_URL}/{database.name}.lzma"
    with writing(path) as pending, TemporaryDirectory(".part", dir=path.parent) as scratch:
        packed = Path(scratch, f"{database.name}.lzma")
        download(url, packed, database.sha256, path.parent)
        cache.unpack(packed, pending)
        if database.sha256 is None:
            splits = {name: SqliteSplit(pending, name, {}) for name in database.counts}
            if difference := _difference(database, splits):
                raise DataError(f"The download of {url} is not the published file: {difference}. Try again.")


def _difference(database: _Database, splits: Mapping[str, SqliteSplit]) -> str | None:
    for name, source in splits.items():
        clients, rows = len(source.ids), sum(map(source.size, source.ids))
        if (clients, rows) != database.counts[name]:
            published = "{:,} and {:,}".format(*database.counts[name])
            return f"{quoted(name)} has {clients:,} clients and {rows:,} rows, not {published}"
    return None
