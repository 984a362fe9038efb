"""DP-SGD on PyTorch modules, against Opacus. tests/training/test_keras_dpsgd.py has the Keras engines."""

import copy
import warnings
from itertools import pairwise

import numpy as np
import pytest
import torch
from opacus import GradSampleModule
from opacus.accountants import RDPAccountant
from opacus.optimizers import DPOptimizer
from torch import nn

import fedloom as fl
from fedloom.errors import DataError, ModelError, SettingError
from fedloom.privacy import DPSGD
from tests.training.small import clients, rows, same

LOSS, SGD = nn.CrossEntropyLoss(), fl.optim.SGD


class Own(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(5, 5), nn.Linear(5, 3)

    def forward(self, x):
        return self.second(x + self.first(x).tanh())


class Branching(Own):
    def forward(self, x):
        return super().forward(x) if x.abs().sum() >= 0 else None


def images(count):
    return rows(count, features=72) | {"x": rows(count, features=72)["x"].reshape(count, 2, 6, 6)}


def tokens(count):
    return rows(count) | {"x": np.random.default_rng(0).integers(7, size=(count, 4))}


NETS = {
    "mlp": (lambda: nn.Sequential(nn.Linear(5, 8), nn.ReLU(inplace=True), nn.Linear(8, 3)), rows),
    "cnn": (
        lambda: nn.Sequential(
            nn.Conv2d(2, 4, 3), nn.GroupNorm(2, 4), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(16, 3)
        ),
        images,
    ),
    "embedding": (
        lambda: nn.Sequential(
            nn.Embedding(7, 3), nn.Linear(3, 2), nn.LayerNorm(2), nn.Flatten(), nn.Linear(8, 3)
        ),
        tokens,
    ),
    "own": (Own, rows),
    "branching": (Branching, rows),
}


def simulation(privacy, federation=None, net=None, algorithm=None, **settings):
    torch.manual_seed(0)
    model = net if isinstance(net, fl.Model) else fl.Model(net or nn.Linear(5, 3), LOSS)
    algorithm = algorithm or fl.algorithms.fedavg(SGD(0.1))
    return fl.Simulation(
        model, federation or clients(40, 100), algorithm, privacy=privacy, **{"batch_size": 10} | settings
    )


def by_opacus(*history, delta=1e-5):
    accountant = RDPAccountant()
    accountant.history = list(history)
    return accountant.get_epsilon(delta)


@pytest.mark.parametrize("name", NETS)
@pytest.mark.parametrize("momentum", [0.0, 0.9])
def test_steps_are_those_of_opacus(name, momentum):
    torch.manual_seed(0)
    net, data = NETS[name][0](), NETS[name][1](12)
    algorithm = fl.algorithms.fedavg(SGD(0.3, momentum))
    sim = simulation(DPSGD(1.3, 0), fl.from_clients({"a": data}), net, algorithm, batch_size=12, epochs=3)
    state, metrics = sim.step(sim.init())

    theirs, losses = GradSampleModule(copy.deepcopy(net)), []
    plain = torch.optim.SGD(theirs.parameters(), 0.3, momentum)
    optimizer = DPOptimizer(plain, noise_multiplier=0, max_grad_norm=1.3, expected_batch_size=12)
    for part in theirs.modules():
        part.inplace = False
    for _ in range(3):
        optimizer.zero_grad()
        with warnings.catch_warnings(action="ignore"):
            (loss := LOSS(theirs(torch.tensor(data["x"])), torch.tensor(data["y"]))).backward()
        optimizer.step()
        losses.append(loss.item())
    for key, tensor in theirs._module.state_dict().items():
        np.testing.assert_allclose(state.weights[key], tensor, atol=3e-6, err_msg=key)
    assert metrics["loss"] == pytest.approx(np.mean(losses), rel=1e-5)


@pytest.mark.parametrize("make", ["fedavg", "fedprox", "scaffold"])
def test_with_no_noise_no_clipping_and_every_row_it_is_the_plain_method(make):
    algorithm = getattr(fl.algorithms, make)(SGD(0.1), **({"mu": 0.5} if make == "fedprox" else {}))
    private, plain = (
        simulation(each, algorithm=algorithm, batch_size=None, epochs=3).run(2).state
        for each in (DPSGD(1e6, 0), None)
    )
    for name, weight in plain.weights.items():
        np.testing.assert_allclose(private.weights[name], weight, atol=1e-6)


def test_each_client_has_the_epsilon_of_opacus_over_the_rounds_that_it_took_part_in():
    sim = simulation(DPSGD(1.0, 1.5), clients(40, 100, 25), clients_per_round=2, epochs=2)
    run = sim.run(5)
    parts = [client for round in range(5) for client in sim.cohort(round)]
    expected = {
        name: by_opacus((1.5, 10 / size, 2 * -(-size // 10) * parts.count(name)))
        for name, size in zip(("c0", "c1", "c2"), (40, 100, 25), strict=True)
    }
    (spent,) = sim.privacy_spent(run.state).values()
    assert spent["clients"] == pytest.approx(expected, rel=0.01)
    assert run.history[-1]["row_epsilon"] == spent["epsilon"] == max(spent["clients"].values())
    assert (run.history[-1]["row_guarantee"], "epsilon" in run.history[-1]) == ("real", False)


@pytest.mark.slow
def test_each_client_s_noise_is_calibrated_and_the_budget_is_never_passed(tmp_path):
    sim = simulation(DPSGD(1.0, epsilon=2, rounds=3))
    run = sim.run(3)
    spent = sim.privacy_spent(run.state)["row"]["clients"]
    assert all(1.995 < each <= 2 for each in spent.values())
    assert by_opacus((run.history[-1]["row_noise_multiplier"], 0.1, 30)) == pytest.approx(2, rel=0.01)
    for act in lambda: sim.step(run.state), lambda: sim.run(4, out=tmp_path / "run"):
        with pytest.raises(SettingError, match=r'client "c\d" would take part in 4 rounds'):
            act()
    with pytest.raises(SettingError, match="rounds without DP-SGD"):
        sim.step(simulation(None).run(1).state)


def test_batches_are_poisson_and_the_divisor_is_the_expected_size():
    """Row i adds 1 to weight i in each step that draws it."""
    net = nn.Linear(200, 1, bias=False)
    nn.init.zeros_(net.weight)
    data = fl.from_clients({"a": {"x": np.eye(200, dtype=np.float32), "y": np.zeros(200, np.float32)}})
    model, algorithm = fl.Model(net, lambda outputs, _: -outputs.mean()), fl.algorithms.fedavg(SGD(2.0))
    sim = simulation(DPSGD(1.0, 0), data, model, algorithm, batch_size=2, steps=400)
    state, metrics = sim.step(sim.init())
    drawn = state.weights["weight"][0]
    np.testing.assert_allclose(drawn, drawn.round(), atol=1e-4)
    assert (round(drawn.sum()), metrics["steps"]) == (metrics["processed"], 400)
    assert (drawn.mean(), drawn.var()) == pytest.approx((4, 3.96), rel=0.25)


def test_every_step_gets_the_stated_noise_even_if_its_batch_is_empty():
    net = nn.Linear(3000, 1, bias=False)
    nn.init.zeros_(net.weight)
    data = fl.from_clients({"a": {"x": np.zeros((50, 3000), np.float32), "y": np.zeros(50, np.float32)}})
    model, algorithm = fl.Model(net, nn.MSELoss()), fl.algorithms.fedavg(SGD(1.0))
    sim = simulation(DPSGD(2.0, 1.5), data, model, algorithm, batch_size=1, steps=100)
    first, second = (sim.step(sim.init())[0].weights["weight"][0] for _ in range(2))
    assert first.std() == pytest.approx(2.0 * 1.5 * 10, rel=0.07)
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.1


@pytest.mark.parametrize("make", [lambda: nn.Linear(5, 3), Own, Branching])
def test_a_row_whose_gradient_is_not_finite_counts_as_zero(make):
    def loss(outputs, labels):
        return (outputs.sum(1) / labels).mean()

    data, found = rows(6) | {"y": np.float32([1, 1, 1, 1, 1, 0])}, []
    for count in 6, 5:
        torch.manual_seed(0)
        own = fl.from_clients({"a": {name: column[:count] for name, column in data.items()}})
        algorithm = fl.algorithms.fedavg(SGD(0.1 * count))
        found.append(
            simulation(DPSGD(1.0, 0), own, fl.Model(make(), loss), algorithm, batch_size=None).run(1).state
        )
    for name, weight in found[0].weights.items():
        np.testing.assert_allclose(weight, found[1].weights[name], atol=1e-6)


@pytest.mark.slow
def test_a_resumed_run_goes_on_with_its_secret_and_its_ledger(tmp_path):
    import shutil

    def made(**settings):
        torch.manual_seed(0)
        net = nn.Sequential(nn.Linear(5, 8), nn.Dropout(0.3), nn.Linear(8, 3))
        return simulation(DPSGD(1.0, 1.0), net=net, augment=[fl.augment.Noise(0.1)], **settings)

    made().run(1, out=tmp_path / "a")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    whole = made(workers=1).run(4, out=tmp_path / "a")
    made().run(2, out=tmp_path / "b")
    resumed = made(workers=2).run(4, out=tmp_path / "b")
    assert same(whole.state, resumed.state)
    epsilons = [each["row_epsilon"] for each in resumed.history]
    assert all(a < b for a, b in pairwise(epsilons))
    assert epsilons[-1] == pytest.approx(by_opacus((1.0, 0.25, 16)), rel=0.01)
    assert not same(whole.state, made().run(4).state)


def test_a_seeded_run_repeats_and_says_so():
    first, again = (simulation(DPSGD(1.0, 1.0, noise_seed=3)).run(1) for _ in range(2))
    assert same(first.state, again.state)
    assert first.history[0]["row_guarantee"] == "simulated"


def test_the_two_units_have_a_total_each():
    def spent(privacy, aggregator):
        algorithm = fl.algorithms.fedavg(SGD(0.1), aggregator=aggregator, weighting="uniform")
        sim = simulation(privacy, algorithm=algorithm)
        return sim.privacy_spent(sim.run(2).state)

    for_rows, for_clients = DPSGD(1.0, 2.0), fl.aggregate.DifferentialPrivacy(1.0, 3.0)
    assert spent(for_rows, for_clients) == spent(for_rows, None) | spent(None, for_clients)


def contrast(net, batch, local):
    outputs = net(*batch.inputs)
    return net.loss(outputs - outputs.mean(0), batch.labels)


def normed():
    return nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4), nn.Linear(4, 3))


def with_model(**given):
    return {"net": fl.Model(nn.Linear(5, 3), given.pop("loss", LOSS), **given)}


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (lambda: {"net": normed()}, "as BatchNorm does"),
        (
            lambda: {"net": nn.Sequential(nn.Linear(5, 3), nn.BatchNorm1d(3, track_running_stats=False))},
            "BatchNorm|couples",
        ),
        (
            lambda: {"algorithm": fl.algorithms.fedavg(SGD(0.1), objective=contrast)},
            "contrast couples the rows",
        ),
        (
            lambda: with_model(loss=nn.CrossEntropyLoss(torch.tensor([1.0, 5, 9]))),
            "give fl.Model class_weight=",
        ),
        (lambda: with_model(class_weight="local"), "exact counts"),
        (lambda: with_model(preprocess=fl.Standardize.fit(clients(40, 100))), "exact means"),
        (
            lambda: with_model(preprocess=lambda b: b | {"x": b["x"] - b["x"].mean(0)}),
            "other values in a batch",
        ),
        (lambda: {"augment": [fl.augment.MixUp()]}, "cannot go with DP-SGD"),
        (lambda: {"augment": [fl.augment.Oversample()]}, "cannot go with DP-SGD"),
        (lambda: {"augment": [fl.augment.Undersample()]}, "cannot go with DP-SGD"),
        (lambda: {"algorithm": fl.algorithms.qffl(SGD(0.1))}, "a client's loss"),
        (lambda: {"algorithm": fl.algorithms.fedlc(SGD(0.1))}, "class counts"),
        (lambda: {"algorithm": fl.algorithms.mimelite(SGD(0.1))}, "whole gradient"),
        (lambda: {"algorithm": fl.algorithms.fedmix(SGD(0.1))}, "No noise covers"),
    ],
)
def test_what_would_void_the_guarantee_is_refused(given, words):
    with pytest.raises((SettingError, ModelError), match=words):
        simulation(DPSGD(1.0, 1.0), **given()).run(1)


def test_ready_made_batches_and_calibration_are_refused():
    sim = simulation(DPSGD(1.0, 1.0), net=NETS["mlp"][0]())
    with pytest.raises(DataError, match="draws its own batches"):
        sim.step(sim.init(), {"c0": [rows(4)]})
    with pytest.raises(SettingError, match="No noise covers"):
        fl.algorithms.calibrate(sim, sim.init())


def test_a_second_training_in_a_round_is_counted_too():
    sim = simulation(DPSGD(1.0, 1.5), clients(40), algorithm=fl.algorithms.ditto(SGD(0.1)))
    assert sim.run(1).history[0]["row_epsilon"] == pytest.approx(by_opacus((1.5, 0.25, 8)), rel=0.01)


@pytest.mark.parametrize(
    ("prepare", "words"),
    [
        (lambda own: fl.augment.apply(own, [fl.augment.Undersample()], num_classes=3), "augment.apply"),
        (lambda own: own.map(lambda r: r | {"x": r["x"] / r["x"].std(0)}).cache(), "depend on the others"),
    ],
)
def test_rows_that_were_prepared_together_are_refused(prepare, words):
    with pytest.raises(SettingError, match=words):
        simulation(DPSGD(1.0, 1.0), prepare(clients(40, 100)))


def test_a_map_that_takes_rows_one_by_one_may_drop_some():
    kept = clients(40, 100).map(lambda r: {name: 2 * column[r["y"] < 2] // 2 for name, column in r.items()})
    assert simulation(DPSGD(1.0, 1.0), kept).run(1).history[0]["row_guarantee"] == "real"


def test_preprocess_cannot_carry_one_row_into_another():
    def shifted(batch):
        return batch | {"x": batch["x"] + 50 * (batch["x"].max() > 100)}

    sums = []
    for wild in 0, 1000:
        data = rows(60)
        data["x"][3] = wild
        model, algorithm = with_model(preprocess=shifted)["net"], fl.algorithms.fedavg(SGD(60.0))
        nn.init.zeros_(model.net.weight), nn.init.zeros_(model.net.bias)
        sim = simulation(DPSGD(1.0, 0), fl.from_clients({"a": data}), model, algorithm, batch_size=None)
        sums.append(np.concatenate(list(sim.run(1).state.weights.values()), axis=None))
    assert 0.5 < np.linalg.norm(sums[0] - sums[1]) <= 2


def test_a_loss_s_weight_for_a_rare_class_is_not_dropped():
    data = fl.from_clients({"a": rows(60) | {"y": (np.arange(60) == 3) * 2}})
    with pytest.raises(ModelError, match="class_weight="):
        simulation(
            DPSGD(1.0, 1.0), data, **with_model(loss=nn.CrossEntropyLoss(torch.tensor([1.0, 1, 30])))
        ).run(1)


def test_a_private_model_is_not_saved_with_its_clients_exact_means(tmp_path):
    aggregator = fl.aggregate.DifferentialPrivacy(1.0, 1.0)
    algorithm = fl.algorithms.fedavg(SGD(0.1), aggregator=aggregator, weighting="uniform")
    sim = simulation(None, algorithm=algorithm, **with_model(preprocess=fl.Standardize.fit(clients(40, 100))))
    with pytest.raises(SettingError, match="exact means"):
        sim.save_model(sim.init(), tmp_path / "model")
    assert not (tmp_path / "model").exists()
