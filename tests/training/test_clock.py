"""Simulated time. With x = 1 and a rate of 0.25, one step takes the weight half way to a client's mean."""

from collections import defaultdict
from itertools import pairwise

import numpy as np
import pytest
from scipy import stats
from torch import nn

import fedloom as fl
from fedloom.aggregate import DifferentialPrivacy, Watch
from fedloom.algorithms import fedavg, fedbuff
from fedloom.errors import DataError, SettingError
from tests.algorithms.toys import classifier, kernel, labelled, line, points
from tests.training.small import rows, same

SGD = fl.optim.SGD(0.25)
THREE = points(a=[2.0] * 4, b=[4.0] * 4, c=[8.0] * 4)
SPEED = {"a": 4.0, "b": 4 / 2.5, "c": 0.4}
"""So they need 1, 2.5 and 10 seconds."""
MANY = points(**{f"c{i}": [float(i)] * (1 + i % 3) for i in range(30)})


def simulation(clock, algorithm=None, clients=THREE, **settings):
    return fl.Simulation(line(), clients, algorithm or fedavg(SGD), clock=clock, **settings)


def column(run, key):
    return [each[key] for each in run.history]


def test_a_round_lasts_as_long_as_its_slowest_client_and_trains_as_without_a_clock():
    run = simulation(fl.Clock(SPEED, bandwidth=2.0), epochs=2).run(2)
    assert column(run, "time") == pytest.approx([24, 48])  # 8 rows at 0.4, and 4 bytes each way.
    assert same(run.state, simulation(None, epochs=2).run(2).state)


def test_compression_saves_time():
    def time(aggregator):
        algorithm = fedavg(SGD, aggregator=aggregator)
        return simulation(fl.Clock(np.inf, bandwidth=1.0), algorithm).run(1).history[0]["time"]

    assert (time(None), time(fl.aggregate.Quantize(8))) == pytest.approx((8, 5))


def test_a_deadline_loses_the_late_and_still_counts_their_download():
    run = simulation(fl.Clock(SPEED, deadline=3)).run(1)
    assert [run.history[0][key] for key in ("time", "clients", "late", "bytes_down")] == [3, 2, 1, 12]
    assert kernel(run.state) == 1.5


def test_over_selection_keeps_the_first_to_come_back():
    run = simulation(fl.Clock(SPEED, over_select=1.5), clients_per_round=2).run(1)
    assert [run.history[0][key] for key in ("time", "clients", "late")] == pytest.approx([2.5, 2, 1])
    assert kernel(run.state) == 1.5


def test_only_available_clients_are_drawn_and_the_server_waits_for_one():
    clock = fl.Clock(SPEED, available={"a": [(0, 1.5)], "b": [(50, 53)], "c": [(95, 5)]}, period=100)
    with pytest.warns(UserWarning, match="Every client was late"):
        run = simulation(clock).run(5)
    # c leaves at 5, b's second try ends at 53, and c's night runs from 95 to 105.
    assert column(run, "time")[:4] == pytest.approx([5, 52.5, 53, 105])
    assert column(run, "clients")[:4] == [1, 1, 0, 1]


@pytest.mark.parametrize("speed", [fl.conditions.LogNormal(2.0, 0.7), stats.lognorm(0.7, scale=2.0)])
def test_a_client_keeps_the_speed_that_it_drew(speed):
    sim = simulation(fl.Clock(speed), clients=points(**{f"{i}": [1.0] for i in range(200)}))
    start = sim.init()
    times = np.array([sim.step(start, [f"{i}"])[1]["time"] for i in [*range(200), 0]])
    assert times[0] == times[-1]
    assert stats.kstest(np.log(2 * times) / 0.7, "norm").pvalue > 0.01


def test_a_table_gives_the_same_as_mappings(tmp_path):
    (path := tmp_path / "phones.csv").write_text(
        "client,speed,start,end\na,4,0,9\na,4,20,30\nb,1.6,,\nc,0.4,0,60\n"
    )
    given = fl.Clock(SPEED, available={"a": [(0, 9), (20, 30)], "b": 1.0, "c": [(0, 60)]})
    first, second = (simulation(clock).run(4) for clock in (fl.Clock(table=path), given))
    assert column(first, "clients") == column(second, "clients") == [3, 2, 3, 2]
    path.write_text("client,speed\na,4\nb,1\n")
    with pytest.raises(SettingError, match='"c"'):
        simulation(fl.Clock(table=path))
    path.write_text("client,sped\na,4\n")
    with pytest.raises(DataError, match='"sped"'):
        fl.Clock(table=path)


def test_fedbuff_by_hand():
    run = simulation(fl.Clock(SPEED), fedbuff(SGD, buffer=1)).run(4)
    # a comes at 1 and 2; b at 2.5, from round 0; a at 3, from round 2.
    expected = 1.5 + 2 / 3**0.5 + 0.25 / 2**0.5
    assert kernel(run.state) == pytest.approx(expected)
    assert column(run, "time") == pytest.approx([1, 2, 2.5, 3])
    assert column(run, "staleness") == [0, 0, 2, 1]


@pytest.mark.slow
def test_with_a_buffer_for_all_fedbuff_is_uniform_fedavg():
    model, clients = classifier(), labelled(4, 9, 12)
    buffered, plain = (
        fl.Simulation(model, clients, each, batch_size=4, clock=fl.Clock(fl.conditions.LogNormal(1.0))).run(3)
        for each in (fedbuff(SGD, buffer=3), fedavg(SGD, weighting="uniform"))
    )
    assert column(buffered, "time") == column(plain, "time")
    for name, weight in plain.state.weights.items():
        np.testing.assert_allclose(buffered.state.weights[name], weight, atol=1e-6)


def test_a_busy_client_is_never_drawn_and_only_the_models_in_flight_are_kept():
    sim = simulation(
        fl.Clock(fl.conditions.LogNormal(1.0)), fedbuff(SGD, buffer=3), MANY, clients_per_round=8
    )
    state, trips = sim.init(), defaultdict(set)
    for _ in range(40):
        state, metrics = sim.step(state)
        clock = state.server["clock"]
        assert (metrics["clients"], len(clock["flying"])) in [(3, 7), (3, 8)]
        assert {*clock["models"]} == {f"{each[1]:.0f}" for each in clock["flying"].values()}
        for client_id, flight in clock["flying"].items():
            trips[client_id].add(flight[0])
    for client_id, ends in trips.items():
        needs = sim.timing._flight(client_id, 0, 0, 0).end
        assert all(later - earlier >= needs - 1e-9 for earlier, later in pairwise(sorted(ends)))
    assert sum(map(len, trips.values())) > 80


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", [fedbuff(SGD, fl.optim.Adam(0.1), buffer=3), fedavg(SGD)])
def test_a_resumed_run_is_the_same_to_the_bit(algorithm, tmp_path):
    def made(speed=1.0):
        clock = fl.Clock(fl.conditions.LogNormal(speed), available=0.7, period=20, deadline=6)
        return simulation(
            clock, algorithm, MANY, clients_per_round=8, conditions=[fl.conditions.DropOut(0.1)]
        )

    whole = made().run(12)
    for rounds in 1, 5, 12:
        resumed = made().run(rounds, out=tmp_path)
    assert same(whole.state, resumed.state)
    assert [column(whole, key) for key in ("time", "late")] == [
        column(resumed, key) for key in ("time", "late")
    ]
    assert sum(column(whole, "late"))
    with pytest.raises(fl.FedloomError, match="clock"):
        made(2.0).run(13, out=tmp_path)


def test_any_aggregator_sees_a_buffer_as_it_does_a_cohort():
    seen = []
    algorithm = fedbuff(
        SGD, buffer=3, staleness=0, aggregator=Watch(seen.append, inner=fl.aggregate.Median())
    )
    run = simulation(fl.Clock(SPEED), algorithm).run(1)
    assert (len(seen), kernel(run.state)) == (3, 2.0)


def test_under_dp_sgd_a_client_pays_for_each_update_that_arrives():
    privacy = fl.privacy.DPSGD(1.0, 5.0)
    sim = simulation(fl.Clock(SPEED), fedbuff(SGD, buffer=1), privacy=privacy)
    spent = sim.privacy_spent(sim.run(4).state)["row"]["clients"]
    assert [spent["b"], spent["a"]] == column(simulation(None, privacy=privacy).run(3), "row_epsilon")[::2]


PRIVATE = {"aggregator": DifferentialPrivacy(1.0, 1.0), "weighting": "uniform"}


@pytest.mark.parametrize(
    ("clock", "algorithm", "words"),
    [
        (None, lambda: fedbuff(SGD, buffer=2, **PRIVATE), "may not depend on the others"),
        (fl.Clock(over_select=1.5), lambda: fedavg(SGD, **PRIVATE), "may not depend on the others"),
        (fl.Clock(available=0.5), lambda: fedavg(SGD, **PRIVATE), "may not depend on the others"),
        (None, lambda: fedbuff(SGD, buffer=4), "at most the 3 clients"),
        (fl.Clock(available=0.0), lambda: fedavg(SGD), "No client is ever available"),
        (fl.Clock(available=0.0), lambda: fedbuff(SGD, buffer=2), "No client is ever available"),
    ],
)
def test_refusals(clock, algorithm, words):
    with pytest.raises(SettingError, match=words):
        simulation(clock, algorithm()).run(1)


def test_a_deadline_is_covered_by_client_level_privacy():
    timed, plain = (
        simulation(each, fedavg(SGD, **PRIVATE)).run(2) for each in (fl.Clock(SPEED, deadline=3), None)
    )
    assert column(timed, "epsilon") == column(plain, "epsilon")


def normed():
    return nn.Sequential(nn.BatchNorm1d(5, momentum=1.0), nn.Linear(5, 3))


def test_under_fedbuff_batch_statistics_are_the_clients_own_however_stale():
    data = rows(8) | {"x": 3 + rows(8)["x"] / 10}
    clients, model = fl.from_clients(dict.fromkeys("abcdef", data)), fl.Model(normed, "cross_entropy")
    clock = fl.Clock(fl.conditions.LogNormal(1.0, 0.3))
    sim = fl.Simulation(model, clients, fedbuff(SGD, buffer=2), clock=clock)
    state, stalest = sim.init(), 0
    for _ in range(5):
        state, metrics = sim.step(state)
        stalest = max(stalest, metrics["max_staleness"])
        np.testing.assert_allclose(state.weights["0.running_mean"], data["x"].mean(0), atol=1e-5)
        np.testing.assert_allclose(state.weights["0.running_var"], data["x"].var(0, ddof=1), atol=1e-5)
    assert stalest > 1


@pytest.mark.parametrize("name", ["fedavg", "scaffold", "mimelite", "fedproto", "fedbn"])
def test_the_time_is_that_of_the_bytes_that_the_round_reports(name):
    model, algorithm = fl.Model(normed, "cross_entropy"), getattr(fl.algorithms, name)(SGD)
    run = fl.Simulation(model, labelled(6), algorithm, clock=fl.Clock(np.inf, bandwidth=1.0)).run(2)
    assert np.diff([0, *column(run, "time")]).tolist() == [
        r["bytes_up"] + r["bytes_down"] for r in run.history
    ]


def test_an_empty_client_is_not_late():
    run = simulation(fl.Clock(), clients=points(a=[1.0], b=[])).run(1)
    assert column(run, "late") == [0]


def test_a_secure_sum_s_threshold_is_of_those_that_could_be_drawn():
    clock = fl.Clock(available={f"c{i}": float(i < 3) for i in range(30)})
    run = simulation(
        clock, fedavg(SGD, aggregator=fl.aggregate.SecureSum(4.0), weighting="uniform"), MANY
    ).run(1)
    assert kernel(run.state) == pytest.approx(0.5, abs=1e-5)
