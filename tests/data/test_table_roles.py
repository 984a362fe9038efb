"""Positive labels, several labels, dates and ids for embeddings."""

import json
import math
from datetime import date, datetime

import numpy as np
import openpyxl
import pyarrow as pa
import pytest

import fedloom as fl


def read(tmp_path, text, *arguments, **settings):
    (tmp_path / "table.csv").write_text(text)
    return fl.from_table(tmp_path / "table.csv", *arguments, **settings)


def test_positive_labels_make_two_classes(tmp_path):
    text = "age,grade\n1,0\n2,2.0\n3,1\n4,9\n5,0\n6,3\n"
    table = read(tmp_path, text, "grade", positive=[1, 2], labels={9: None, 3: 2})
    assert table.classes == ("negative", "positive") and table["all"]["y"].tolist() == [0, 1, 1, 0, 1]
    assert read(tmp_path, "age,grade\n1,2\n2,0\n3,3\n", like=table)["all"]["y"].tolist() == [1, 0, 1]
    with pytest.raises(fl.FedloomError, match='"7" is new'):
        read(tmp_path, "age,grade\n1,7\n2,0\n", like=table)
    assert read(tmp_path, "age,is\n1,ok\n2,fraud\n3,ok\n", "is", positive="fraud").classes == ("ok", "fraud")
    with pytest.raises(fl.FedloomError, match='positive lists "5", but column "grade" has "0"'):
        read(tmp_path, text, "grade", positive=5)


def test_several_labels_are_flags_or_quantities(tmp_path):
    text = "cough,age,fever,dose\nYes,30,0,1\nNo,40,1,2.5\nNo,50,1,0\n"
    flags = read(tmp_path, text, ["cough", "fever"], drop=["dose"])
    assert flags["all"]["y"].tolist() == [[1, 0], [0, 1], [0, 1]] and flags["all"]["y"].dtype == np.int64
    assert read(tmp_path, text, like=flags)["all"]["y"].tolist() == flags["all"]["y"].tolist()
    assert list(read(tmp_path, "age\n7\n8\n", None, like=flags)["all"]) == ["x"]
    sizes = read(tmp_path, text, ["dose", "age"], features=["fever"])
    assert sizes["all"]["y"].tolist() == [[1, 30], [2.5, 40], [0, 50]]
    with pytest.raises(fl.FedloomError, match='row 2, column "a": "red" is no number, yes or no'):
        read(tmp_path, "a,b,c\nred,1,2\nno,0,3\nno,0,4\n", ["a", "b"])


def turned(share):
    return [math.sin(2 * math.pi * share), math.cos(2 * math.pi * share)]


# A Wednesday evening, 30.75 days into a leap year, and 19,753.75 after 1970 began.
EVENING = [19_753.75 / 365.2425, *turned(30.75 / 366), *turned(2 / 7), *turned(0.75)]


@pytest.mark.parametrize(
    ("names", "first", "second"),
    [
        ("at", "2024-01-31 18:00:00", "2024-02-01 00:00:00"),
        ("at", "2024-01-31T18:00Z", "2024-02-01"),
        ("at", "31/01/2024 18:00", "01/02/2024"),
        ("at", "1/31/2024 6:00 PM", "2/1/2024 12:00 AM"),
        ("day,clock", "31.01.2024,18:00:00", "01.02.2024,00:00:00"),
        ("year,month,day,hour", "2024,1,31,18", "2024,2,1,0"),
    ],
)
def test_dates_as_people_write_them(tmp_path, names, first, second):
    parts = names.split(",")
    table = read(tmp_path, f"{names},v,sold\n{first},1,2\n{second},3,4\n", "sold", time=parts, dates=[parts])
    np.testing.assert_allclose(table["all"]["x"][0], [1, *EVENING], atol=1e-9)
    assert table["all"]["time"].tolist() == [datetime(2024, 1, 31, 18), datetime(2024, 2, 1)]
    # By itself, the second could be either month's.
    new = read(tmp_path, f"{names},v\n{second},3\n", None, like=json.loads(json.dumps(table.encoding)))
    np.testing.assert_array_equal(new["all"]["x"], table["all"]["x"][1:])


def test_dates_of_typed_tables_and_missing_ones(tmp_path):
    rows = [(datetime(2024, 1, 31, 18), 1), (None, 0), (datetime(2024, 1, 31, 18), 1)]
    book = openpyxl.Workbook()
    for row in [("at", "sold"), *rows]:
        book.active.append(row)
    book.save(tmp_path / "table.xlsx")
    frame = pa.table(dict(zip(("at", "sold"), zip(*rows, strict=True), strict=True)))
    for source in tmp_path / "table.xlsx", frame:
        with pytest.warns(fl.FedloomWarning, match=r'in "at" \(1\) are'):
            np.testing.assert_allclose(
                fl.from_table(source, "sold", dates=["at"])["all"]["x"], [EVENING] * 3, atol=1e-9
            )
    days = fl.from_table(pa.table({"on": [date(2024, 1, 31)], "sold": [1]}), "sold", dates=["on"], time="on")
    assert days["all"]["x"].shape == (1, 5)
    days.save(tmp_path / "store")
    assert fl.load(tmp_path / "store")["all"]["time"] == np.datetime64("2024-01-31")


def test_a_doubtful_date_is_named(tmp_path):
    text = "at,v,sold\n03/04/2024,1,2\n05/06/2024,3,4\n"
    with pytest.raises(fl.FedloomError, match=r'row 2, column "at".*date_format="%d/%m/%Y" or'):
        read(tmp_path, text, "sold", time="at")
    assert read(tmp_path, text, "sold", time="at", date_format="%m/%d/%Y")["all"]["time"][0] == np.datetime64(
        "2024-03-04"
    )
    with pytest.raises(fl.FedloomError, match=r'row 3, column "at": "2024-02-30" is no date'):
        read(tmp_path, "at,v,sold\n2024-02-01,1,2\n2024-02-30,3,4\n", "sold", dates=["at"])
    zones = read(
        tmp_path, "at,v,sold\n2024-10-27 02:30+02:00,1,2\n2024-10-27 02:15+01:00,3,4\n", "sold", time="at"
    )
    assert np.diff(zones["all"]["time"]) == np.timedelta64(45, "m")


def test_ids_for_embeddings_count_from_one(tmp_path):
    table = read(tmp_path, "user,film,stars\n007,b,1\n7,a,2\n007,,3\n", "stars", embed=["user", "film"])
    assert table.encoding["embed"] == {"user": ["007", "7"], "film": ["a", "b"]}
    assert [table["all"][name].tolist() for name in ("user", "film")] == [[1, 2, 1], [2, 1, 0]]
    with pytest.warns(fl.FedloomWarning, match='had no "c"'):
        new = read(tmp_path, "film,user\nc,7\nb,007\n", None, like=table)["all"]
    assert (new["user"].tolist(), new["film"].tolist(), new["x"].shape) == ([2, 1], [0, 2], (2, 0))


def test_rows_with_no_header_are_not_shifted_by_an_id(tmp_path):
    (tmp_path / "train.csv").write_text("1.5,7,0\n2.5,3,1\n0.5,6,1\n3.5,7,0\n")
    (tmp_path / "new.csv").write_text("1,1.5,7\n2,2.5,3\n")
    train = fl.from_table(tmp_path / "train.csv", -1, classes=[0, 1])
    assert len(fl.from_table(tmp_path / "train.csv", None, like=train)["all"]["x"]) == 4
    with pytest.raises(fl.FedloomError, match="where the training table had its labels"):
        fl.from_table(tmp_path / "new.csv", None, like=train)


def test_rows_that_lack_one_of_several_labels_can_be_left_out(tmp_path):
    (tmp_path / "t.csv").write_text("v,a,b\n0.5,1,0\n1.5,,1\n2.5,0,\n3.5,0,1\n")
    rows = fl.from_table(tmp_path / "t.csv", ["a", "b"], labels={"": None})["all"]
    assert rows["y"].tolist() == [[1, 0], [0, 1]]
