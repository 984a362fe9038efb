import json

import numpy as np
import pytest
from scipy import stats

import fedloom as fl


def spread_within(clients):
    return np.concatenate([x - x.mean(axis=0) for x in clients]).std(axis=0)


def test_sizes_are_lognormal_and_a_tenth_is_held_out():
    train, test = (
        np.array(list(side.sizes().values())) for side in fl.datasets.synthetic(1, 1, num_clients=1000)
    )
    assert np.array_equal(train, (0.9 * (train + test)).astype(int))
    assert np.log(np.percentile(train + test - 50, [16, 50, 84]) + 0.5) == pytest.approx([2, 4, 6], abs=0.3)


@pytest.mark.parametrize("beta", [0, 2])
def test_features_follow_the_papers_definition(beta):
    train, _ = fl.datasets.synthetic(0, beta, num_clients=100)
    features = [examples["x"] for examples in train.values()]
    np.testing.assert_allclose(spread_within(features) ** 2, np.arange(1, 61) ** -1.2, rtol=0.05)
    assert np.std([x.mean() for x in features]) == pytest.approx(np.sqrt(beta**2 + 1 / 60), rel=0.2)


@pytest.mark.slow
def test_a_clients_two_sides_share_one_linear_model_and_no_row():
    from sklearn.svm import LinearSVC

    train, test = fl.datasets.synthetic(1, 1)
    key = max(train, key=lambda key: len(train[key]["y"]) - np.bincount(train[key]["y"]).max())
    seen, unseen = train[key], test[key]
    assert train.sizes()[key] == len(seen["y"])
    centre = seen["x"].mean(axis=0)
    fitted = LinearSVC(C=10).fit(seen["x"] - centre, seen["y"])
    assert fitted.score(unseen["x"] - centre, unseen["y"]) > 0.85
    assert not {row.tobytes() for row in seen["x"]} & {row.tobytes() for row in unseen["x"]}


def test_the_seed_decides():
    first, again, other = (fl.datasets.synthetic(1, 1, seed=seed)[1]["f_00003"] for seed in (1, 1, 2))
    np.testing.assert_equal(first, again)
    assert first["x"][0, 0] != other["x"][0, 0]


def test_it_looks_like_the_published_output(real_data):
    published = json.loads((real_data / "leaf/synthetic_1_1/mytest.json").read_text("utf-8"))
    theirs = fl.from_clients(published["user_data"])
    _, ours = fl.datasets.synthetic(1, 1)
    assert sorted(theirs) == list(ours)
    spreads = [spread_within([examples["x"] for examples in side.values()]) for side in (ours, theirs)]
    np.testing.assert_allclose(*spreads, rtol=0.15)
    for measure in lambda e: e["x"].mean(), lambda e: len(e["y"]), lambda e: len(set(e["y"])):
        samples = [[measure(examples) for examples in side.values()] for side in (ours, theirs)]
        assert stats.mannwhitneyu(*samples).pvalue > 0.01
