"""What an error advises reads the file as it is, and what is too large is refused."""

import gzip
import json
import uuid
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import fedloom as fl
from fedloom.cli.sources import table_arguments

CLEAN = "site,age,colour,sick\na,10,red,yes\na,20,blue,no\nb,30,red,no\n"
EXPECTED = {"a": ([[10, 0, 1], [20, 1, 0]], [1, 0]), "b": ([[30, 0, 1]], [0])}


def contents(clients):
    return {key: (rows["x"].tolist(), rows["y"].tolist()) for key, rows in clients.items()}


FIXED = {
    "units": (CLEAN.replace("sick\n", "sick\n,years,,\n"), "skip=[2]", {"skip": [2]}),
    "totals": (CLEAN + "Total,60,,\n", "skip=[5]", {"skip": [-1]}),
    "notes below": (CLEAN + "\nSource: us\nIn 2024\n", "skip=[6, 7]", {"skip": [6, 7]}),
    "cut after two lines in a cell": (CLEAN.replace("blue", '"blue\n"') + "c,4", "skip=[5]", {"skip": [5]}),
    "open quote": (CLEAN.replace("b,", 'c,1,"red,no\nb,'), "skip=[4]", {"skip": [4]}),
    "long preamble": ("about\n" * 120 + CLEAN, "separator=", {"skip": 120}),
    "separator": (CLEAN.replace(",", "~|~"), "", {"separator": "~|~"}),
    "no label": (CLEAN + "c,1,green,\nc,2,red,NA\n", 'labels={"": None}', {"labels": {"": None}}),
    "no client": (CLEAN + ",1,red,no\n", 'replace={"site": {"": None}}', {"replace": {"site": {"": None}}}),
    "label's case": (CLEAN.replace("red,no", "red,No"), 'labels={"No": "no"}', {"labels": {"No": "no"}}),
    "word's case": (
        CLEAN.replace("30,red", "30,Red"),
        'replace={"colour": {"Red": "red"}}',
        {"replace": {"colour": {"Red": "red"}}},
    ),
    "censored": (CLEAN.replace("30", ">29"), 'replace={"age": {">29": 1}}', {"replace": {1: {">29": 30}}}),
    "stray word": (CLEAN.replace("20", "Lost"), 'missing=["Lost"]', {"missing": ["lost"], "fill": 20}),
    "infinity": (CLEAN.replace("20", "-Infinity"), "fill=", {"fill": 20}),
    "encoding": (CLEAN.replace("red", "żółty").encode("cp1250"), "charset=", {"charset": "cp1250"}),
}


@pytest.mark.parametrize("kind", FIXED)
def test_the_advice_works(write, kind):
    text, advice, options = FIXED[kind]
    with pytest.raises(fl.FedloomError) as caught:
        fl.from_table(write(text), "sick", "site")
    assert advice in str(caught.value)
    assert contents(fl.from_table(write(text), "sick", "site", **options)) == EXPECTED


@pytest.mark.parametrize("end", ["9,7\n", "Total (3):,\nSee notes,\n"])
def test_a_row_of_totals(write, end):
    path = write("a,y\n1,2\n3,4\n5,1\n" + end)
    with pytest.raises(fl.FedloomError, match=r"row 5 .*totals.*skip=\[5\]"):
        fl.from_table(path, "y")
    assert fl.from_table(write("a,y\n1,2\n3,4\n5,1\n9,7\n"), "y", skip=0).sizes() == {"all": 4}


def test_rows_are_skipped_in_one_of_several_tables(write):
    tables = [write("a,y\n1,0\n2,1\n", "north.csv"), write("a,y\n3,0\n4\n", "south.csv")]
    with pytest.raises(fl.FedloomError, match=r'skip=\{"south": \[3\]\}'):
        fl.from_table(tables, "y")
    assert fl.from_table(tables, "y", skip={"south": [3]}).pooled()["x"].tolist() == [[1], [2], [3]]


@pytest.mark.parametrize(("skip", "left"), [(1, [2, 3]), ([1], [1, 3]), ([-1], [1, 2])])
def test_a_frame_s_rows_are_numbered_from_zero(skip, left):
    assert fl.from_table(pa.table({"a": [1, 2, 3]}), None, skip=skip)["all"]["x"][:, 0].tolist() == left


def test_a_byte_order_mark_outranks_charset(write):
    path = write(CLEAN.replace("yes", "sí").encode("utf-8-sig"))
    assert fl.from_table(path, "sick", "site", charset="cp1252").classes == ("no", "sí")


def test_like_remembers_labels_and_missing_values(write):
    grades = {0: "well", 1: "ill", 2: "ill", 9: None}
    train = fl.from_table(write("a,y\n5,0\n-999.0,2.0\n6,9\n7,1\n"), "y", labels=grades, missing=-999, fill=0)
    assert (contents(train), train.classes) == ({"all": ([[5], [0], [7]], [1, 0, 0])}, ("ill", "well"))
    encoding, path = json.loads(json.dumps(train.encoding)), write("a,y\n-999,1\n8,9\n")
    assert contents(fl.from_table(path, like=encoding)) == {"all": ([[0]], [0])}
    assert fl.from_table(path, None, like=encoding)["all"]["x"].tolist() == [[0], [8]]


@pytest.mark.filterwarnings("error")
def test_held_out_words_may_be_spelled_otherwise(write):
    train = fl.from_table(write(CLEAN), "sick", "site")
    other = CLEAN.replace("yes", "Yes.").replace("no", "no.").replace("red", "RED")
    assert contents(fl.from_table(write(other), client="site", like=train)) == EXPECTED
    with pytest.raises(fl.FedloomError, match=r'"R", "B", but in the training table.*replace='):
        fl.from_table(write(CLEAN.replace("red", "R").replace("blue", "B")), like=train)


@pytest.mark.parametrize("labels", [("TRUE", "FALSE"), ("1.000e+00", "0.000e+00")])
def test_numbered_classes_in_any_notation(write, labels):
    path = write("a,y\n5,{}\n6,{}\n".format(*labels))
    assert fl.from_table(path, "y", classes=[0, 1])["all"]["y"].tolist() == [1, 0]


def test_units_are_those_of_the_training_table(write):
    train = fl.from_table(write("mass,share,y\n12 kg,50%,0\n3.5 kg,2.5%,1\n"), "y")
    assert train["all"]["x"].tolist() == [[12, 0.5], [3.5, 0.025]]
    for row, message in ("9 lb,1%,0", '"9 lb" is not a plain number'), ("9,1,0", '"1" has no %'):
        with pytest.raises(fl.FedloomError, match=message):
            fl.from_table(write(f"mass,share,y\n{row}\n"), like=train)


def test_columns_of_one_name(write):
    path = write("a,b,a,y\n1,2,3,0\n")
    train = fl.from_table(path, "y")
    assert fl.from_table(path, like=train)["all"]["x"].tolist() == [[1, 2, 3]]
    for drop, left in (2, [1, 2]), (0, [2, 3]), ("a", [2]):
        assert fl.from_table(path, "y", drop=drop)["all"]["x"].tolist() == [left]


def test_a_column_to_drop_may_be_in_only_some_tables(write):
    tables = [write("a,old,y\n1,2,0\n", "north.csv"), write("a,new,y\n3,4,1\n", "south.csv")]
    assert fl.from_table(tables, "y", drop=["old", "new"]).pooled()["x"].tolist() == [[1], [3]]


@pytest.mark.parametrize(
    "text",
    [
        "rare,odd\n" + "red,no\nblue,yes\n" * 60 + "rare,odd\n",
        "vote,y\n" + "n,y\ny,n\n" * 9,
        "1990,2000,kind\n" + "4,7,cat\n5,3,dog\n" * 9,
    ],
)
def test_a_first_row_of_doubtful_words_is_asked_about(write, text):
    with pytest.raises(fl.FedloomError, match="header=True or header=False"):
        fl.from_table(write(text), label=-1)


@pytest.mark.parametrize(
    ("text", "row"),
    [("1.5,a|b,0\n2.5,a|c,1\n", [1.5, 1, 0]), ('1.5   8   7\t"a b"\n12.0  4   3\t"c d"\n', [1.5, 8, 7])],
)
def test_a_separator_inside_values(write, text, row):
    assert fl.from_table(write(text), label=-1)["all"]["x"][0].tolist() == row


def test_a_folder_of_training_and_test_rows_is_no_federation(write, tmp_path):
    tables = [write(CLEAN, "sick_train.csv"), write(CLEAN, "sick_test.csv")]
    with pytest.raises(fl.FedloomError, match="test rows would be a client"):
        fl.from_table(tmp_path, "sick")
    assert len(fl.from_table(tables, "sick")) == 2


def test_a_zip_archive_of_one_table(tmp_path):
    with zipfile.ZipFile(tmp_path / "table.zip", "w") as archive:
        archive.writestr("table.csv", CLEAN)
        archive.writestr("__MACOSX/._table.csv", "")
    assert contents(fl.from_table(tmp_path / "table.zip", "sick", "site")) == EXPECTED


def test_odd_types_in_a_frame():
    frame = pd.DataFrame(
        {
            "band": pd.cut([1, 9, 2], [0, 5, 10]),
            "sparse": pd.arrays.SparseArray([0.0, 2.5, 0.0]),
            "mass": ["71,5", "80", "9,25"],
            "pay": ["12.500", "1.000", "7"],
            "who": [uuid.UUID(int=n) for n in (1, 2, 1)],
        }
    )
    clients = fl.from_table(frame, None, "who")
    assert clients[str(uuid.UUID(int=2))]["x"].tolist() == [[0, 1, 2.5, 80, 1000]]


def test_long_ids_that_pandas_made_floats():
    assert list(fl.from_table(pd.DataFrame({"who": [12345678901234.0], "a": 1}), None, "who")) == [
        "12345678901234"
    ]


def test_labels_that_a_float_would_merge_are_refused():
    table = pa.table({"a": [1, 1], "y": [2**60, 2**60 + 1]})
    with pytest.raises(fl.FedloomError, match="categorical="):
        fl.from_table(table, "y")
    assert fl.from_table(table, "y", categorical="y")["all"]["y"].tolist() == [0, 1]


def test_an_arrow_stream_of_permuted_tensors(tmp_path):
    x = np.arange(120.0).reshape(5, 2, 3, 4).transpose(0, 3, 2, 1)
    table = pa.table({"x": pa.FixedShapeTensorArray.from_numpy_ndarray(x)})[1:]
    with pa.ipc.new_stream(tmp_path / "a.arrow", table.schema) as writer:
        writer.write_table(table)
    np.testing.assert_array_equal(fl.from_files(tmp_path)["a"]["x"], x[1:])


def test_the_limit_on_one_hot_columns():
    table = pa.table({"zip": np.arange(14_000) % 10_000})
    with pytest.raises(fl.FedloomError, match=r'"zip" has 10,000 categories.*14,000 by 10,000'):
        fl.from_table(table, None, categorical="zip")


def test_the_limit_on_empty_lines(write):
    with pytest.raises(fl.FedloomError, match="lines are empty or short"):
        fl.from_table(write("1," * 999 + "1" + "\n" * 60_000), label=-1)


@pytest.mark.slow
def test_the_limits_on_compression(write, tmp_path):
    with pytest.raises(fl.FedloomError, match="200 times"):
        fl.from_table(write(gzip.compress(b"0" * (65 << 20))), label=-1)
    pq.write_table(pa.table({"a": pa.nulls(51_000_000)}), tmp_path / "a.parquet")
    with pytest.raises(fl.FedloomError, match="51,000,000 values"):
        fl.from_table(tmp_path / "a.parquet", None)


def test_the_command_s_options():
    given = {"skip": "[2,-1]", "relabel": ["<=50K.=<=50K", "?="], "replace": ["3:a=b"], "drop": ["id", "-1"]}
    assert table_arguments(given) == {
        "skip": [2, -1],
        "labels": {"<=50K.": "<=50K", "?": ""},
        "replace": {3: {"a": "b"}},
        "drop": ["id", -1],
    }


def lines(line, count=24):
    return "".join(f"{line(n)}\n" for n in range(count))


def test_only_the_table_that_is_not_utf8_gets_a_charset(write):
    text = "town,y\nMünchen,0\nBonn,1\n"
    tables = [write(text, "a.csv"), write(text.encode("cp1252"), "b.csv")]
    with pytest.raises(fl.FedloomError, match=r'charset=\{"b": '):
        fl.from_table(tables, "y")
    clients = fl.from_table(tables, "y", charset={"b": "cp1252"})
    assert clients.encoding["features"][0]["categories"] == ["Bonn", "München"]


@pytest.mark.parametrize("label", ["y", -1])
def test_labels_that_differ_by_a_leading_zero_are_not_merged(write, label):
    path = write("a,y\n" + "5,1\n6,2\n" * 100 + "7,01\n")
    with pytest.raises(fl.FedloomError, match=r'row 202.*labels=\{"01": "1"\}.*categorical='):
        fl.from_table(path, label)
    assert fl.from_table(path, label, categorical=[label]).classes == ("01", "1", "2")
    assert fl.from_table(path, label, labels={"01": "1"})["all"]["y"][-3:].tolist() == [1, 2, 1]
    assert fl.from_table(write("a,y\n5,01\n6,02\n7,2.0\n"), label)["all"]["y"].tolist() == [1, 2, 2]


def test_a_client_that_one_program_wrote_as_a_float(write):
    path = write("site,a,y\n7,1,0\n7.0,2,1\n")
    with pytest.raises(fl.FedloomError, match=r'replace=\{"site": \{"7.0": "7"\}\}'):
        fl.from_table(path, "y", "site")
    assert fl.from_table(path, "y", "site", replace={"site": {"7.0": "7"}}).sizes() == {"7": 2}


WORDS = lines(lambda n: f"{('red', 'blue')[n % 2]},{('no', 'yes')[n % 3 == 0]}")
NUMBERS = lines(lambda n: f"{('red', 'blue')[n % 2]},{n % 3}")


@pytest.mark.parametrize(
    ("body", "rows"),
    [
        ("Which colour?,Did you buy?\n" + WORDS, [2]),
        (NUMBERS + "Average,1\n", [26]),
        ("red Total,12\n" + NUMBERS + "blue Total,12\n", [2, 27]),
    ],
)
def test_rows_that_are_no_examples(write, body, rows):
    path = write("colour,y\n" + body)
    with pytest.raises(fl.FedloomError) as caught:
        fl.from_table(path, "y")
    assert f"skip={rows}" in str(caught.value)
    assert fl.from_table(path, "y", skip=rows)["all"]["x"].tolist() == [[0, 1], [1, 0]] * 12
    assert fl.from_table(path, "y", skip=0).sizes() == {"all": 24 + len(rows)}


def test_words_that_never_come_twice_do_not_show_a_header(write):
    path = write("red,apple\ngreen,pear\n")
    with pytest.raises(fl.FedloomError, match="header=False"):
        fl.from_table(path, -1)
    assert fl.from_table(path, -1, header=False).classes == ("apple", "pear")


@pytest.mark.parametrize("separator", ",;")
def test_rows_that_a_spreadsheet_quoted_whole(write, separator):
    rows = CLEAN.replace(",", separator).replace("site", '""site""').replace("yes", '""yes""').splitlines()
    path = write("".join(f'"{row}"\r\n' for row in rows))
    assert contents(fl.from_table(path, "sick", "site")) == EXPECTED


def test_a_measurement_whose_name_ends_in_id_is_a_feature(write):
    path = write("lipid,paid,y\n" + lines(lambda n: f"{n * 37 % 101},{n * 5 % 29},{n % 2}"))
    assert fl.from_table(path, "y")["all"]["x"][1].tolist() == [37, 5]


def test_a_txt_file_with_the_same_header_is_a_client(write, tmp_path):
    write("a,y\n1,0\n", "north.csv"), write("a\ty\n2\t1\n", "south.txt"), write("north.csv\n", "Index")
    write("{}", "_committed_1")
    with pytest.warns(fl.errors.FedloomWarning, match="Index"):
        assert contents(fl.from_table(tmp_path, "y")) == {"north": ([[1]], [0]), "south": ([[2]], [1])}


def test_a_validation_file_is_not_taken_for_a_client(write, tmp_path):
    write(CLEAN, "site_train.csv"), write(CLEAN, "Site_val.csv")
    with pytest.raises(fl.FedloomError, match="would be a client"):
        fl.from_table(tmp_path, "sick")
    assert list(fl.from_table(tmp_path / "*train.csv", "sick")) == ["site_train"]
