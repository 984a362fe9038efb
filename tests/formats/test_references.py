import json
import os
import pickle
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

import fedloom as fl
from fedloom.errors import DataError, SettingError
from fedloom.formats.store import references
from tests.formats.writers import assert_same, example, framed, write_sqlite


def make(kind, folder, shift=0):
    """The clients a, b and c, with the rows [n, n + 1], in a source of this kind."""
    values = {key: [n + shift, n + shift + 1] for n, key in enumerate("abc")}
    folder.mkdir(parents=True, exist_ok=True)
    if kind == "store":
        fl.from_clients({key: {"x": x} for key, x in values.items()}, classes=["p", "q"]).save(folder)
        return fl.load(folder)
    if kind == "files":
        for key, x in values.items():
            np.save(folder / f"{key}.npy", x)
        return fl.from_files(folder)
    if kind == "tfrecord":
        for key, x in values.items():
            (folder / f"{key}.tfrecord").write_bytes(framed(*(example(x=[n]) for n in x)))
        return fl.load(folder, features={"x": ("uint8", (1,))})
    path = folder / f"clients.{kind}"
    path.unlink(missing_ok=True)
    if kind == "sqlite":
        write_sqlite(path, [("train", key, example(x=[n])) for key, x in values.items() for n in x])
        return fl.load(path, features={"x": ("uint8", (1,))})
    if kind == "json":
        path.write_text(
            json.dumps({"users": list(values), "user_data": {k: {"x": x} for k, x in values.items()}})
        )
    else:
        with h5py.File(path, "w") as file:
            for key, x in values.items():
                file[f"examples/{key}/x"] = x
    return fl.load(path)


each_kind = pytest.mark.parametrize("kind", ["store", "files", "tfrecord", "sqlite", "json", "h5"])


@each_kind
def test_a_cohort_comes_back_without_its_rows_being_written(tmp_path, kind):
    cohort = make(kind, tmp_path / "source").select(["c", "a"])
    cohort.save(tmp_path / "cohort", reference=True)
    loaded = fl.load(tmp_path / "cohort")
    assert_same(loaded, cohort)
    assert_same(pickle.loads(pickle.dumps(loaded)), cohort)
    assert (loaded.sizes(), loaded.classes) == ({"c": 2, "a": 2}, cohort.classes)
    assert not list((tmp_path / "cohort").glob("rows*"))

    loaded.select(["a"]).save(tmp_path / "cohort", reference=True)
    assert fl.load(tmp_path / "cohort").pooled()["x"].ravel().tolist() == [0, 1]
    cohort.select([]).save(tmp_path / "cohort", reference=True)
    assert len(fl.load(tmp_path / "cohort")) == 0


@pytest.mark.parametrize("kind", ["files", "tfrecord", "sqlite", "json", "h5"])
def test_version_1_still_opens(tmp_path, kind):
    """`make` wrote the fixtures' sources. Every release must open them: never write them again."""
    cohort = Path(__file__).parents[1] / "fixtures" / "store_v1" / "references" / kind
    assert_same(fl.load(cohort), make(kind, tmp_path).select(["c"]))


@each_kind
def test_a_cohort_may_move_with_its_source_or_alone(tmp_path, kind):
    make(kind, tmp_path / "old" / "source").select(["c"]).save(tmp_path / "old" / "cohort", reference=True)
    shutil.copytree(tmp_path / "old" / "cohort", tmp_path / "alone")
    assert fl.load(tmp_path / "alone")["c"]["x"].ravel().tolist() == [2, 3]
    shutil.copytree(tmp_path / "old", tmp_path / "new", copy_function=shutil.copyfile)
    shutil.rmtree(tmp_path / "old")
    assert fl.load(tmp_path / "new" / "cohort")["c"]["x"].ravel().tolist() == [2, 3]


@each_kind
def test_a_source_that_has_changed_or_gone_is_noticed(tmp_path, kind):
    make(kind, tmp_path / "source").select(["c"]).save(tmp_path / "cohort", reference=True)
    make(kind, tmp_path / "source", shift=1)
    with pytest.raises(DataError, match=r'source.*" has changed'):
        fl.load(tmp_path / "cohort")
    shutil.rmtree(tmp_path / "source")
    with pytest.raises(DataError, match=r'source.*" is gone'):
        fl.load(tmp_path / "cohort")


def test_saving_the_same_clients_again_is_no_change(tmp_path):
    make("store", tmp_path / "source").select(["c"]).save(tmp_path / "cohort", reference=True)
    make("store", tmp_path / "source")
    assert fl.load(tmp_path / "cohort")["c"]["x"].tolist() == [2, 3]


def test_only_the_cohorts_own_files_matter(tmp_path):
    make("files", tmp_path / "source").select(["c"]).save(tmp_path / "cohort", reference=True)
    (tmp_path / "source" / "a.npy").unlink()
    assert fl.load(tmp_path / "cohort").client_ids == ["c"]


def test_a_large_source_is_hashed_when_its_time_differs(tmp_path, monkeypatch):
    monkeypatch.setattr(references, "ALWAYS_HASHED_BYTES", 0)
    make("files", tmp_path / "source").save(tmp_path / "cohort", reference=True)
    os.utime(tmp_path / "source" / "c.npy", (0, 0))
    assert len(fl.load(tmp_path / "cohort")) == 3
    np.save(tmp_path / "source" / "c.npy", [8, 9])
    os.utime(tmp_path / "source" / "c.npy", (0, 0))
    with pytest.raises(DataError, match=r'c.npy" has changed'):
        fl.load(tmp_path / "cohort")


def test_a_loader_comes_from_the_caller(tmp_path):
    def with_label(path):
        return np.load(path), "q"

    make("files", tmp_path / "source")
    fl.from_files(tmp_path / "source", with_label, ["p", "q"]).save(tmp_path / "cohort", reference=True)
    with pytest.raises(SettingError, match=r"with_label.*load=\.\.\."):
        fl.load(tmp_path / "cohort")
    assert fl.load(tmp_path / "cohort", load=with_label)["b"]["y"].tolist() == [1, 1]


def test_what_has_no_source_cannot_be_a_reference(tmp_path):
    stored = make("store", tmp_path / "source")
    for clients in (stored.map(dict), fl.from_clients({"a": {"x": [1]}})):
        with pytest.raises(SettingError, match="Save them whole"):
            clients.save(tmp_path / "cohort", reference=True)
    assert not (tmp_path / "cohort").exists()


def test_a_reference_cannot_replace_its_own_source(tmp_path):
    with pytest.raises(SettingError, match="holds the rows"):
        make("store", tmp_path).select(["a"]).save(tmp_path, reference=True)
    assert len(fl.load(tmp_path)) == 3


def test_a_cohort_keeps_the_columns_that_a_file_outside_it_settled(tmp_path):
    (tmp_path / "a.csv").write_text("room,y\nhall,1\n")
    (tmp_path / "b.csv").write_text("Y,Room\n0,5\n")
    fl.from_files(tmp_path).select(["b"]).save(tmp_path / "cohort", reference=True)
    (tmp_path / "a.csv").unlink()
    columns = fl.load(tmp_path / "cohort")["b"]
    assert [(name, column.tolist()) for name, column in columns.items()] == [("room", ["5"]), ("y", [0])]


def test_a_cohort_looks_its_labels_up_as_its_source_did(tmp_path):
    np.savez(tmp_path / "a.npz", x=[0.5], y=[1])
    fl.from_files(tmp_path, classes=[1, 2]).save(tmp_path / "cohort", reference=True)
    assert fl.load(tmp_path / "cohort")["a"]["y"].tolist() == [0]


def test_a_reference_that_could_not_be_loaded_or_checked_is_not_saved(tmp_path):
    fl.from_clients({"a": {"x": [1]}}).save(tmp_path / "store")
    stale = fl.load(tmp_path / "store")
    fl.from_clients({"a": {"x": [2]}}).save(tmp_path / "store")
    with pytest.raises(DataError, match="saved over it"):
        stale.save(tmp_path / "cohort", reference=True)
    folders = fl.from_files({"a": tmp_path / "store"}, lambda path: {"x": [1]})
    with pytest.raises(DataError, match="is a folder"):
        folders.save(tmp_path / "cohort", reference=True)
    assert not (tmp_path / "cohort").exists()
