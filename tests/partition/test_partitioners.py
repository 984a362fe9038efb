import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import fedloom as fl
from fedloom.errors import DataError, SettingError
from fedloom.partition import IID, ByColumn, Classes, Contiguous, Dirichlet, Like, Shards, Sizes

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)
labels = st.lists(st.integers(0, 6), min_size=12, max_size=120).map(np.array)
seeds = st.integers(0, 2**40)
alphas = st.floats(0, exclude_min=True, allow_infinity=False) | st.floats(1e-3, 10)
BALANCED = np.arange(6000) % 10


def counts(partitioner, y=BALANCED, seed=0):
    """A table of clients by classes, of a partition in which every row must come exactly once."""
    parts = list(partitioner.split({"y": y}, seed).values())
    assert sorted(np.concatenate(parts).tolist()) == list(range(len(y)))
    return np.array([np.bincount(y[rows], minlength=y.max() + 1) for rows in parts])


@pytest.mark.slow
@seeded
@given(labels, st.integers(1, 12), alphas, seeds)
def test_even_partitioners_give_even_sizes(y, clients, alpha, seed):
    for partitioner in IID(clients), Contiguous(clients), Dirichlet(clients, alpha, equal_sizes=True):
        sizes = counts(partitioner, y, seed).sum(axis=1)
        assert len(sizes) == clients and np.ptp(sizes) <= 1


@pytest.mark.slow
@seeded
@given(labels, st.integers(1, 12), alphas, st.floats(0, 1), seeds)
@pytest.mark.filterwarnings("error")
def test_dirichlet_meets_any_possible_minimum_at_any_alpha(y, clients, alpha, tightness, seed):
    least = round(tightness * (len(y) // clients))
    sizes = counts(Dirichlet(clients, alpha, min_size=least), y, seed).sum(axis=1)
    assert len(sizes) == clients and sizes.min() >= least


@pytest.mark.slow
@seeded
@given(labels, st.integers(1, 12), st.integers(1, 4), seeds)
def test_classes_gives_exactly_so_many_whenever_that_is_possible(y, clients, each, seed):
    sizes = np.unique(y, return_counts=True)[1]
    assume(len(sizes) <= clients * each <= np.minimum(sizes, clients).sum())
    table = counts(Classes(clients, each), y, seed)
    assert np.count_nonzero(table, axis=1).tolist() == [each] * clients
    assert all(np.ptp(column[column > 0]) <= 1 for column in table.T if column.any())


@pytest.mark.slow
@seeded
@given(labels, st.integers(1, 4), st.integers(1, 3), st.lists(st.floats(1e-3, 1e3), min_size=1), seeds)
def test_the_other_partitioners_give_every_row_once(y, clients, each, shares, seed):
    assert np.ptp(counts(Shards(clients, each), y, seed).sum(axis=1)) <= each
    exact = np.array(shares) / sum(shares) * len(y)
    assert np.abs(counts(Sizes(shares), y, seed).sum(axis=1) - exact).max() < 1
    assert np.count_nonzero(counts(ByColumn("y"), y)) == len(set(y))
    train = fl.from_arrays({"y": y}, Dirichlet(clients, 0.3), seed)
    np.testing.assert_array_equal(counts(Like(train), y, seed), counts(Dirichlet(clients, 0.3), y, seed))


@pytest.mark.slow
@pytest.mark.parametrize("alpha", [0.01, 0.1, 1, 10])
def test_dirichlet_shares_have_the_distributions_second_moment(alpha):
    shares = counts(Dirichlet(5, alpha, min_size=0), np.arange(200_000) % 1000) / 200
    assert np.sum(shares**2, axis=0).mean() == pytest.approx((alpha + 1) / (5 * alpha + 1), rel=0.04)


@pytest.mark.slow
@pytest.mark.parametrize("alpha", [0.01, 0.1, 1, 1e6])
def test_equal_sized_clients_have_the_distributions_second_moment(alpha):
    shares = counts(Dirichlet(1000, alpha, equal_sizes=True), np.arange(100_000) % 10) / 100
    moment = (alpha + 1) / (10 * alpha + 1)
    assert np.sum(shares**2, axis=1).mean() == pytest.approx(moment + (1 - moment) / 100, rel=0.05)


def test_topping_up_keeps_a_tiny_alpha_skewed():
    held = np.count_nonzero(counts(Dirichlet(100, 1e-9, min_size=20)), axis=1)
    assert held.max() <= 2 and np.median(held) == 1


def test_shards_are_mcmahans():
    table = counts(Shards(100, 2))
    assert set(table.ravel()) == {0, 30, 60} and set(table.sum(axis=1)) == {60}


def test_rows_are_shuffled_except_by_contiguous():
    y = np.sort(BALANCED)
    assert counts(IID(4), y).min() > 100
    assert counts(Sizes([1000, 0, 5000]), y).sum(axis=1).tolist() == [1000, 0, 5000]
    assert np.any(np.diff(y[Dirichlet(2, 10).split({"y": y}, 0)["0"]]) < 0)
    parts = Contiguous(3).split({"y": y[:7]}, 5)
    assert {key: rows.tolist() for key, rows in parts.items()} == {"0": [0, 1, 2], "1": [3, 4], "2": [5, 6]}


BY_LABEL = [
    lambda **named: Dirichlet(7, 0.5, **named),
    lambda **named: Dirichlet(7, 0.5, equal_sizes=True, **named),
    lambda **named: Shards(7, 2, **named),
    lambda **named: Classes(7, 2, **named),
]


@pytest.mark.parametrize("make", BY_LABEL)
def test_the_seed_decides_and_the_spelling_of_labels_does_not(make):
    y = BALANCED[:200]
    expected = make().split({"y": y}, 1)
    text = np.array(list("abcdefghij"))[y]
    for spelled in y[:, None], np.eye(10)[y], np.eye(10)[y] * 0.9 + 0.01, y / 2, text, text.astype(object):
        np.testing.assert_equal(make(label="kind").split({"kind": spelled}, 1), expected)
    assert make().split({"y": y}, 2)["0"].tolist() != expected["0"].tolist()


@pytest.mark.parametrize("make", BY_LABEL)
@pytest.mark.parametrize(
    ("examples", "message"),
    [
        ({"label": BALANCED}, 'no column "y". Set label to one of "label"'),
        ({"y": np.full((50, 3), 7)}, "not one-hot"),
        ({"y": [0, np.nan] * 20}, "missing values"),
        ({"y": ["a", None] * 20}, "none missing"),
        ({"y": [np.nan, "a"] * 20}, "none missing"),
    ],
)
def test_labels_that_are_not_classes_are_refused(make, examples, message):
    with pytest.raises(DataError, match=message):
        fl.from_arrays(examples, make())


def test_like_gives_a_test_set_the_training_sets_proportions():
    train = fl.from_arrays({"y": BALANCED}, Dirichlet(20, 0.2)).sample(20)
    test = fl.from_arrays({"y": np.eye(11)[np.arange(1100) % 11]}, Like(train))
    assert test.client_ids == train.client_ids
    had, got = train.describe().counts, test.describe().counts
    assert np.abs(got[:, :10] - had / 6).max() < 1
    assert np.abs(got[:, 10] - had.sum(axis=1) / 60).max() < 3
    with pytest.raises(DataError, match="same way"):
        fl.from_arrays({"y": ["0", "1"]}, Like(train))


def test_like_gives_an_empty_client_no_rows():
    given = {"none": {}, "a": {"y": [0, 0]}, "b": {"y": [1]}}
    parts = Like(fl.from_function(given, given.get)).split({"y": np.array([1, 0])})
    assert {key: rows.tolist() for key, rows in parts.items()} == {"none": [], "a": [1], "b": [0]}


@pytest.mark.parametrize(
    ("column", "ids"),
    [
        (["NA", "007", "NA", "7"], ["NA", "007", "7"]),
        ([b"b", b"a", b"b", b"c"], ["b", "a", "c"]),
        ([[10.0], [2.0], [10.0], [3.0]], ["10", "2", "3"]),
        (np.array(["2021", "2020", "2021", "2022"], "datetime64"), ["2021", "2020", "2022"]),
    ],
)
def test_by_column_keeps_ids_and_order(column, ids):
    clients = fl.from_arrays({"who": column, "x": np.arange(4)}, ByColumn("who"))
    assert clients.client_ids == ids
    assert clients[ids[0]]["x"].tolist() == [0, 2]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: IID(0), "num_clients"),
        (lambda: IID(2.5), "num_clients"),
        (lambda: IID(101), "needs at least 101 rows, but the data has 100"),
        (lambda: Dirichlet(5, 0), "alpha"),
        (lambda: Dirichlet(5, np.nan), "alpha"),
        (lambda: Dirichlet(5, 1, min_size=21), "needs at least 105 rows"),
        (lambda: Shards(51, 2), "needs at least 102 rows"),
        (lambda: Classes(3, 3), "room for 9 classes, but the data has 10"),
        (lambda: Classes(3, 11), "Lower classes_per_client"),
        (lambda: Sizes([50, 40]), "adds up to 90, but the data has 100"),
        (lambda: Sizes([0.0]), "above 0"),
        (lambda: IID, "must be a partitioner"),
        (lambda: "iid", "must be a partitioner"),
    ],
)
def test_a_partition_that_cannot_be_made_is_refused(make, message):
    with pytest.raises(SettingError, match=message):
        fl.from_arrays({"y": BALANCED[:100]}, make())


def test_a_partitioner_of_the_users_own():
    class Fixed:
        def __init__(self, rows):
            self.rows = rows

        def split(self, examples, seed):
            return {1: self.rows, "none": []}

    assert fl.from_arrays({"x": [5, 6, 7]}, Fixed([2, 0]))["1"]["x"].tolist() == [7, 5]
    for rows in [3], [-1], [True, False, True]:
        with pytest.raises(DataError, match='client "1": the partitioner'):
            fl.from_arrays({"x": [5, 6, 7]}, Fixed(rows))


def test_quantities_are_partitioned_by_their_quantiles():
    values = np.random.default_rng(0).permutation(1000)
    for partition, y in (
        (fl.partition.Classes(10, 1), np.exp(values / 100)),
        (fl.partition.Shards(10, 1), np.stack([values + 0.5] * 3, 1)),
        (fl.partition.Classes(10, 1, bins=10), values),
    ):
        held = [set(values[rows] // 100) for rows in partition.split({"y": y}).values()]
        assert sorted(map(list, held)) == [[tenth] for tenth in range(10)]


def test_a_row_with_several_labels_goes_by_its_rarest():
    kinds = np.array([[0, 0, 0], [1, 0, 0], [1, 1, 0], [0, 1, 0], [1, 1, 1]])
    which = np.repeat(np.arange(5), [10, 50, 10, 10, 5])
    held = fl.partition.Classes(4, 1).split({"y": kinds[which]})
    assert sorted(sorted(set(which[rows])) for rows in held.values()) == [[0], [1], [2, 3], [4]]
