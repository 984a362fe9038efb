import json
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import fedloom as fl
from fedloom.errors import DataError
from fedloom.formats.store import manifest, write
from tests.formats.writers import as_given, assert_same, objects

FIXTURES = Path(__file__).parents[1] / "fixtures" / "store_v1"


def every_kind():
    """What tests/fixtures/store_v1/whole holds. Every release must open it: never write it again."""
    rows = {
        "x": np.arange(18, dtype=np.float32).reshape(3, 2, 3) / 4,
        "y": np.array([1, 0, 1], np.int32),
        "flag": np.array([True, False, True]),
        "half": np.array([0.5, np.nan, -0.0], np.float16),
        "huge": np.array([0, 2**63, 2**64 - 1], np.uint64),
        "big_endian": np.array([1, 256, -2], ">i2"),
        "brain": np.array([1.5, -2, 0.25], ml_dtypes.bfloat16),
        "complex": np.array([1j, 2, 3 - 4j], np.complex64),
        "day": np.array(["2020-02-29", "NaT", "1066-10-14"], "M8[D]"),
        "record": np.array([(1, [2, 3]), (4, [5, 6]), (7, [8, 9])], [("a", "u1"), ("b", "<f4", (2,))]),
        "nothing": np.zeros((3, 0, 2), np.int8),
        "text": objects("é\0", "", "日本"),
        "bytes": objects(b"\xff\0\0", b"", b"a"),
        "fixed_text": np.array(["ab", "cd", "é "]),
        "uneven": objects(np.array([1, 2]), np.zeros(0, np.int64), np.array([3])),
        "words": objects(objects("to", "be"), objects("or"), objects("not", "")),
        "pictures": objects(
            np.ones((1, 2), np.uint8), np.ones((2, 1, 3), np.uint8), np.ones((0, 4), np.uint8)
        ),
        "json": objects(None, {"a": [1, 2.5]}, "text"),
        "client_id": np.array([7, 8, 9], np.uint8),
    }
    clients = {
        "007": {name: column[:2] for name, column in rows.items()},
        "": {name: column[:0] for name, column in rows.items()},
        "../é/CON": rows,
        "7": {**rows, "y": rows["y"].astype(np.int64)},
    }
    return as_given(clients, classes=["no", "yes"], encoding={"kind": "by hand", "fill": [1.5, None]})


def small(count=5):
    clients = {
        f"c{n}": {"x": np.full((n + 1, 2), n, np.float32), "t": ["a" * n] * (n + 1)} for n in range(count)
    }
    return fl.from_clients(clients)


def round_trip(clients, path):
    clients.save(path)
    return fl.load(path)


def rewrite_manifest(folder, change):
    contents = manifest.read(folder)
    change(contents)
    (folder / "manifest.json").write_bytes(manifest.encode(contents))


def test_every_kind_of_column_comes_back(tmp_path):
    loaded = round_trip(every_kind(), tmp_path / "s")
    assert_same(loaded, every_kind())
    assert loaded.sizes() == {"007": 2, "": 0, "../é/CON": 3, "7": 3}
    assert loaded.client_ids == ["007", "", "../é/CON", "7"]


def test_version_1_still_opens(tmp_path):
    shutil.copytree(FIXTURES, tmp_path / "moved")
    whole = fl.load(tmp_path / "moved" / "whole")
    assert_same(whole, every_kind())
    assert (whole.classes, whole.encoding) == (("no", "yes"), {"kind": "by hand", "fill": [1.5, None]})
    assert_same(fl.load(tmp_path / "moved" / "cohort"), every_kind().select(["7", "", "007"]))


DTYPES = st.one_of(
    hnp.boolean_dtypes(),
    hnp.integer_dtypes(),
    hnp.unsigned_integer_dtypes(),
    hnp.floating_dtypes(),
    hnp.complex_number_dtypes(),
    hnp.datetime64_dtypes(),
    hnp.timedelta64_dtypes(),
)
SHAPES = hnp.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3)
ANY_TEXT = st.text(st.characters(), max_size=5)


@st.composite
def federations(draw):
    def fixed():
        dtype, shape = draw(DTYPES), draw(SHAPES)
        return lambda rows: hnp.arrays(dtype, (rows, *shape))

    def of(cells):
        return lambda rows: st.lists(cells, min_size=rows, max_size=rows).map(lambda found: objects(*found))

    kinds = [
        fixed,
        fixed,
        lambda: of(ANY_TEXT),
        lambda: of(st.binary(max_size=5)),
        lambda: of(st.none() | ANY_TEXT | st.lists(st.integers())),
        lambda: of(hnp.arrays(draw(DTYPES), SHAPES)),
        lambda: of(hnp.arrays(draw(DTYPES), st.integers(0, 11))),
    ]
    names = draw(st.lists(ANY_TEXT, max_size=3, unique=True))
    columns = {name: draw(st.sampled_from(kinds))() for name in names}
    sizes = draw(st.dictionaries(ANY_TEXT, st.integers(0, 9), max_size=4))
    return as_given({key: {n: draw(c(rows)) for n, c in columns.items()} for key, rows in sizes.items()})


@pytest.mark.slow
@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(federations())
def test_any_federation_comes_back(tmp_path_factory, clients):
    assert_same(round_trip(clients, tmp_path_factory.mktemp("s")), clients)


@pytest.mark.parametrize(
    "column",
    [
        np.array([b"a\0b", b"c"], "S9"),
        np.array(["a", "bc\0"], np.dtypes.StringDType()),
        np.arange(12).reshape(2, 6)[:, ::2],
        np.asfortranarray(np.arange(6.0).reshape(2, 3)),
        np.broadcast_to(np.int8(3), (2,)),
        objects("a", "b", "c", "d").reshape(2, 2),
        objects("\ud800", "lone"),
        objects(objects(np.array([1]), np.array([2, 3])), objects(np.array([4]))),
    ],
)
def test_unusual_columns_come_back(tmp_path, column):
    clients = as_given({"\udcff": {"x": column}, "a\0": {"x": column[::-1]}})
    assert_same(round_trip(clients, tmp_path), clients)


def test_uneven_rows_keep_their_values_and_share_one_type(tmp_path):
    clients = {"a": {"n": [[], [1, 2]], "s": objects(np.array(["a"]), np.array(["bc", "def"]))}}
    loaded = round_trip(fl.from_clients(clients), tmp_path)["a"]
    assert_same(loaded["n"], objects(np.zeros(0, np.int64), np.array([1, 2])))
    assert_same(loaded["s"], objects(np.array(["a"], "U3"), np.array(["bc", "def"])))


def test_clients_come_back_from_many_batches(tmp_path, monkeypatch):
    monkeypatch.setattr(write, "BATCH_BYTES", 200)
    assert_same(round_trip(small(30), tmp_path), small(30))
    assert_same(fl.load(tmp_path / "manifest.json"), small(30))
    assert pa.ipc.open_file(next(tmp_path.glob("rows*"))).num_record_batches > 20


def test_a_loader_may_use_its_array_again(tmp_path):
    scratch = np.zeros(2)

    def load(number):
        scratch[:] = number
        return {"x": scratch}

    assert round_trip(fl.from_function(range(3), load), tmp_path).pooled()["x"].tolist() == [0, 0, 1, 1, 2, 2]


def test_writing_to_a_client_leaves_the_store_alone(tmp_path):
    loaded = round_trip(small(), tmp_path)
    loaded["c1"]["x"][:] = 9
    assert loaded["c1"]["x"].tolist() == [[1, 1], [1, 1]]


def test_threads_and_pickles_read_the_same(tmp_path):
    loaded = round_trip(small(20), tmp_path)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda key: loaded[key]["x"][0, 0], list(loaded) * 5)) == list(range(20)) * 5
    assert_same(pickle.loads(pickle.dumps(loaded)), small(20))
    pickled = pickle.dumps(loaded)
    small(3).save(tmp_path)
    with pytest.raises(DataError, match="saved over"):
        pickle.loads(pickled)


@pytest.mark.slow
def test_other_tools_open_the_files(tmp_path):
    import duckdb
    import polars

    small(3).save(tmp_path)
    (rows,), (index,) = tmp_path.glob("rows*"), tmp_path.glob("index*")
    table = pa.ipc.open_file(rows).read_all()
    table.validate(full=True)
    assert table.to_pylist()[1] == {"client_id": "c1", "x": [1, 1], "t": "a"}
    assert polars.read_ipc(rows)["x"].to_numpy().tolist() == small(3).pooled()["x"].tolist()
    assert polars.read_ipc(index)["rows"].to_list() == [1, 2, 3]
    sums = duckdb.connect().from_arrow(table).aggregate("client_id, sum(x[1])").order("client_id").fetchall()
    assert sums == [("c0", 0), ("c1", 2), ("c2", 6)]


def test_every_kind_of_column_is_valid_arrow():
    import polars

    for path in FIXTURES.glob("*/*.arrow"):
        assert len(polars.read_ipc(path)) >= 3
        pa.ipc.open_file(path).read_all().validate(full=True)
    table = pa.ipc.open_file(next(FIXTURES.glob("whole/rows0*"))).read_all()
    assert table["_client_id"].to_pylist()[:3] == ["007", "007", "../é/CON"]
    assert table["big_endian"].to_pylist()[:2] == [1, 256]


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (objects({1, 2}), "a set that cannot be kept"),
        (objects((1, 2)), "a tuple that cannot be kept"),
        (objects("text", b"bytes"), "a bytes that cannot be kept"),
        (objects(np.array([1]), np.array([1.5])), "rows of the types float64 and int64"),
        (np.zeros(1, [("a", object)]), "values of type"),
    ],
)
def test_a_column_that_cannot_come_back_exactly_is_named(tmp_path, column, message):
    with pytest.raises(DataError, match=f'client "a" cannot be saved: "odd" holds {message}'):
        as_given({"a": {"odd": column}}).save(tmp_path / "s")
    assert not (tmp_path / "s").exists()


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(1,), (1, 1)])
def test_nesting_comes_back_or_is_refused_when_saved(tmp_path, shape):
    column, refused = np.zeros(1), []
    for depth in range(1, 70):
        column = objects(column.reshape(shape))
        clients = as_given({"a": {"x": column}})
        try:
            clients.save(tmp_path)
        except DataError as error:
            assert 'client "a" cannot be saved' in str(error)
            refused.append(depth)
        else:
            assert_same(fl.load(tmp_path), clients)
    assert refused[0] > 20


def test_a_client_with_another_schema_is_named(tmp_path):
    with pytest.raises(DataError, match=r'client "b".*shape \(3,\)'):
        as_given({"a": {"x": np.zeros((1, 2))}, "b": {"x": np.zeros((1, 3))}}).save(tmp_path)


def test_a_flipped_byte_spoils_only_its_own_client(tmp_path):
    small().save(tmp_path)
    (path,) = tmp_path.glob("rows*")
    data = bytearray(path.read_bytes())
    data[data.index(np.full(8, 3, np.float32).tobytes()) + 5] ^= 1
    path.write_bytes(data)
    loaded = fl.load(tmp_path)
    with pytest.raises(DataError, match=f'{path.name}" is damaged: client "c3" does not match its checksum'):
        loaded["c3"]
    assert_same(loaded.select(["c2", "c4"]), small().select(["c2", "c4"]))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "stride"), [("rows*", 3), ("index*", 29), ("manifest.json", 7)])
def test_no_flipped_byte_gives_other_data(tmp_path, name, stride):
    kinds = ("x", "flag", "text", "uneven", "pictures")
    clients = as_given({key: {n: every_kind().peek("7")[n] for n in kinds} for key in "ab"})
    clients.save(tmp_path / "good")
    (path,) = (tmp_path / "good").glob(name)
    files = {each.name: each.read_bytes() for each in path.parent.glob("[!.]*")}
    good, noticed = files[path.name], 0
    for at in range(0, len(good), stride):
        # A copy each time, since Windows cannot write to a file that is still mapped.
        (folder := tmp_path / str(at)).mkdir()
        files[path.name] = good[:at] + bytes([good[at] ^ 1 << at % 8]) + good[at + 1 :]
        for each, content in files.items():
            (folder / each).write_bytes(content)
        try:
            assert_same(fl.load(folder), clients)
        except DataError:
            noticed += 1
    assert noticed > 20


@pytest.mark.parametrize("name", ["rows*", "index*", "manifest.json"])
@pytest.mark.parametrize("harm", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:-9])])
def test_a_cut_or_missing_file_is_named(tmp_path, name, harm):
    small().save(tmp_path)
    (path,) = tmp_path.glob(name)
    harm(path)
    with pytest.raises(DataError, match=path.name):
        fl.load(tmp_path)
    assert_same(round_trip(small(2), tmp_path), small(2))


def test_a_newer_version_is_neither_read_nor_replaced(tmp_path):
    (tmp_path / "manifest.json").write_text(json.dumps({"format": "fedloom-store", "version": 3}))
    for attempt in (fl.load, small().save):
        with pytest.raises(DataError, match=r"version 3 .* Upgrade fedloom"):
            attempt(tmp_path)


@pytest.mark.parametrize("prefix", ["../other/", "..\\other\\", "/"])
def test_a_manifest_cannot_point_outside_its_folder(tmp_path, prefix):
    small().save(tmp_path / "s")
    shutil.copytree(tmp_path / "s", tmp_path / "other")
    rewrite_manifest(tmp_path / "s", lambda m: m["parts"][0].update(file=prefix + m["parts"][0]["file"]))
    with pytest.raises(DataError, match="not a file of the store"):
        fl.load(tmp_path / "s")


@pytest.mark.parametrize(
    "change", [{"dtype": "|O"}, {"dtype": "<f8"}, {"kind": "pickle"}, {"shape": [-2]}, {"shape": None}]
)
def test_a_manifest_that_does_not_fit_the_files_is_refused(tmp_path, change):
    small().save(tmp_path)
    rewrite_manifest(tmp_path, lambda contents: contents["parts"][0]["columns"][0].update(change))
    with pytest.raises(DataError, match="damaged"):
        fl.load(tmp_path)["c2"]
