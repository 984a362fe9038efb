"""Windows, and splits by time."""

import numpy as np
import pyarrow as pa
import pytest

import fedloom as fl
from fedloom.data.overlap import overlap_in
from fedloom.experiments.data import Apart, split


def series(count=100, **columns):
    steps = np.arange(float(count))
    return fl.from_clients({"a": {"x": np.stack([steps, -steps], 1), "y": steps + 0.5} | columns})


def steps_in(rows):
    return {*rows["x"][..., 0].ravel(), *(rows["y"].ravel() - 0.5)}


def test_a_window_has_the_past_and_the_labels_that_follow_and_is_a_view():
    clients = series(9, site=np.arange(9) * 10)
    rows = clients.windows(3, 2, stride=2).peek("a")
    assert rows["x"][:, :, 0].tolist() == [[0, 1, 2], [2, 3, 4], [4, 5, 6]] and rows["site"].tolist() == [
        20,
        40,
        60,
    ]
    assert rows["y"].tolist() == [[3.5, 4.5], [5.5, 6.5], [7.5, 8.5]]
    assert np.shares_memory(rows["x"], clients.peek("a")["x"])
    assert clients.windows(8, 0)["a"]["y"].tolist() == [7.5, 8.5]
    assert clients.windows(2, past_labels=True)["a"]["x"][1].tolist() == [[1, -1, 1.5], [2, -2, 2.5]]
    assert clients.windows(9, past_labels=True)["a"]["x"].shape == (0, 9, 3)


def test_no_window_spans_a_hole_or_two_series_or_lacks_a_label():
    hours = np.datetime64("2024-01-01T00") + np.array([*range(6), *range(7, 13)])
    shuffled = series(12, time=hours).map(lambda rows: {name: column[::-1] for name, column in rows.items()})
    assert shuffled.windows(2)["a"]["x"][:, 0, 0].tolist() == [0, 1, 2, 3, 6, 7, 8, 9]
    assert len(shuffled.windows(2, regular=False)["a"]["x"]) == 10
    with pytest.raises(fl.FedloomError, match=r"5 of 7 windows span a hole.*regular=False"):
        shuffled.windows(5)["a"]

    two = series(8, time=np.arange(8) // 2, shop=np.arange(8) % 2)
    assert two.windows(3, group="shop")["a"]["x"][..., 0].tolist() == [[0, 2, 4], [1, 3, 5]]
    with pytest.raises(fl.FedloomError, match="group="):
        two.windows(3)["a"]
    gappy = series(6, y=np.array([0, 1, 2, np.nan, 4, 5]))
    assert gappy.windows(1, 2)["a"]["y"].tolist() == [[1, 2], [4, 5]]


@pytest.mark.parametrize("spell", [float, str, lambda day: str(np.datetime64("2023-12-25") + day)])
def test_the_latest_rows_are_held_out_after_a_gap(spell):
    days = np.random.default_rng(0).permutation(100)
    clients = series(when=np.array([spell(day) for day in days]), day=days)
    train, test = clients.split_examples(0.2, order="when", gap=30)
    assert (train["a"]["day"].tolist(), test["a"]["day"].tolist()) == (list(range(50)), list(range(80, 100)))


def test_rows_of_one_time_stay_together_and_bad_splits_are_refused():
    assert series(time=np.arange(100) // 30).split_examples(0.2, order="time")[1].sizes() == {"a": 10}
    table = fl.from_table(pa.table({"Time": [3, 1, 2], "y": [0, 1, 0]}), "y")
    for make, words in (
        (lambda: series().windows(5).map(dict).split_examples(0.2), "These windows overlap"),
        (lambda: series().split_examples(0.2, order="time", gap=80)[0]["a"], "leaves it none"),
        (lambda: series(time=np.zeros(100)).split_examples(0.2, order="time")[0]["a"], "none is the latest"),
        (lambda: series(d=np.array(["1/2/2020"] * 100)).split_examples(0.2, order="d")[0]["a"], "time="),
        (lambda: table.split_examples(0.4, order="time"), "is a part of x"),
    ):
        with pytest.raises(fl.FedloomError, match=words):
            make()


@pytest.mark.parametrize(("gap", "trained"), [(0, 64), (30, 43)])
def test_windows_on_two_sides_share_no_row(gap, trained):
    train, test = series().windows(7, 3).cache().map(dict).split_examples(0.2, order="time", gap=gap)
    assert (train.sizes(), test.sizes()) == ({"a": trained}, {"a": 18})
    assert max(steps_in(train["a"])) < min(steps_in(test["a"])) and max(steps_in(test["a"])) == 99


@pytest.mark.filterwarnings("ignore:Missing values")
def test_gaps_in_windows_get_the_mean_of_the_earlier_rows():
    table = fl.from_table(pa.table({"v": [None, *[1.0] * 14, *[100.0] * 5], "y": np.arange(20) + 0.5}), "y")
    windows = table.windows(2, past_labels=True)
    assert windows.split_examples(0.2, order="time")[0]["all"]["x"][0, 0, 0] == 1
    assert split(windows, 0.2, None, None, 0, None).task.rows["all"]["x"][0, 0, 0] == 1


@pytest.mark.parametrize("stride", [1, 3])
@pytest.mark.parametrize("elsewhere", [False, True], ids=["by windows", "cut elsewhere"])
def test_an_experiment_splits_overlapping_windows_by_time(stride, elsewhere):
    windows = series(400).windows(8, 3, stride=stride)
    cut = split(windows.pooled() if elsewhere else windows, 0.2, 0.1, None, 0, None)
    train, validation, test = map(steps_in, (cut.task.rows.pooled(), cut.validation, cut.test))
    assert max(train) < min(validation) and max(validation) < min(test) and len(train) > 230


def test_an_experiment_keeps_a_group_on_one_side():
    cut = split(series(patient=np.arange(100) % 20), 0.2, 0.2, None, 0, None, apart=Apart("patient"))
    sides = [set(rows["patient"]) for rows in (cut.task.rows.pooled(), cut.validation, cut.test)]
    assert list(map(len, sides)) == [12, 4, 4] and len(set.union(*sides)) == 20


def test_images_tables_and_separate_sequences_are_no_windows():
    pictures, rng = fl.datasets.fashion_mnist_sample()[0]["x"][:200], np.random.default_rng(0)
    for x in (
        pictures,
        pictures.reshape(200, -1),
        np.eye(50),
        rng.integers(0, 2, (200, 6)),
        np.zeros((9, 4, 2)),
    ):
        assert overlap_in({"x": x}) == 0


def test_saved_or_pooled_windows_share_no_row_whatever_order_is_stated():
    steps = np.arange(200.0)
    parts = {
        name: {"x": (steps + at)[:, None], "y": steps + at + 0.5, "time": steps}
        for name, at in [("a", 0), ("b", 1000)]
    }
    windows = fl.from_clients(parts).windows(8, 2)
    for cut in fl.from_clients(dict(windows.items())), windows.pooled():
        for apart in Apart(), Apart(order="time"):
            found = split(cut, 0.2, 0.2, None, 0, None, apart=apart)
            sides = [found.task.rows, found.validation, found.test]
            used = [steps_in(each.pooled() if isinstance(each, fl.Federation) else each) for each in sides]
            assert sum(map(len, used)) == len(set().union(*used)) > 390


def test_with_no_times_each_series_gives_up_its_own_latest_rows():
    train, test = (
        series(20, shop=np.arange(20) // 10).windows(2, group="shop").split_examples(0.25, order="time")
    )
    assert test["a"]["y"].ravel().tolist() == [8.5, 9.5, 18.5, 19.5]
    assert not steps_in(train["a"]) & steps_in(test["a"])


def test_with_no_times_rows_that_were_shuffled_or_dropped_make_no_windows():
    table = pa.table({"load": np.arange(30.0) % 7, "v": [None, *np.arange(29) + 0.5]})
    dropped = fl.from_table(table, "v", labels={"": None})
    shuffled = fl.from_table(table.slice(1), "v", partition=fl.partition.IID(2))
    for clients in dropped, shuffled, series().split_examples(0.2)[0]:
        with pytest.raises(fl.FedloomError, match="shuffled or some left out"):
            clients.windows(3).pooled()
    assert len(dropped.windows(3, regular=False).pooled()["x"]) == 26


DAYS = np.datetime64("2023-12-30") + np.arange(40)


@pytest.mark.parametrize(
    ("forms", "format"),
    [
        ({"at": "%Y%m%d"}, None),
        ({"at": "%Y%m%d%H"}, None),
        ({"date": "%Y-%m-%d", "hour": "%H"}, None),
        ({"day": "%d", "month": "%m", "year": "%y"}, "%d %m %y"),
    ],
)
def test_a_time_and_a_value_are_a_series_however_the_date_is_written(forms, format):
    columns = {name: [f"{day:{form}}" for day in DAYS.tolist()] for name, form in forms.items()}
    clients = fl.from_table(
        pa.table(columns | {"v": np.arange(40) + 0.5}), "v", time=list(forms), date_format=format
    )
    assert np.array_equal(clients["all"]["time"], DAYS)
    assert clients.windows(4, past_labels=True)["all"]["x"].shape == (36, 4, 1)


@pytest.mark.parametrize("parts", [["year", "week"], ["year", "quarter"], ["day", "month", "year"]])
def test_parts_of_a_date_are_not_taken_for_others(parts):
    table = pa.table(
        {name: [2024 if name == parts[0] == "year" else 3] * 2 for name in parts} | {"v": [0.5, 1.5]}
    )
    with pytest.raises(fl.FedloomError, match="stands where a date's"):
        fl.from_table(table, "v", time=parts)


def test_new_rows_may_have_their_dates_in_another_form():
    def table(form):
        return pa.table({"at": [f"{day:{form}}" for day in DAYS.tolist()], "v": np.arange(40) + 0.5})

    train = fl.from_table(table("%d/%m/%Y"), "v", dates=["at"])
    for form in "%Y-%m-%d", "%d %b %Y", "%m/%d/%Y":
        assert np.array_equal(fl.from_table(table(form), like=train)["all"]["x"], train["all"]["x"])
