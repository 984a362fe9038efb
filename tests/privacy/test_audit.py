"""Attacks on a trained model give a lower bound on epsilon, which has to lie under the claim.

Each canary has a coordinate of the weights to itself, so one run holds many trials. A coin decides whether it
is there, and the attack guesses that those with the largest weights are (Steinke, Nasr and Jagielski, 2023).
"""

import numpy as np
import pytest
import torch
from scipy import special, stats
from torch import nn

import fedloom as fl
from fedloom.aggregate import DPFTRL, DifferentialPrivacy
from fedloom.secret import Gaussian

pytestmark = pytest.mark.slow

CANARIES, ROUNDS, EPSILON, DELTA = 2000, 2, 4.0, 1e-5
GUESSES = np.array([50, 200, 650])
IS_THERE = np.random.default_rng(0).random(CANARIES) < 0.5
# Far past the norm, so that only clipping holds a canary back.
X = np.diag(np.where(IS_THERE, 100.0, 0.0)).astype(np.float32)


def pull(outputs, labels):
    return -outputs.mean()


def lower_bound(weights):
    """At 99% confidence. Within epsilon, a guess is right with odds of at most exp(epsilon); delta is left out."""
    ranked = IS_THERE[np.argsort(-weights)]
    hits = np.array([ranked[:count].sum() for count in GUESSES])
    return special.logit(stats.beta.ppf(0.01 / len(GUESSES), hits, GUESSES - hits + 1)).max()


def audit(kind):
    net = nn.Linear(CANARIES, 1, bias=False)
    nn.init.zeros_(net.weight)
    model, rows = fl.Model(net, pull), {"x": X, "y": np.zeros(CANARIES, np.float32)}
    budget = {"epsilon": EPSILON, "rounds": ROUNDS, "delta": DELTA, "noise_seed": 0}
    if kind == "rows":
        clients, algorithm = fl.from_clients({"a": rows}), fl.algorithms.fedavg(fl.optim.SGD(1.0))
        settings = {"privacy": fl.privacy.DPSGD(1.0, **budget), "batch_size": CANARIES // 2}
    else:
        clients = fl.from_clients({i: {k: v[i : i + 1] for k, v in rows.items()} for i in range(CANARIES)})
        algorithm = fl.algorithms.fedavg(
            fl.optim.SGD(1.0), aggregator=kind(1.0, **budget), weighting="uniform"
        )
        settings = {"clients_per_round": CANARIES // 2}
    run = fl.Simulation(model, clients, algorithm, **settings).run(ROUNDS)
    claim = run.history[-1]["row_epsilon" if kind == "rows" else "epsilon"]
    assert claim == pytest.approx(EPSILON, rel=1e-3)
    return lower_bound(run.state.weights["weight"][0])


@pytest.mark.parametrize("kind", ["rows", DifferentialPrivacy, DPFTRL])
def test_the_attack_learns_something_and_less_than_is_claimed(kind):
    assert 0.5 < audit(kind) < EPSILON


@pytest.mark.parametrize("kind", ["rows", DifferentialPrivacy, DPFTRL])
def test_it_catches_too_little_noise(kind, monkeypatch):
    for name in "__call__", "single":
        draw = getattr(Gaussian, name)
        monkeypatch.setattr(Gaussian, name, lambda *given, draw=draw: draw(*given) / 30)
    assert audit(kind) > EPSILON


def test_it_catches_clients_that_are_not_clipped(monkeypatch):
    clipped = fl.aggregate.privacy.clipped
    monkeypatch.setattr(
        "fedloom.aggregate.privacy.clipped", lambda reply, _, state: clipped(reply, 1e9, state)
    )
    assert audit(DifferentialPrivacy) > EPSILON


def test_it_catches_rows_that_are_not_clipped(monkeypatch):
    monkeypatch.setattr(
        "fedloom.engines.torch.clipping._RowGradients.squares", lambda own: torch.zeros(len(own._factors[0]))
    )
    assert audit("rows") > EPSILON
