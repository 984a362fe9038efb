"""How columns become x and y, alike on every client and on new rows."""

import json

import numpy as np
import pandas as pd
import pytest

import fedloom as fl


@pytest.fixture
def train(write):
    path = write("site,age,colour,sick\na,10,red,yes\nb,?,blue,no\na,40,,no\n", "train.csv")
    with pytest.warns(fl.FedloomWarning, match=r'"age" \(1\)'):
        return fl.from_table(path, label="sick", client="site")


def test_gaps_take_the_mean_over_all_clients_or_no_category(train):
    assert train["a"]["x"].tolist() == [[10, 0, 1], [40, 0, 0]]
    assert train["b"]["x"].tolist() == [[25, 1, 0]]
    assert (train["a"]["x"].dtype, train["a"]["y"].dtype) == (np.float64, np.int64)


def test_like_uses_the_training_codes_and_mean_even_after_saving(train, write, tmp_path):
    assert json.loads(json.dumps(train.encoding, allow_nan=False)) == train.encoding
    train.select(["a"]).save(tmp_path / "saved")
    path = write("SICK,note,colour,age\nyes,x,red,\nyes,y,green,1000\n")
    with pytest.warns(fl.FedloomWarning) as caught:
        test = fl.from_table(path, like=fl.load(tmp_path / "saved"))
    assert test["all"]["x"].tolist() == [[25, 0, 1], [1000, 0, 0]]
    assert test["all"]["y"].tolist() == [1, 1]
    assert test.classes == ("no", "yes")
    assert any('row 3, column "colour"' in str(w.message) and '"green"' in str(w.message) for w in caught)


def test_new_rows_keep_their_order(train, write):
    new = fl.from_table(write("site,age,colour\nb,3,red\na,2,blue\nb,1,red\n"), label=None, like=train)
    assert {name: column.tolist() for name, column in new.pooled().items()} == {
        "x": [[3, 0, 1], [2, 1, 0], [1, 0, 1]]
    }


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("age,colour,sick\n1,red,maybe\n", {}, 'row 2, column "sick": "maybe" is new'),
        ("age,colour,sick\nold,red,no\n", {}, '"old" is not a plain number'),
        ("age,sick\n1,no\n", {}, 'no column "colour"'),
        ("age,colour,sick\n1,red,no\n", {"features": ["age"]}, "Leave features= out"),
        ("age,colour,sick\n1,red,no\n", {"fill": 0}, "fill= differs"),
        ("age,colour,sick\n1,red,no\n", {"classes": ["yes", "no"]}, "classes= differs"),
    ],
)
def test_what_does_not_fit_the_training_table(train, write, text, options, message):
    with pytest.raises(fl.FedloomError, match=message):
        fl.from_table(write(text), like=train, **options)


def test_new_rows_with_no_header_may_lack_the_label(write):
    train = fl.from_table(write("cat,1.5,7\ndog,2.5,9\n"), label=0)
    for text in ("4.5,8\n", "dog,4.5,8\n"):
        assert fl.from_table(write(text), label=None, like=train)["all"]["x"].tolist() == [[4.5, 8]]
    with pytest.raises(fl.FedloomError, match="4 columns, but the training table has 3"):
        fl.from_table(write("dog,4.5,8,1\n"), like=train)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("fill", [-1, np.nan])
def test_fill(write, fill):
    train = fl.from_table(write("a,y\n1,0\nNA,1\n"), label="y", fill=fill)
    np.testing.assert_array_equal(train["all"]["x"], [[1], [fill]])
    np.testing.assert_array_equal(fl.from_table(write("a,y\n,0\n"), like=train)["all"]["x"], [[fill]])


@pytest.mark.parametrize(
    ("labels", "options", "expected", "classes"),
    [
        ("2 1 2", {}, np.array([2, 1, 2]), None),
        ("2.0 1.0 2.0", {}, np.array([2, 1, 2]), None),
        ("0.5 1 2", {}, np.array([0.5, 1, 2]), None),
        ("TRUE false True", {}, np.array([1, 0, 1]), None),
        ("10 -1 2", {"categorical": "y"}, np.array([2, 0, 1]), ("-1", "2", "10")),
        ("none mild none", {}, np.array([1, 0, 1]), ("mild", "none")),
        ("NA EU NA", {"classes": ["NA", "AS", "EU"]}, np.array([0, 2, 0]), ("NA", "AS", "EU")),
    ],
)
def test_labels(write, labels, options, expected, classes):
    clients = fl.from_table(
        write("a,y\n" + "".join(f"5,{y}\n" for y in labels.split())), label="y", **options
    )
    np.testing.assert_array_equal(clients["all"]["y"], expected, strict=True)
    assert clients.classes == classes


def test_one_file_a_client_shares_codes(write, tmp_path):
    write("kind,size,y\n1.0,2,cat\n3.0,4,cat\n", "north.csv")
    write("Y;Size;Kind\ndog;0,5;3\ndog;1;12\n", "south.csv")
    write("kind,size,y\n", "west.csv")
    clients = fl.from_table(tmp_path, label="y", categorical=["kind"])
    assert dict(clients.sizes()) == {"north": 2, "south": 2, "west": 0}
    assert clients["north"]["x"].tolist() == [[1, 0, 0, 2], [0, 1, 0, 4]]
    assert clients["south"]["x"].tolist() == [[0, 1, 0, 0.5], [0, 0, 1, 1]]
    assert clients["south"]["y"].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("text", "message"),
    [("a,b,c,y\n1,2,3,0\n", 'has "c"'), ("a,y\n1,0\n", 'no column "b"'), ("a,b,y\n1,low,0\n", '"low"')],
)
def test_a_client_whose_columns_differ_is_named(write, tmp_path, text, message):
    write("a,b,y\n1,2,0\n", "north.csv")
    write(text, "south.csv")
    with pytest.raises(fl.FedloomError, match=f"south.csv.*{message}"):
        fl.from_table(tmp_path, label="y")


def test_ids_do_not_pass_for_features():
    table = pd.DataFrame({"name": [f"p{i}" for i in range(30)], "a": 1.5, "y": 0})
    with pytest.raises(fl.FedloomError, match='"name" has 30 values in 30 rows'):
        fl.from_table(table, label="y")
    assert fl.from_table(table, label="y", categorical=["name"])["all"]["x"].shape == (30, 31)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("row", range(1, 31)),
        ("patient_nbr", range(7, 217, 7)),
        ("PatientId", range(900, 0, -30)),
        ("user_id", [f"u{i}" for i in range(30)]),
    ],
)
def test_an_id_is_a_feature_only_if_it_is_listed(name, values):
    table = pd.DataFrame({name: values, "a": 1.5, "ward_id": [1, 2, 3] * 10, "y": 0})
    with pytest.warns(fl.FedloomWarning, match=f'Left out "{name}"'):
        assert fl.from_table(table, label="y")["all"]["x"][:2].tolist() == [[1.5, 1], [1.5, 2]]
    assert fl.from_table(table, "y", features=[name], categorical=[name])["all"]["x"].shape == (30, 30)


def test_ids_that_start_again_in_each_file_or_have_no_name(write):
    rows = "".join(f"{i},{i % 7},{i % 2}\n" for i in range(1, 31))
    for header in "id,a,y\n", "":
        with pytest.warns(fl.FedloomWarning, match="Left out"):
            clients = fl.from_table([write(header + rows, name) for name in ("a.csv", "b.csv")], label=-1)
        assert clients["b"]["x"].tolist() == [[i % 7] for i in range(1, 31)]


def test_a_count_of_rows_that_are_sorted_by_label_is_refused():
    table = pd.DataFrame({"day": range(30), "a": 1.5, "y": np.arange(30) // 10})
    with pytest.raises(fl.FedloomError, match=r'"day" counts the rows.*drop='):
        fl.from_table(table, label="y")
    assert fl.from_table(table.assign(y=[0, 1] * 15), label="y")["all"]["x"].shape == (30, 2)


def test_dates_are_not_categories(write):
    text = "day,y\n2024-01-02,0\n2024-01-03,1\n"
    for source in (write(text), pd.read_csv(write(text), parse_dates=["day"])):
        with pytest.raises(fl.FedloomError, match='column "day"'):
            fl.from_table(source, label="y")


def test_partition_and_feature_order():
    table = pd.DataFrame(
        {"a": [1, 2, 3, 4], "b": [5, 6, 7, 8], "site": [7.0, 8.0, 7.0, 8.0], "y": [0, 1, 1, 0]}
    )
    halves = fl.from_table(table, "y", features=["b", "a"], partition=fl.partition.Contiguous(2))
    assert halves["1"]["x"].tolist() == [[7, 3], [8, 4]]
    assert fl.from_table(table, "y", partition=fl.partition.ByColumn("site"))["7"]["x"].tolist() == [
        [1, 5],
        [3, 7],
    ]
    halves["0"]["y"][:] = 9
    assert table["y"].tolist() == [0, 1, 1, 0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "label="),
        ({"label": [["y"]]}, "name or its position"),
        ({"label": 5}, "none at position 5"),
        ({"label": 0}, "one column's position and another's name"),
        ({"label": "y", "features": ["y", "a"]}, "among features"),
        ({"label": "y", "client": "y"}, "both column"),
        ({"label": "y", "client": "a", "partition": fl.partition.IID(1)}, "only one"),
        ({"label": "y", "like": {}}, "like must be"),
        ({"label": "y", "fill": "median"}, "fill must be"),
        ({"label": "y", "header": 0}, "header must be"),
    ],
)
def test_bad_settings(options, message):
    with pytest.raises(fl.FedloomError, match=message):
        fl.from_table(pd.DataFrame({"y": [0, 1], "0": [3, 4], "a": [1, 2]}), **options)


def test_credit_cards(real_data):
    path = real_data / "creditcard" / "creditcard_small.csv"
    rows = fl.from_table(path, label="Class")["all"]
    np.testing.assert_array_equal(rows["x"], np.loadtxt(path, delimiter=",", skiprows=1)[:, :-1])
    assert np.bincount(rows["y"]).tolist() == [5000, 492]


def test_heart_disease(real_data):
    folder = real_data / "heart_disease"
    raw = np.concatenate([np.genfromtxt(path, delimiter=",") for path in sorted(folder.iterdir())])
    with pytest.warns(fl.FedloomWarning, match="Missing values"):
        clients = fl.from_table(folder, label=-1)
    assert list(clients.sizes().values()) == [303, 294, 123, 200]
    filled = np.where(np.isnan(raw), np.nanmean(raw, axis=0), raw)
    np.testing.assert_allclose(clients.pooled()["x"], filled[:, :-1])
    np.testing.assert_array_equal(np.column_stack(list(fl.from_files(folder).pooled().values())), raw)
    # Cleveland writes the chest pain's type as 1.0 to 4.0, and the others as 1 to 4.
    pain = fl.from_table(folder, label=-1, features=[2], categorical=[2]).pooled()["x"]
    np.testing.assert_array_equal(pain, raw[:, [2]] == [1, 2, 3, 4])


def test_the_warning_points_at_the_caller(write):
    with pytest.warns(fl.FedloomWarning, match="training rows' mean") as caught:
        fl.from_table(write("age,colour,sick\n?,red,no\n1,red,no\n"), label="sick")
    assert caught[0].filename == __file__


def test_new_rows_with_no_labels_are_told_to_say_so(train, write):
    with pytest.raises(fl.FedloomError, match=r'no column "sick".*label=None'):
        fl.from_table(write("age,colour\n1,red\n"), like=train)


def test_a_separator_at_the_end_of_new_rows_does_not_shift_their_features(write):
    label_last, label_first = (fl.from_table(write("1,5,0\n0,7,1\n"), label=label) for label in (-1, 0))
    assert fl.from_table(write("8,9,\n"), label=None, like=label_last)["all"]["x"].tolist() == [[8, 9]]
    assert fl.from_table(write("1,8,9,\n"), like=label_first)["all"]["x"].tolist() == [[8, 9]]
    with pytest.raises(fl.FedloomError, match=r"empty last column.*header="):
        fl.from_table(write("8,9,\n"), label=None, like=label_first)


def test_a_set_of_features_has_one_order():
    table = pd.DataFrame([range(9)], columns=list("abcdefghy"))
    assert fl.from_table(table, "y", features=set("hgfedcba"))["all"]["x"].tolist() == [list(range(8))]


def test_classes_may_be_listed_as_floats(write):
    clients = fl.from_table(write("a,y\n5,2\n6,1\n"), "y", classes=np.array([1.0, 2.0]))
    assert (clients["all"]["y"].tolist(), clients.classes) == ([1, 0], ("1", "2"))


def test_a_kept_column_groups_a_split(write):
    path = write("site,Patient,age,y\na,007,1,0\na,7,2,1\nb,007,3,0\nb,7,4,1\n")
    clients = fl.from_table(path, "y", "site", keep=["patient"])
    assert (clients["b"]["x"].tolist(), clients["b"]["patient"].tolist()) == ([[3], [4]], ["007", "7"])
    sides = clients.split_examples(0.5, group="patient")
    assert sorted(side.pooled()["x"].tolist() for side in sides) == [[[1], [3]], [[2], [4]]]
    with pytest.raises(fl.FedloomError, match="name is taken"):
        fl.from_table(path, "age", keep="y")


def test_drop_leaves_columns_out_here_and_with_like(write):
    path = write("when,a,b,y\n2020-01-01,1,2,0\n2020-01-02,3,4,1\n")
    with pytest.raises(fl.FedloomError, match="drop="):
        fl.from_table(path, label="y")
    train = fl.from_table(path, label="y", drop=["When", -2])
    assert train["all"]["x"].tolist() == [[1], [3]]
    new = write("a,y\n5,0\n", "new.csv")
    assert fl.from_table(new, like=train, drop="when")["all"]["x"].tolist() == [[5]]
    for options, message in [
        ({"drop": "A", "like": train}, 'with the feature "A"'),
        ({"drop": "when", "features": "a"}, "only one of them"),
        ({"drop": "whenn"}, 'no column "whenn".*Did you mean "when"'),
    ]:
        with pytest.raises(fl.FedloomError, match=message):
            fl.from_table(path, label="y", **options)
