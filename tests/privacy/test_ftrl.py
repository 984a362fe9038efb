import math
from collections import defaultdict

import dp_accounting as dp
import numpy as np
import pytest
from scipy.linalg import toeplitz

import fedloom as fl
from fedloom.aggregate import DPFTRL, Adaptive, Cohort, DifferentialPrivacy
from fedloom.errors import SettingError
from tests.algorithms.toys import Rounds, kernel, line, points, reply

TEN = points(**{f"c{i}": [float(i)] for i in range(10)})


def simulation(aggregator, count=3, **settings):
    algorithm = fl.algorithms.fedavg(fl.optim.SGD(0.1), aggregator=aggregator, weighting="uniform")
    return fl.Simulation(line(), TEN, algorithm, clients_per_round=count, **settings)


def strategy(rounds):
    """The matrix C of the paper. The noise is its inverse times independent draws."""
    ftrl = DPFTRL(1.0, 1.0)
    column = [1.0] + [np.dot(ftrl.scale, np.power(ftrl.decay, i)) for i in range(rounds - 1)]
    return np.tril(toeplitz(column))


def noise_of(aggregator, count, size=4000):
    rounds = Rounds(aggregator, expected=1)
    rounds.cohort = Cohort(1, 1, 100, None, separation=100)
    return np.array([rounds([reply(np.zeros(size))]) for _ in range(count)])


def test_the_published_case_has_the_published_rho():
    cohort = Cohort(1, 1, 50, None, separation=50)
    assert DPFTRL(1.0, 1.0).sensitivity(100, cohort) ** 2 / 2 == pytest.approx(3.172266, abs=1e-6)


@pytest.mark.parametrize(("rounds", "count"), [(1, 3), (7, 3), (9, 5), (6, 10)])
def test_epsilon_covers_the_client_that_took_part_most(rounds, count):
    sim = simulation(DPFTRL(1.0, 4.0), count)
    parts = np.array([[client in sim.cohort(round) for client in TEN] for round in range(rounds)])
    worst = np.linalg.norm(strategy(rounds) @ parts, axis=0).max()
    allowed = np.arange(rounds) % (10 // count) == 0
    allowed[np.flatnonzero(allowed)[parts.sum(0).max() :]] = False
    bound = np.linalg.norm(strategy(rounds) @ allowed)
    assert worst <= bound + 1e-12
    expected = dp.rdp.RdpAccountant().compose(dp.GaussianDpEvent(4.0 / bound)).get_epsilon(1e-5)
    assert sim.run(rounds).history[-1]["epsilon"] == pytest.approx(expected)


def test_the_noise_is_the_inverse_of_the_strategy_times_independent_draws():
    draws = strategy(6) @ noise_of(DPFTRL(2.0, 1.5, noise_seed=0), 6)
    np.testing.assert_allclose(np.cov(draws), 9 * np.eye(6), atol=0.6)
    independent = noise_of(DPFTRL(2.0, 1.5, noise_seed=0, scale=[0.0], decay=[0.5]), 6)
    np.testing.assert_allclose(draws, independent, atol=1e-4)
    np.testing.assert_allclose(
        independent, noise_of(DifferentialPrivacy(2.0, 1.5, noise_seed=0), 6), atol=1e-4
    )


def test_a_resumed_run_is_the_same_and_keeps_clients_apart(tmp_path):
    seen = defaultdict(list)

    def made():
        watch = fl.aggregate.Watch(lambda each: seen[each.client_id].append(each.round), inner=ftrl)
        return simulation(watch)

    ftrl = DPFTRL(1.0, 1.0, noise_seed=0, min_separation=3, max_participations=4)
    whole = simulation(ftrl).run(13)
    made().run(5, out=tmp_path)
    resumed = made().run(13, out=tmp_path)
    assert kernel(resumed.state) == kernel(whole.state)
    assert resumed.history[-1]["epsilon"] == whole.history[-1]["epsilon"]
    assert sum(map(len, seen.values())) == 39
    assert all(len(own) <= 4 and min(np.diff(own)) >= 3 for own in seen.values())
    with pytest.raises(SettingError, match="take part 5 times, and max_participations is 4"):
        made().run(14, out=tmp_path)


def test_a_state_that_goes_on_in_another_order_is_charged_for_both_runs():
    state = simulation(DPFTRL(1.0, 4.0)).run(2).state
    _, metrics = simulation(DPFTRL(1.0, 4.0), seed=1).step(state)
    accountant = dp.rdp.RdpAccountant().compose(dp.GaussianDpEvent(4.0))
    accountant.compose(dp.GaussianDpEvent(4.0 / np.linalg.norm(strategy(2)[:, 0])))
    assert metrics["epsilon"] == pytest.approx(accountant.get_epsilon(1e-5))


def test_a_target_is_met_and_never_passed():
    sim = simulation(DPFTRL(1.0, epsilon=2, rounds=8))
    run = sim.run(8)
    assert 1.99 < run.history[-1]["epsilon"] <= 2
    assert run.history[-1]["guarantee"] == "real"
    with pytest.raises(SettingError, match="budget is 2 over 8 rounds"):
        sim.step(run.state)


@pytest.mark.parametrize(
    ("act", "words"),
    [
        (lambda: simulation(DPFTRL(1.0, 1.0), sampler=fl.sampling.Poisson()), "only its own sampler"),
        (lambda: (sim := simulation(DPFTRL(1.0, 1.0))).step(sim.init(), ["c1"]), "give step no clients"),
        (lambda: simulation(DPFTRL(1.0, 1.0, min_separation=4)), "come back after 3 rounds"),
        (lambda: simulation(DifferentialPrivacy(1.0, 1.0), sampler=fl.sampling.Cyclic()), "Poisson"),
        (lambda: DPFTRL(Adaptive(), 1.0), "fixed clip_norm"),
        (lambda: DPFTRL(math.inf, 1.0), "must be finite"),
        (lambda: DPFTRL(1.0, 1.0, scale=[0.9, 0.9], decay=[1, 1]), "sum of at most 1"),
    ],
)
def test_what_the_accounting_does_not_describe_is_refused(act, words):
    with pytest.raises(SettingError, match=words):
        act()
