"""Objectives and published methods in experiment files, studies and reports."""

import html
import sys
from dataclasses import dataclass

import numpy as np
import pytest
from torch import nn

import fedloom as fl
from fedloom.experiments import (
    MLP,
    AutoModel,
    Experiment,
    Linear,
    Predictor,
    Study,
    Task,
    load_experiment,
    load_study,
    write_report,
)

pytestmark = pytest.mark.filterwarnings("ignore:Missing values")

SGD = fl.optim.SGD(0.3)
X = np.random.default_rng(0).normal(size=(60, 2)).astype(np.float32)
ROWS = {"x": X, "y": (X[:, 0] > 0).astype(int)}


def build():
    return nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 2))


def experiment(algorithm):
    model = fl.Model(build, "cross_entropy", ["accuracy"])
    return Experiment(ROWS, model, algorithm, 2, partition=fl.partition.IID(3), training={"batch_size": 8})


@dataclass(frozen=True)
class Scaled:
    factor: float
    priors: tuple = ()

    def __call__(self, net, batch, local):
        return self.factor * net.loss(net(batch["x"]), batch["y"])


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *(("moon", {"mu": 2}), ("fedsam", {"rho": 0.2}), ("feddyn", {"alpha": 0.2}), ("fedlc", {"tau": 2})),
        *(("fedntd", {"beta": 2}), ("qffl", {"q": 2}), ("mimelite", {}), ("ditto", {"mu": 2})),
        *(("fedrep", {"personal": "dense"}), ("fedproto", {"mu": 2})),
        *(("naivemix", {"mix": 0.2}), ("fedmix", {"rows_per_mean": 5}), ("fedfa", {"layers": ["a", "b"]})),
        ("fedgen", {"alpha": 2}),
    ],
)
def test_a_file_names_a_method(file, name, settings):
    changes = [f"algorithm.{key}={value}" for key, value in ({"type": name} | settings).items()]
    assert load_experiment(file, changes).algorithm == getattr(fl.algorithms, name)(SGD, **settings)


def test_a_file_gives_each_channel_an_aggregator(file):
    channels = "{update='Median', gradient={type='Clip', norm=2}}"
    found = load_experiment(file, [f"algorithm.aggregator={{type='ByChannel', channels={channels}}}"])
    expected = {"update": fl.aggregate.Median(), "gradient": fl.aggregate.Clip(2)}
    assert found.algorithm.aggregator == fl.aggregate.ByChannel(expected)


def test_an_arm_names_an_objective(file, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (file.parent / "mine.py").write_text("def distil(net, batch, local): return 7")
    study = load_study(file, ["study.arms.plain={}", "study.arms.own.algorithm.objective=mine.py:distil"])
    plain, own = (each.algorithm for each in study.experiments["all"].values())
    assert (plain.objective, own.objective(None, None, None)) == (None, 7)


@pytest.mark.slow
def test_methods_are_paired_and_pay_for_what_they_send(tmp_path):
    arms = {
        "plain": fl.algorithms.fedavg(SGD),
        "doubled": fl.algorithms.fedavg(fl.optim.SGD(0.15), objective=Scaled(2.0)),
        "moon": fl.algorithms.moon(SGD),
        "mimelite": fl.algorithms.mimelite(SGD),
        "fedrep": fl.algorithms.fedrep(SGD, personal="2", head_epochs=1),
        "fedproto": fl.algorithms.fedproto(SGD),
    }
    changes = {name: {"algorithm": algorithm} for name, algorithm in arms.items()}
    result = Study.vary(experiment(arms["plain"]), changes, seeds=1, metric="loss").run(tmp_path)
    assert not result.failed
    assert [gain.differs for gain in result.gains[1:4]] == [()] * 3
    # Twice the loss at half the rate is the same step.
    assert result.gains[1].gain == pytest.approx(0, abs=1e-6)
    # The layers have 12 and 10 weights. FedProto sends 4 features and a count for each of 2 classes.
    sent = [result.outcomes["all", arm][0].costs["bytes_up"] / (2 * 3 * 4) for arm in list(arms)[2:]]
    assert sent == [22, 2 * 22, 12, 2 * (4 + 1)]
    assert sum("personal model is scored on all" in note for note in result.notes()) == 2

    page = write_report(result.outcomes["all", "fedrep"][0].folder).read_text("utf-8")
    assert f">{2 * 3 * 12 * 4} bytes<" in page


@pytest.mark.slow
def test_only_a_model_that_the_server_trained_is_exported(tmp_path):
    ditto = experiment(fl.algorithms.ditto(SGD)).changed(test=ROWS)
    outcome = ditto.run(tmp_path / "ditto")
    with pytest.warns(fl.FedloomWarning, match="the server's model"):
        ditto.export(tmp_path / "ditto", tmp_path / "model")
    right = Predictor(tmp_path / "model", net=build()).probabilities(X)[np.arange(60), ROWS["y"]]
    assert (outcome.data["scored_by"], outcome.test["loss"]) == (
        "server",
        pytest.approx(-np.log(right).mean()),
    )

    fedproto = experiment(fl.algorithms.fedproto(SGD))
    fedproto.run(tmp_path / "fedproto")
    with pytest.raises(fl.FedloomError, match="layers of its own"):
        fedproto.export(tmp_path / "fedproto", tmp_path / "model")


@pytest.mark.slow
def test_a_model_with_no_loss_has_baselines(tmp_path):
    def reconstruction(net, batch, local):
        return fl.ops.mean((net(batch["x"]) - batch["x"]) ** 2)

    def clients(rows):
        return fl.from_clients({"a": {"x": rows[::2]}, "b": {"x": rows[1::2]}})

    outcome = Experiment(
        clients(X[:20]),
        fl.Model(lambda: nn.Linear(2, 2), None, target=None),
        fl.algorithms.fedavg(SGD, objective=reconstruction),
        2,
        validation=clients(X[20:40]),
        test=clients(X[40:]),
        baselines=["local", "central"],
        training={"patience": 2},
    ).run(tmp_path)
    weights, pooled = outcome.training().best().weights, outcome.baselines["pooled"]
    errors = X[40:] @ weights["weight"].T + weights["bias"] - X[40:]
    assert pooled["federated"]["objective"] == pytest.approx(np.mean(errors**2), rel=1e-5)
    # With one full batch a round, FedAvg is gradient descent on all the rows.
    assert pooled["central"]["objective"] == pytest.approx(np.mean(errors**2), rel=1e-5)
    assert outcome.clients()["baselines"]["intervals"] == {}


@pytest.mark.slow
def test_a_private_report_names_the_objective_without_its_statistics(tmp_path):
    privacy = fl.aggregate.DifferentialPrivacy(1.0, noise_multiplier=1.0)
    objective = Scaled(2.0, priors=(0.4321, 0.5679))
    algorithm = fl.algorithms.fedavg(SGD, aggregator=privacy, weighting="uniform", objective=objective)
    clients, model = fl.from_clients({"a": ROWS}), fl.Model(build, "cross_entropy")
    last = fl.Simulation(model, clients, algorithm).run(1, out=tmp_path).history[-1]
    page = html.unescape(write_report(tmp_path).read_text("utf-8"))
    assert f"training loss is {last['loss']:.4g}." in page and f">{2 * last['loss']:.4g}<" in page
    assert 'Scaled(factor=2.0, priors="not shown under privacy")' in page


@pytest.mark.slow
@pytest.mark.parametrize(("net", "head"), [(Linear(), "dense"), (MLP([5, 3]), "dense_2")])
def test_the_head_for_a_quantity_is_the_last_layer_that_trains(net, head):
    class Looking(fl.algorithms.ClientRule):
        def update(self, client, broadcast, memory):
            features = client.apply(lambda net, batch, local: net.features(batch["x"]), broadcast["weights"])
            seen.append((client.head[0], features.shape))
            return super().update(client, broadcast, memory)

    seen, clients = [], fl.from_clients({"a": {"x": X, "y": 100 * X[:, 0]}})
    simulation = fl.Simulation(
        AutoModel(net)(Task(clients)), clients, fl.algorithms.Algorithm(SGD, Looking())
    )
    simulation.step(simulation.init())
    assert seen == [(f"{head}/kernel", (60, 2 if head == "dense" else 3))]
