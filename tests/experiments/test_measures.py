"""What a study gives beside the final metric."""

import csv
import math

import numpy as np
import pytest
from torch import nn

import fedloom as fl
from fedloom.experiments import Experiment, Gain, Study, read_study
from fedloom.results.gains import Measures, with_measures
from fedloom.results.tables import other_measures


def from_zero():
    net = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(net.weight)
    return net


def closeness(y_true, y_pred):
    return -np.abs(y_true.ravel() - y_pred.ravel()).mean()


@pytest.fixture
def base():
    """After round r the weight is 1 - 2**-r. The 11 test clients' labels are 1 to 11, so the error is 5 + 2**-r."""
    test = fl.from_clients({y: {"x": np.float32([[1]]), "y": np.float32([y])} for y in range(1, 12)})
    train = {"x": np.ones((2, 1), np.float32), "y": np.ones(2, np.float32)}
    model = fl.Model(from_zero, "mse", ["mae", closeness])
    return Experiment(train, model, fl.algorithms.fedavg(fl.optim.SGD(0.25)), 4, test=test)


@pytest.mark.slow
def test_the_measures_by_hand(base, tmp_path):
    arms = {"all": {}, "rare": {"evaluate_every": 2}, "short": {"rounds": 2}}
    Study.vary(base, arms, seeds=1, last_rounds=2, target=5.13).run(tmp_path)
    result = read_study(tmp_path)
    assert [gain.last_mean - 5 for gain in result.gains] == pytest.approx([3 / 32, 1 / 16, 3 / 8], abs=1e-5)
    assert [(gain.rounds_to_target, gain.reached) for gain in result.gains] == [(3, 1), (4, 1), (None, 0)]
    # A tenth of 11 is two clients, and one float32 goes each way in each round.
    assert [gain.worst_tenth - 9.5 for gain in result.gains] == pytest.approx(
        [1 / 16, 1 / 16, 1 / 4], abs=1e-5
    )
    assert [gain.bytes for gain in result.gains] == [32, 32, 16]
    printed = " ".join(str(result).split())
    assert "short 5.375 - (0/1) 9.75 16 bytes" in printed and "as few as 1 of them evaluated" in printed
    for name, expected in ("runs.csv", ["3", "4", "inf"]), ("gains.csv", ["3", "4", ""]):
        with (tmp_path / name).open(newline="") as table:
            assert [row["rounds_to_target"] for row in csv.DictReader(table)] == expected


@pytest.mark.slow
def test_a_metric_of_ones_own_must_say_which_way_is_better(base, tmp_path, monkeypatch):
    study = Study.vary(base, {"a": {}, "b": {}}, seeds=1, metric="closeness", target=-5.13)
    with pytest.raises(fl.FedloomError, match="higher_is_better"):
        study.run(tmp_path)
    monkeypatch.setattr(closeness, "higher_is_better", True, raising=False)
    gain = study.run(tmp_path).gains[0]
    assert (gain.rounds_to_target, gain.worst_tenth) == (3, pytest.approx(-9.5 - 1 / 16))


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"target": 80}, "Write 80% as 0.8"),
        ({"target": math.nan}, "target"),
        ({"last_rounds": 0}, "last_rounds"),
    ],
)
def test_a_wrong_measure_is_refused(base, tmp_path, settings, words):
    rows = {"x": np.ones((4, 1), np.float32), "y": np.arange(4) % 2}
    base = base.changed(
        train=rows, test=rows, model=fl.Model(nn.Linear(1, 2), nn.CrossEntropyLoss(), ["accuracy"])
    )
    with pytest.raises(fl.FedloomError, match=words):
        Study.vary(base, {"a": {}, "b": {}}, **settings).run(tmp_path)


@pytest.mark.parametrize(
    ("rounds", "shown"),
    [([2, 9, 4], "4 (3/3)"), ([2, 9, math.inf], "9 (2/3)"), ([2, math.inf], "- (1/2)"), ([None, None], "-")],
)
def test_a_seed_that_never_reaches_the_target_is_the_slowest(rounds, shown):
    blank = Gain("c", "a", None, len(rounds), 0.5, 0, None, None, None, ())
    gain = with_measures(blank, [Measures(None, None, each, None, None, None) for each in rounds])
    listing = other_measures([gain], "accuracy", 5, 0.8)
    assert (listing.header[2:], listing.rows[0][2:]) == (["rounds to 80%"], [shown])
