import numpy as np
import pytest

import fedloom as fl
from fedloom.aggregate import Clip, DifferentialPrivacy, Median, SecureSum
from fedloom.errors import SettingError
from tests.algorithms.toys import (
    Rounds,
    after,
    assert_same_weights,
    classifier,
    labelled,
    line,
    points,
    reply,
)

VALUES = np.random.default_rng(0).uniform(-2, 2, (5, 1000))


def simulation(aggregator, clients=None, model=None, weighting="examples", **settings):
    algorithm = fl.algorithms.fedavg(fl.optim.SGD(0.1), aggregator=aggregator, weighting=weighting)
    clients = clients or points(a=[1.0], b=[2.0], c=[3.0], d=[4.0])
    return fl.Simulation(model or line(), clients, algorithm, **settings)


@pytest.mark.parametrize("weights", [[1] * 5, [1, 20, 300, 4, 5]])
def test_the_mean_is_off_by_less_than_a_level_and_is_on_the_grid(weights):
    found = Rounds(SecureSum(2.0, levels=64), 5)(map(reply, VALUES, weights))
    error = found - np.average(VALUES, 0, weights)
    assert 1e-3 < np.abs(error).max() < 4 / 64
    assert abs(error.mean()) < 3e-3
    whole = (found + 2) * sum(weights) * 64 / 4
    np.testing.assert_allclose(whole, whole.round(), atol=5e-3)


def test_masks_that_cancel_modulo_the_stated_bits_change_nothing():
    secure = SecureSum(2.0, levels=1000)
    rounds = Rounds(secure, 5)
    turn = fl.aggregate.Turn(0, 0, {}, rounds.cohort, None)
    found = rounds(VALUES)
    modulus = 2 ** rounds.metrics["secure_bits"]
    assert (modulus, rounds.metrics["bytes_sent"]) == (8192, 5 * 1000 * 13 / 8)
    sent = [
        secure.encode(reply(own), {}, f"c{i}", turn)[0].sums["update"].value["w"]
        for i, own in enumerate(VALUES)
    ]
    masks = np.random.default_rng(1).integers(modulus, size=(5, 5, 1000))
    masked = (sent + masks.sum(0) - masks.sum(1)) % modulus
    np.testing.assert_allclose(found, (masked.sum(0) % modulus * 4 / 1000 - 5 * 2) / 5, atol=1e-6)


def test_values_are_held_to_the_bound_and_counted():
    rounds = Rounds(SecureSum(1.0), 2)
    np.testing.assert_allclose(rounds([[5.0, -5.0], [0.5, 0.5]]), [0.75, -0.25], atol=1e-6)
    assert rounds.metrics["secure_clipped"] == 1


def test_a_sum_that_could_wrap_is_refused():
    with pytest.raises(SettingError, match="needs 11 bits, and would wrap at 10"):
        simulation(SecureSum(1.0, levels=256, bits=10))
    with pytest.raises(SettingError, match="weight 600 in 256 levels needs 18 bits"):
        Rounds(SecureSum(1.0, levels=256, bits=17), 2)([reply([0.0], 300)] * 2)


@pytest.mark.parametrize(
    ("threshold", "gone", "moves"),
    [(None, "a", True), (None, "ab", False), (2, "ab", True), (0.9, "a", False)],
)
def test_with_too_few_survivors_the_round_yields_nothing(threshold, gone, moves, recwarn):
    conditions = [fl.conditions.DropOut(1.0, clients=list(gone))]
    state = after(simulation(SecureSum(8.0, threshold=threshold), conditions=conditions))
    assert bool(state.weights["out/kernel"].any()) == moves
    assert any("a secure sum needs" in str(each.message) for each in recwarn) != moves


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [lambda inner: inner, lambda inner: Clip(0.05, inner=inner)])
def test_training_with_fine_levels_is_the_plain_one(wrap):
    import keras

    model, clients = classifier(keras.layers.BatchNormalization), labelled(4, 9, 12)
    secure, plain = (
        after(simulation(wrap(each), clients, model), 2) for each in (SecureSum(4.0), fl.aggregate.Mean())
    )
    assert_same_weights(secure.weights, plain.weights, atol=1e-5)


def test_under_privacy_a_rounded_reply_stays_within_the_norm():
    inner = SecureSum(1.0, levels=256, threshold=1)
    rounds = Rounds(DifferentialPrivacy(1.0, 0, inner=inner), 1)
    norms = [np.linalg.norm(rounds([own])) for own in VALUES]
    assert min(norms) > 0.7
    assert max(norms) <= 1


@pytest.mark.parametrize(
    ("act", "words"),
    [
        (lambda: SecureSum(1.0, inner=Median()), "needs single updates"),
        (lambda: SecureSum(1.0, inner=Clip(1.0)), "goes around it"),
        (lambda: DifferentialPrivacy(1.0, 1.0, inner=SecureSum(1.0)), "threshold=1"),
        (lambda: simulation(SecureSum(1.0, threshold=5)), "needs 5 clients"),
    ],
)
def test_refusals(act, words):
    with pytest.raises(SettingError, match=words):
        act()
