import lzma
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import h5py
import numpy as np
import pytest

import fedloom as fl
from fedloom.errors import DataError, SettingError
from fedloom.formats import sqlite, tf_example
from tests.formats.writers import assert_same, example, mutations, objects, write_sqlite

ROWS = [
    ("train", "o'b", 1),
    ("train", "007", 2),
    ("test", "007", 3),
    ("train", "o'b", 4),
    ("train", "o'b", 5),
]


@pytest.fixture
def database(tmp_path):
    rows = [(split, key, example(x=[n / 2, 0.0], y=[n])) for split, key, n in ROWS]
    return write_sqlite(tmp_path / "a #1 50% é.sqlite", rows, empty=[("train", "7")])


def labels(clients):
    return {key: rows["y"].tolist() for key, rows in clients.items()}


TRAIN = {"007": [2], "7": [], "o'b": [1, 4, 5]}


def test_a_split_has_its_own_rows_in_order(database):
    before = database.read_bytes()
    train = fl.load(database, "train")
    assert list(labels(train).items()) == list(TRAIN.items())
    assert train.sizes() == {"007": 1, "7": 0, "o'b": 3}
    assert_same(train["7"]["x"], np.zeros((0, 2), np.float32))
    assert labels(fl.load(database, "test")) == {"007": [3]}
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(labels, [train] * 8)) == [TRAIN] * 8
    assert (database.read_bytes(), list(database.parent.iterdir())) == (before, [database])


@pytest.mark.parametrize("split", [None, "valid"])
def test_the_splits_are_listed(database, split):
    with pytest.raises(SettingError, match='one of "test", "train"'):
        fl.load(database, split)


def test_reading_a_client_does_not_scan_the_table(tmp_path, monkeypatch):
    clients = fl.load(write_sqlite(tmp_path / "d.db", [("s", str(n), example(y=[n])) for n in range(2000)]))
    steps, connect = [], sqlite3.connect

    def counting(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.set_progress_handler(lambda: steps.append(1), 1)
        return connection

    monkeypatch.setattr(sqlite3, "connect", counting)
    assert clients["1500"]["y"].tolist() == [1500]
    assert 0 < len(steps) < 200


def test_a_large_file_is_indexed_once(database, own_cache, monkeypatch):
    monkeypatch.setattr(sqlite, "INDEX_CACHED_FROM_BYTES", 0)
    fl.load(database, "train")
    (kept,) = own_cache.iterdir()
    kept.write_bytes(kept.read_bytes()[:-30])
    assert labels(fl.load(database, "train")) == TRAIN
    assert labels(fl.load(database, "test")) == {"007": [3]}
    monkeypatch.delattr(sqlite.SqliteSplit, "_scan")
    assert labels(fl.load(database, "train")) == TRAIN


def test_lzma_is_unpacked_once_into_the_cache(database, own_cache, tmp_path):
    packed = tmp_path / "d.sqlite.lzma"
    packed.write_bytes(lzma.compress(database.read_bytes(), lzma.FORMAT_ALONE))
    assert labels(fl.load(packed, "train")) == labels(fl.load(packed, "train")) == TRAIN
    packed.write_bytes(packed.read_bytes()[:-20])
    with pytest.raises(DataError, match=r'd.sqlite.lzma" is cut short'):
        fl.load(packed, "train")
    assert (len(list(own_cache.iterdir())), len(list(tmp_path.iterdir()))) == (1, 2)


def test_rows_in_a_write_ahead_log_are_seen(database):
    with closing(sqlite3.connect(database, isolation_level=None)) as writer:
        writer.execute("PRAGMA journal_mode = WAL")
        writer.execute("UPDATE examples SET serialized_example_proto = ? WHERE rowid = 3", [example(y=[9])])
        assert labels(fl.load(database, "test")) == {"007": [9]}


@pytest.mark.parametrize(
    ("features", "expected"),
    [
        ({"pixels": [0.5] * 784, "label": [3]}, {"pixels": "float32 (28, 28)", "label": "int32"}),
        ({"image": [9] * 3072, "label": [3], "coarse_label": [1]}, {"image": "uint8 (32, 32, 3)"}),
        (
            {"image": [9] * 21168, **{f"a{n}": [1] for n in range(40)}},
            {"image": "int64 (84, 84, 3)", "a7": "bool"},
        ),
        ({"pixels": [0.5] * 10, "label": [3]}, {"pixels": "float32 (10,)", "label": "int64"}),
    ],
)
def test_published_data_sets_get_their_shapes(tmp_path, features, expected):
    clients = fl.load(write_sqlite(tmp_path / "d.sqlite", [("s", "a", example(**features))]))
    assert expected.items() <= clients.describe().columns.items()


def test_a_later_client_that_differs_is_named_with_the_fix(tmp_path, monkeypatch):
    monkeypatch.setattr(tf_example, "SAMPLED_RECORDS", 1)
    rows = [("s", "a", example(t=[1])), ("s", "b", example(t=[1, 2])), ("s", "c", example(t=[1], u=[2]))]
    path = write_sqlite(tmp_path / "d.sqlite", rows)
    with pytest.raises(DataError, match=r'client "b".*features=\{"t": \("int64", None\)\}'):
        fl.load(path)["b"]
    with pytest.raises(DataError, match='client "c" has the feature "u"'):
        fl.load(path)["c"]
    pooled = fl.load(path, features={"t": ("int64", None), "u": ("int64", None)}).pooled()
    assert [[row.tolist() for row in pooled[name]] for name in "tu"] == [[[1], [1, 2], [1]], [[], [], [2]]]


def test_a_database_that_changes_or_lacks_rows_is_noticed(database):
    opened = fl.load(database, "train")
    with closing(sqlite3.connect(database)) as db, db:
        db.execute("DELETE FROM examples WHERE rowid = 4")
        db.execute("CREATE TABLE more (a)")
    with pytest.raises(DataError, match="has changed since"):
        opened["007"]
    with pytest.raises(DataError, match='incomplete: client "o\'b" has 2 rows'):
        fl.load(database, "train")
    with closing(sqlite3.connect(database)) as db, db:
        db.execute("DELETE FROM client_metadata WHERE client_id = ?", ["o'b"])
    with pytest.raises(DataError, match='"o\'b" has examples, but is not in client_metadata'):
        fl.load(database, "train")


def test_a_damaged_unpacked_copy_is_made_again(database, tmp_path, monkeypatch):
    monkeypatch.setenv("FEDLOOM_CACHE", str(tmp_path / "mine"))
    packed = tmp_path / "packed.sqlite.lzma"
    packed.write_bytes(lzma.compress(database.read_bytes(), preset=0))
    fl.load(packed, "train")
    (copy,) = (tmp_path / "mine").iterdir()
    copy.write_bytes(copy.read_bytes().replace(b"o'b", b"o'c"))
    assert labels(fl.load(packed, "train")) == labels(fl.load(database, "train"))


def test_an_hdf5_client_that_claims_a_petabyte_is_refused(tmp_path):
    with h5py.File(tmp_path / "vast.h5", "w") as file:
        file.create_dataset("examples/a/x", (2**50,), "u1", chunks=(1024,))
    with pytest.raises(DataError, match=r'client "a" would take 1,048,576\.0 GiB'):
        fl.load(tmp_path / "vast.h5")["a"]


def test_a_cut_or_foreign_database_is_named(database, tmp_path):
    database.write_bytes(database.read_bytes()[:-4096])
    with closing(sqlite3.connect(tmp_path / "other.sqlite")) as db:
        db.execute("CREATE TABLE t (a)")
    for path in (database, tmp_path / "other.sqlite"):
        with pytest.raises(DataError, match='sqlite" cannot be read as a TFF database'):
            fl.load(path, "train")


@pytest.mark.slow
def test_a_fuzzed_database_gives_clients_or_an_error(database):
    with closing(sqlite3.connect(database)) as db:
        db.executescript("PRAGMA page_size = 512; VACUUM")
    good, opened = database.read_bytes(), 0
    for data in mutations(good, 400):
        database.write_bytes(data.ljust(len(good), b"\0"))
        with suppress(fl.FedloomError):
            opened += bool(dict(fl.load(database, "train")))
    assert 0 < opened < 400


def write_hdf5(path, clients):
    with h5py.File(path, "w") as file:
        for key, columns in clients.items():
            for name, values in columns.items():
                file[f"examples/{key}/{name}"] = values
    return path


def test_hdf5_keeps_types_and_gives_strings_as_bytes(tmp_path):
    x = np.arange(8, dtype=np.float32).reshape(2, 2, 2)
    clients = {"b": {"x": x, "s": np.array([b"a", b"bcd"])}, "a": {"x": x[:1], "s": ["é"]}}
    loaded = fl.load(write_hdf5(tmp_path / "mine_train.h5", clients))
    assert list(loaded.sizes().items()) == [("a", 1), ("b", 2)]
    assert_same(loaded.pooled(), {"s": objects("é".encode(), b"a", b"bcd"), "x": x[[0, 0, 1]]})


def test_hdf5_files_are_splits(tmp_path):
    for split, y in (("train", 1), ("test", 2)):
        write_hdf5(tmp_path / f"mine_{split}.h5", {"a": {"y": [y]}})
    assert (
        labels(fl.load(tmp_path, "test")) == labels(fl.load(tmp_path / "mine_test.h5", "test")) == {"a": [2]}
    )
    with pytest.raises(SettingError, match='has no "test"'):
        fl.load(tmp_path / "mine_train.h5", "test")


@pytest.mark.parametrize(
    ("clients", "message"),
    [
        ({}, "no group /examples"),
        ({"a": {"x": [1, 2], "y": [1]}}, 'client "a": "x" has 2 rows but "y" has 1'),
        ({"a": {"x": 1}}, 'client "a" is not a group of arrays'),
        ({"a": {"x": [1]}, "b": {"z": [1]}}, 'client "b": the columns are "z"'),
    ],
)
def test_hdf5_of_another_layout_is_named(tmp_path, clients, message):
    with pytest.raises(DataError, match=message):
        fl.load(write_hdf5(tmp_path / "d.h5", clients)).pooled()


def test_cut_hdf5_is_named(tmp_path):
    path = write_hdf5(tmp_path / "d.h5", {"a": {"x": [1]}})
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(DataError, match=r'd.h5" cannot be read'):
        fl.load(path)


def test_what_is_no_source_is_named(tmp_path):
    with pytest.raises(DataError, match="no file or folder"):
        fl.load(tmp_path / "absent")
    (tmp_path / "table.csv").write_text("a,b\n1,2\n")
    for path in (tmp_path, tmp_path / "table.csv"):
        with pytest.raises(DataError, match="For a table use from_table"):
            fl.load(path)


@pytest.mark.slow
def test_real_emnist_is_read_as_tff_reads_it(real_data):
    path = real_data / "tff" / "emnist_all.sqlite.lzma"
    rows = {"digits_only_train": 5337, "digits_only_test": 612, "all_train": 7889, "all_test": 907}
    for split, count in rows.items():
        clients = fl.load(path, split)
        assert (len(clients), clients.pooled()["pixels"].shape) == (60, (count, 28, 28))
    client = fl.load(path, "digits_only_train")["f0424_27"]
    assert (len(client["label"]), client["label"][:8].tolist()) == (64, [0, 7, 2, 3, 6, 2, 8, 1])
    assert client["pixels"].sum(dtype=np.float64) == pytest.approx(47871.392, abs=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(("split", "rows"), [("train", 16068), ("test", 2356)])
def test_real_shakespeare(real_data, split, rows):
    clients = fl.load(real_data / "tff" / f"shakespeare_{split}.h5")
    assert (len(clients), len(clients.pooled()["snippets"])) == (715, rows)
