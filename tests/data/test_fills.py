"""A table's gaps are filled from the training rows alone."""

import math

import numpy as np
import pyarrow as pa
import pytest

import fedloom as fl
from fedloom.data.encodings import as_trained
from fedloom.data.fills import means_of
from fedloom.experiments.data import split

pytestmark = pytest.mark.filterwarnings("ignore:Missing values")

DOSES = np.where(np.arange(40) % 4, np.arange(40.0) ** 2, np.nan)


def read(**options):
    rows = np.arange(40)
    table = pa.table({"site": rows // 10, "row": rows, "dose": DOSES, "y": rows % 3 == 0})
    return fl.from_table(table, "y", "site", keep="row", **options)


def rows_of(data):
    examples = data.pooled() if isinstance(data, fl.Federation) else data
    return examples["row"].astype(int), examples["x"][:, 0]


def assert_filled_from(basis, *parts):
    mean = np.nanmean(DOSES[rows_of(basis)[0]])
    for rows, doses in map(rows_of, parts):
        np.testing.assert_allclose(doses, np.nan_to_num(DOSES[rows], nan=mean))
    return mean


def test_an_experiment_fills_every_part_from_its_training_rows():
    cut = split(read(), 0.2, 0.1, 0.2, 0, None)
    train = cut.partitioned(fl.partition.IID(3))
    mean = assert_filled_from(train, train, cut.test, cut.validation, cut.pool_rows)
    assert train.encoding["features"][0]["fill"] == pytest.approx(mean)


def test_a_private_experiment_fills_from_the_pool():
    cut = split(read(), 0.2, None, 0.3, 0, None, private=True)
    mean = assert_filled_from(cut.pool_rows, cut.task.rows, cut.test, cut.pool_rows)
    assert cut.task.rows.encoding["features"][0]["fill"] == pytest.approx(mean)


def test_a_private_experiment_with_no_pool_leaves_the_gaps():
    train = read().map(lambda rows: rows | {"y": rows["y"] > 0})
    cut = split(train, read(like=train), None, None, 0, None, private=True)
    for part in cut.task.rows, cut.test:
        np.testing.assert_array_equal(rows_of(part)[1], DOSES)
        assert part.encoding["features"] == [{"name": "dose", "fill": None}]


@pytest.mark.parametrize("private", [False, True])
def test_a_constant_stays(private):
    train = split(read(fill=-1), 0.2, None, 0.2, 0, None, private=private).task.rows
    rows, doses = rows_of(train)
    np.testing.assert_array_equal(doses, np.nan_to_num(DOSES[rows], nan=-1))
    assert train.encoding["features"][0]["fill"] == -1


@pytest.mark.parametrize(
    "view",
    [
        lambda clients: clients,
        lambda clients: clients.select(["3", "0"]).cache(),
        lambda clients: clients.split_examples(0.2, seed=1)[0],
        lambda clients: clients.map(lambda rows: rows | {"y": rows["y"] > 0}),
        lambda clients: clients.map(lambda rows: {name: column[:0:-1] for name, column in rows.items()}),
    ],
)
@pytest.mark.parametrize("group", [None, "row"])
def test_both_sides_of_a_split_get_the_training_side_s_mean(view, group):
    train, test = view(read()).split_examples(0.3, group=group)
    assert_filled_from(train, train, test, *test.split_examples(0.5), test.select(["0"]))


def test_like_a_training_side_uses_its_mean():
    train, _ = read().map(lambda rows: rows | {"y": rows["y"] > 0}).split_examples(0.3)
    assert_filled_from(train, read(like=train))


def test_a_cohort_has_its_own_mean_and_is_scored_with_the_training_cohort_s():
    clients = read()
    train, test = clients.split_clients([2, 2])
    for cohort in train, test, clients.sample(1), clients.map(dict).filter(lambda rows: "0" in rows["row"]):
        assert_filled_from(cohort, cohort)
    assert_filled_from(train, as_trained(test, train))


def test_a_saved_table_is_split_as_it_was_before(tmp_path):
    read().save(tmp_path / "saved")
    saved = fl.load(tmp_path / "saved")
    # A reader of version 1 would hand out the NaN.
    assert '"version": 2' in (tmp_path / "saved" / "manifest.json").read_text()[:60]
    assert_filled_from(saved, saved)
    train, test = saved.split_examples(0.3)
    assert_filled_from(train, train, test)


def test_a_map_that_rescales_is_filled_from_the_training_side():
    train, test = read().map(lambda rows: rows | {"x": np.sqrt(rows["x"])}).split_examples(0.3)
    mean = np.nanmean(np.sqrt(DOSES[rows_of(train)[0]]))
    for rows, doses in map(rows_of, (train, test)):
        np.testing.assert_allclose(doses, np.nan_to_num(np.sqrt(DOSES[rows]), nan=mean))


@pytest.mark.parametrize("change", [lambda x: x - x.mean(), lambda x: x > 100])
def test_a_map_that_uses_the_means_is_not_split(change):
    with pytest.raises(fl.FedloomError, match="Split before map"):
        read().map(lambda rows: rows | {"x": change(rows["x"])}).split_examples(0.3)


def test_a_constant_with_gaps_stays_constant():
    table = fl.from_table(pa.table({"a": [0.1, None, 0.1] * 333}), label=None)
    for rows in table, table.split_examples(0.1)[0]:
        assert set(rows.pooled()["x"].flat) == {0.1}


def test_clients_that_are_held_out_after_augmentation():
    train, _ = fl.augment.apply(read(), [fl.augment.Oversample()]).split_clients([3, 1])
    mean = np.nanmean([DOSES[10 * int(site) :][:10] for site in train])
    rows = train.pooled()
    gaps = np.isnan(DOSES[rows["row"].astype(int)])
    np.testing.assert_allclose(rows["x"][gaps, 0], mean)


@pytest.mark.parametrize("scale", [1e-9, 1.0, 1e290])
def test_a_fill_is_the_exact_sum_over_the_count(scale):
    x = scale * np.random.default_rng(0).lognormal(size=(700, 20))
    x[::7] = np.nan
    expected = [math.fsum(column[~np.isnan(column)]) / 600 for column in x.T]
    assert means_of(fl.from_clients({"a": {"x": x[:99]}, "b": {"x": x[99:]}}).source).tolist() == expected
