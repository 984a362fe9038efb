"""Add, Oversample, Smote and Share."""

import tracemalloc
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import StandardScaler

import fedloom as fl
from fedloom.augment import Add, Context, Generate, Oversample, Share, Smote, apply

LABEL_FORMS = {
    "ids": lambda y: y.astype(np.int32),
    "column": lambda y: y[:, None],
    "floats": lambda y: y.astype(np.float64),
    "one-hot": lambda y: np.eye(4, dtype=np.float32)[y],
}


def context(seed=0):
    return Context("a", 0, np.random.default_rng(seed), num_classes=4)


def table(sizes=(12, 4, 1), seed=0):
    y = np.repeat(np.arange(len(sizes)), sizes)
    return {"x": np.random.default_rng(seed).normal(size=(len(y), 3)), "y": y}


def tally(labels):
    return Counter((labels.argmax(axis=1) if labels.size > len(labels) else labels.ravel()).tolist())


def adders():
    return {
        "oversample": (Oversample(), {1: 8, 2: 11}),
        "smote": (Smote(), {1: 8, 2: 11}),
        "share": (Share(table((5, 5, 5, 5), seed=1), count="balance"), {1: 8, 2: 11, 3: 12}),
        "generate": (
            Generate(lambda labels, rng: rng.normal(size=(len(labels), 3)), count="balance"),
            {1: 8, 2: 11, 3: 12},
        ),
    }


@pytest.mark.parametrize("form", LABEL_FORMS)
@pytest.mark.parametrize("name", adders())
def test_every_adder_balances_a_client_in_its_own_form(name, form):
    adder, expected = adders()[name]
    client = table()
    client |= {"y": LABEL_FORMS[form](client["y"]), "writer": np.full(17, "w7", object)}
    empty = {key: column[:0] for key, column in client.items()}
    clients = apply(fl.from_clients({"a": client, "empty": empty}), [adder], num_classes=4)

    rows = clients["a"]
    assert tally(rows["y"][rows["synthetic"]]) == expected
    assert set(rows["writer"]) == {"w7"}
    for key, column in client.items():
        assert (rows[key].dtype, rows[key].shape[1:]) == (column.dtype, column.shape[1:])
    assert len(clients["empty"]["x"]) == 0


@pytest.mark.parametrize("name", adders())
def test_draws_follow_the_seed(name):
    adder, _ = adders()[name]
    first, again, other = (adder(table(), context(seed))["x"] for seed in (0, 0, 1))
    np.testing.assert_array_equal(first, again)
    assert not np.array_equal(first, other)


@pytest.mark.parametrize(
    ("count", "rows"), [(0, 0), (1, 1), (7, 7), (1.0, 30), (0.1, 3), (0.01, 1), (2.5, 75)]
)
def test_a_whole_count_is_rows_and_a_float_is_a_fraction(count, rows):
    assert len(Oversample(count=count)(table((20, 10)), context())["y"]) == rows


def test_a_fraction_is_of_the_real_rows():
    clients = apply(fl.from_clients({"a": table((6, 4))}), [Oversample(count=1.0), Oversample(count=0.5)])
    assert clients["a"]["synthetic"].sum() == 10 + 5


def test_oversample_repeats_each_row_as_evenly_as_it_can():
    client = {"x": np.arange(14), "y": np.array(["ok"] * 11 + ["fraud"] * 3, object)}
    made = Oversample()(client, context())
    assert sorted(Counter(made["x"].tolist()).values()) == [2, 3, 3]
    assert set(made["x"]) == {11, 12, 13}
    assert set(made["y"]) == {"fraud"}


def test_a_listed_label_that_the_client_lacks_adds_nothing():
    assert tally(Oversample(labels=[1, 3], count=6)(table(), context())["y"]) == {1: 6}
    assert len(Smote(labels=3, count=6)(table(), context())["y"]) == 0


def test_add_runs_a_function_and_is_named_after_it():
    def mirrored(examples, context):
        return {"x": -examples["x"], "y": examples["y"]}

    rows = apply(fl.from_clients({"a": table()}), [Add(mirrored)])["a"]
    np.testing.assert_array_equal(rows["x"][rows["synthetic"]], -table()["x"])
    assert repr(Add(mirrored)) == "Add(mirrored)"


@pytest.mark.parametrize("offset", [0, 1e9])
def test_smote_rows_lie_evenly_on_the_lines_to_scikit_learns_neighbours(offset):
    client = table((5, 15))
    points = client["x"][client["y"] == 1]
    scaled = StandardScaler().fit(client["x"]).transform(points)
    client["x"] = client["x"] + offset
    made = Smote(labels=1, count=1500, neighbors=3)(client, context())["x"] - offset

    neighbours = NearestNeighbors(n_neighbors=3).fit(scaled).kneighbors(return_distance=False)
    starts = np.repeat(points, 3, axis=0)
    lines = points[neighbours.ravel()] - starts
    offsets = made[:, None] - starts
    along = np.clip((offsets * lines).sum(axis=2) / (lines**2).sum(axis=1), 0, 1)
    on_line = np.linalg.norm(offsets - along[..., None] * lines, axis=2) < 1e-5
    assert on_line.any(axis=1).all()
    assert on_line.any(axis=0).all()
    assert along[on_line].var() == pytest.approx(1 / 12, rel=0.1)


def test_smote_repeats_a_class_of_one_row():
    client = table()
    np.testing.assert_array_equal(Smote(labels=2, count=3)(client, context())["x"], client["x"][[-1] * 3])


def test_smote_keeps_codes_flags_and_one_hot_groups():
    rng = np.random.default_rng(0)
    parts = rng.normal(size=40), rng.choice([1, 5, 9], 40), rng.choice([-0.7, 1.4], 40)
    x = np.column_stack([*parts, np.eye(3)[rng.integers(3, size=40)]]).astype(np.float32)
    made = Smote(count=200, neighbors=20)({"x": x, "y": np.arange(40) % 2}, context())["x"]
    assert not np.isin(made[:, 0], x[:, 0]).any()
    assert {tuple(row) for row in made[:, 1:]} <= {tuple(row) for row in x[:, 1:]}


def census(rows=300):
    """A measure, whole dollars, whole years, a code and a one-hot group."""
    rng = np.random.default_rng(0)
    whole = rng.integers(10**4, 10**5, rows), rng.integers(18, 70, rows), rng.integers(1, 5, rows)
    x = np.column_stack([rng.normal(size=rows), *whole, np.eye(3)[rng.integers(3, size=rows)]])
    return {"x": x, "y": (np.arange(rows) % 4 == 0).astype(int)}


@pytest.mark.parametrize("features", [slice(None), slice(2, None)], ids=["all", "with ties"])
@pytest.mark.parametrize("rows", [8, 300])
def test_smote_gives_the_same_rows_in_any_units(rows, features):
    x, y = census(rows)["x"][:, features], census(rows)["y"]
    mean, std = x.mean(axis=0), x.std(axis=0)
    plain = Smote(count=200)({"x": x, "y": y}, context())["x"]
    scaled = Smote(count=200)({"x": ((x - mean) / std).astype(np.float32), "y": y}, context())["x"]
    np.testing.assert_allclose(scaled, (plain - mean) / std, atol=1e-5)


def test_smote_blends_whole_quantities_and_keeps_a_feature_of_many_values_at_those():
    x = census()["x"]
    made = Smote(count=200)(census(), context())["x"]
    assert np.isin(made[:, 1], x[:, 1]).mean() < 0.1
    years = Smote(count=200)(census() | {"x": x[:, 2:]}, context())["x"]
    assert set(years[:, 0]) <= set(x[:, 2]) and not set(map(tuple, years)) <= set(map(tuple, x[:, 2:]))


def test_smote_blends_every_float_input_and_target_alike():
    client = table((9, 9))
    client |= {"twin": client["x"].copy(), "total": client["x"].sum(axis=1), "tokens": np.arange(18) * 10}
    made = Smote(count=50)(
        client, replace(context(), inputs=("x", "twin", "tokens"), other_targets=("total",))
    )
    np.testing.assert_array_equal(made["twin"], made["x"])
    np.testing.assert_allclose(made["total"], made["x"].sum(axis=1))
    assert not (made["tokens"] % 10).any()


def test_smote_holds_a_block_of_distances_at_a_time(monkeypatch):
    client, step = table((1000, 2)), Smote(labels=0, count=1500, neighbors=10**9)
    whole = step(client, context())["x"]
    monkeypatch.setattr("fedloom.augment.adders.smote._DISTANCES_AT_ONCE", 10_000)
    tracemalloc.start()
    try:
        np.testing.assert_array_equal(step(client, context())["x"], whole)
        assert tracemalloc.get_traced_memory()[1] < 1000 * 1000 * 8 / 4
    finally:
        tracemalloc.stop()


def test_smote_blends_a_table_of_ratings_and_keeps_its_flags():
    draws = np.random.default_rng(0)
    x = np.column_stack([draws.integers(1, 10, (60, 6)), np.eye(3)[draws.integers(3, size=60)]])
    made = Smote(count=300)({"x": x, "y": np.zeros(60, int)}, context())["x"]
    assert len({*map(tuple, made)} - {*map(tuple, x)}) > 100
    assert set(made[:, :6].ravel()) <= set(range(1, 10))
    np.testing.assert_array_equal(np.sort(made[:, 6:]), [[0, 0, 1]] * 300)


def test_smote_refuses_more_distances_than_its_limit():
    client = {"x": np.arange(50_000.0)[:, None], "y": np.zeros(50_000, int)}
    with pytest.raises(fl.FedloomError, match=r"2,500,000,000 distances.*count="):
        Smote(count=1.0)(client, context())
    assert len(Smote(count=5)(client, context())["x"]) == 5


def test_smote_blends_what_is_not_listed_as_discrete():
    client = {"x": np.array([[0, 7], [250, 9]], np.uint8), "y": np.zeros(2, int)}
    made = Smote(count=400, discrete=[1])(client, context())["x"]
    assert made.dtype == np.uint8
    assert set(made[:, 1]) == {7, 9}
    assert made[:, 0].std() == pytest.approx(250 / 12**0.5, rel=0.1)


def test_smote_passes_on_gaps_without_spreading_them():
    client = table((6, 6))
    client["x"][0, 1] = np.nan
    made = Smote(count=200)(client, context())
    gaps = np.isnan(made["x"])
    assert gaps[:, 1].any()
    assert not gaps[:, [0, 2]].any()
    assert not gaps[made["y"] == 1].any()


def test_share_gives_the_whole_pool_or_distinct_rows_of_it():
    pool = {"x": np.arange(60.0).reshape(20, 3), "y": np.arange(20) % 4}
    np.testing.assert_array_equal(Share(pool)(table(), context())["x"], pool["x"])
    np.testing.assert_array_equal(Share(pool, labels="missing")(table(), context())["x"], pool["x"][3::4])
    some = Share(pool, count=15)(table(), context())
    assert len(np.unique(some["x"], axis=0)) == 15
    np.testing.assert_array_equal(some["y"], some["x"][:, 0] / 3 % 4)


def test_share_takes_any_target():
    pool = {"x": np.ones((2, 3)), "y": np.array([0.25, 1.5])}
    client = {"x": np.zeros((3, 3)), "y": np.full((3, 1), 0.75)}
    np.testing.assert_array_equal(Share(pool)(client, context())["y"], [[0.25], [1.5]])


@pytest.mark.parametrize("role", [{"other_targets": ("z",)}, {"sample_weight": "z"}, {"inputs": ("made",)}])
def test_share_fills_in_no_column_that_training_reads(role):
    with pytest.raises(fl.FedloomError, match='pool has no "z"'):
        Share(table())(table() | {"z": np.arange(17.0)}, replace(context(), **role))


IMAGES = {"x": np.random.default_rng(0).random((6, 8, 8)), "y": np.arange(6) % 2}


@pytest.mark.parametrize(
    ("pool", "message"),
    [
        (IMAGES | {"x": (IMAGES["x"] * 255).astype(np.uint8)}, "runs from 0 to 254"),
        (IMAGES | {"x": IMAGES["x"][:, :4]}, r"shape \(4, 8\)"),
        ({"pixels": IMAGES["x"], "y": IMAGES["y"]}, 'no "x"'),
        (IMAGES | {"y": IMAGES["y"] + 0.5}, "cannot hold"),
        (IMAGES | {"y": IMAGES["y"].astype(str)}, "Prepare the pool"),
    ],
)
def test_a_pool_unlike_the_clients_is_named(pool, message):
    with pytest.raises(fl.FedloomError, match=f'client "a".*Share.*{message}'):
        apply(fl.from_clients({"a": IMAGES}), [Share(pool)])["a"]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Add(IMAGES), "Share"),
        (lambda: Smote(count=10**9), "limit is 10,000,000 rows"),
        (lambda: Oversample(count=5e6)(table(), context()), "85,000,000 rows.*limit"),
        (lambda: Share(IMAGES, count=9 * 10**6)(IMAGES, context()), "4.4 GiB.*limit"),
        (lambda: Oversample(count=-1), "count must"),
        (lambda: Oversample(count="balanced"), '"balance"'),
        (lambda: Oversample(labels="rare"), "labels must"),
        (lambda: Smote(labels="missing"), "Share or Generate"),
        (lambda: Smote(neighbors=0), "neighbors"),
        (lambda: Smote(discrete=[3])(table(), context()), "3 features"),
        (lambda: Smote(column="z")(table(), context()), 'no column "z"'),
        (lambda: Oversample()(IMAGES | {"y": np.linspace(0, 1, 6)}, context()), "fractions"),
        (lambda: Share(fl.from_clients({"a": IMAGES})), r"pooled\(\)"),
        (lambda: Share(IMAGES, labels=[5])(IMAGES, context()), r"\[5\].*only \[0, 1\]"),
    ],
)
def test_bad_settings_are_named(build, message):
    with pytest.raises(fl.FedloomError, match=message):
        build()


def test_undersampling_draws_afresh_and_keeps_the_steps_and_the_weight():
    from torch import nn

    rows = {"x": np.arange(50.0)[:, None], "y": np.repeat([0, 1, 2], [38, 8, 4])}
    clients = fl.from_clients({"mixed": rows, "pure": {name: column[:9] for name, column in rows.items()}})
    first, second = (fl.augment.apply(clients, [fl.augment.Undersample(2.5)], round=n) for n in (0, 1))
    assert np.bincount(first["mixed"]["y"]).tolist() == [10, 8, 4] and len(first["pure"]["y"]) == 9
    assert len(set(first["mixed"]["x"].ravel())) == 22 and (first["mixed"]["x"] != second["mixed"]["x"]).any()

    weights, model = [], fl.Model(nn.Linear(1, 3), "cross_entropy", ["confusion_matrix"])
    algorithm = fl.algorithms.fedavg(
        fl.optim.SGD(0.01), aggregator=lambda updates, own: weights.extend(own) or updates[0]
    )
    sim = fl.Simulation(model, clients, algorithm, batch_size=12, steps=3, augment=[fl.augment.Undersample()])
    _, found = sim.step(sim.init())
    assert weights[:2] == [50, 9] and np.sum(found["confusion_matrix"], 1).tolist() == [12 + 27, 12, 12]
