"""A torch module's round is torch's own training loop on the same batches."""

import copy
import random
import threading
from functools import partial

import numpy as np
import pytest

import fedloom as fl

torch = pytest.importorskip("torch")
nn, functional = torch.nn, torch.nn.functional
CLASSES = nn.CrossEntropyLoss()


def rows(count, seed=0, classes=3):
    rng = np.random.default_rng(seed)
    return {"x": rng.normal(size=(count, 5)).astype(np.float32), "y": rng.integers(0, classes, count)}


def clients(*sizes):
    return fl.from_clients({f"c{i}": rows(size, i) for i, size in enumerate(sizes)})


def simulation(net, federation, loss=CLASSES, optimizer=None, metrics=(), **settings):
    algorithm = fl.algorithms.fedavg(optimizer or fl.optim.SGD(0.1, momentum=0.5))
    settings = {"batch_size": 8, "epochs": 2, "shuffle": False} | settings
    return fl.Simulation(fl.Model(net, loss, metrics), federation, algorithm, **settings)


def own_loop(net, data, loss=CLASSES, momentum=0.5):
    """The trained weights, and the mean loss over the rows."""
    net, total = copy.deepcopy(net), 0.0
    optimizer = torch.optim.SGD(net.parameters(), 0.1, momentum)
    x, y = (torch.from_numpy(data[name]).split(8) for name in "xy")
    for inputs, labels in 2 * list(zip(x, y, strict=True)):
        optimizer.zero_grad()
        value = loss(net(inputs), labels)
        value.backward()
        optimizer.step()
        total += value.item() * len(labels) / (2 * len(data["y"]))
    return {name: value.numpy() for name, value in net.state_dict().items()}, total


def assert_close(state, expected):
    for name, weight in state.weights.items():
        np.testing.assert_allclose(weight, expected[name], rtol=0, atol=1e-5, err_msg=name)
        assert weight.dtype == expected[name].dtype


class Odd(nn.Module):
    """Tied, unused and frozen weights, a constant buffer, and a branch that vmap cannot take."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.unused, self.head = (nn.Linear(5, n) for n in (5, 5, 5, 3))
        self.second.weight = self.first.weight
        self.head.bias.requires_grad_(False)
        self.register_buffer("floor", torch.full((5,), -torch.inf))

    def forward(self, x):
        x = self.second(self.first(x).tanh()).maximum(self.floor)
        return self.head(x if x.sum() > 0 else -x)


class Viewed(nn.Module):
    """`view` fails on channels last."""

    def __init__(self):
        super().__init__()
        self.convolution, self.head = nn.Conv2d(1, 2, 3, padding=1), nn.Linear(10, 3)

    def forward(self, x):
        return self.head(
            self.convolution(x.view(-1, 1, 5, 1).expand(-1, 1, 5, 2))[..., :1].contiguous().view(-1, 10)
        )


def held_in_eval():
    return nn.Sequential(nn.Sequential(nn.BatchNorm1d(5), nn.Dropout(0.5)).eval(), nn.Linear(5, 3))


NETS = {
    "dense": lambda: nn.Sequential(nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, 3)),
    "batch_norm": lambda: nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4), nn.Linear(4, 3)),
    "held_in_eval": held_in_eval,
    "odd": Odd,
    "convolution": Viewed,
}


@pytest.mark.parametrize("momentum", [0.0, 0.5])
@pytest.mark.parametrize("name", NETS)
def test_networks_on_clients_that_could_be_stacked(name, momentum):
    net, federation = NETS[name](), clients(*[21] * 5)
    before = copy.deepcopy(net.state_dict())
    sim = simulation(net, federation, optimizer=fl.optim.SGD(0.1, momentum), metrics=["accuracy"])
    state, metrics = sim.step(sim.init())
    ends, losses = zip(*(own_loop(net, data, momentum=momentum) for data in federation.values()), strict=True)
    assert_close(state, {n: np.mean([end[n] for end in ends], 0).astype(w.dtype) for n, w in ends[0].items()})
    assert metrics["loss"] == pytest.approx(np.mean(losses), abs=1e-5)
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)

    exported, x = sim.export(state), federation["c0"]["x"]
    assert type(exported) is type(net)
    np.testing.assert_allclose(
        exported.eval()(torch.from_numpy(x)).detach(), sim.predict(state, x), atol=1e-6
    )


WEIGHT = torch.tensor([3.0, 1.0, 0.5])
SOFT = np.random.default_rng(0).dirichlet(np.ones(3), 21).astype(np.float32)
YES = (np.arange(21) % 3 == 0).astype(np.float32)[:, None]
LOSSES = {
    "weight": (nn.CrossEntropyLoss(WEIGHT, label_smoothing=0.1), [], None),
    "ignored": (nn.CrossEntropyLoss(WEIGHT, ignore_index=1), [], None),
    "sum": (partial(functional.cross_entropy, reduction="sum"), [], None),
    "nll": (nn.NLLLoss(WEIGHT), [nn.LogSoftmax(1)], None),
    "soft": (CLASSES, [], SOFT),
    "positions": (CLASSES, [nn.Linear(3, 12), nn.Unflatten(1, (3, 4))], np.arange(84).reshape(21, 4) % 3),
    "own": (lambda out, y: functional.cross_entropy(2 * out, y), [], None),
    "binary": (nn.BCEWithLogitsLoss(pos_weight=torch.tensor(2.0)), [nn.Linear(3, 1)], YES),
    "squeezed": (nn.BCELoss(), [nn.Linear(3, 1), nn.Sigmoid(), nn.Flatten(0)], YES[:, 0]),
    "mse": (nn.MSELoss(), [], SOFT),
}


@pytest.mark.parametrize("name", LOSSES)
def test_losses(name):
    loss, tail, labels = LOSSES[name]
    net, data = nn.Sequential(nn.Linear(5, 3), *tail), rows(21) | ({} if labels is None else {"y": labels})
    sim = simulation(net, fl.from_clients({"a": data}), loss)
    assert_close(sim.step(sim.init())[0], own_loop(net, data, loss)[0])
    expected = loss(net(torch.from_numpy(data["x"])), torch.from_numpy(data["y"])).item()
    assert sim.evaluate(sim.init(), data)["loss"] == pytest.approx(
        expected / (21 if name == "sum" else 1), abs=1e-5
    )


@pytest.mark.parametrize("loss", [CLASSES, lambda out, y: CLASSES(out, y)], ids=["known", "own"])
@pytest.mark.parametrize("count", [1, 8])
def test_a_last_batch_of_one_row_leaves_batch_norm_its_statistics(count, loss):
    net, data = nn.Sequential(nn.BatchNorm1d(5), nn.Linear(5, 3)), rows(9)
    sim = simulation(net, fl.from_clients(dict.fromkeys(range(count), data)), loss, epochs=1)
    state, metrics = sim.step(sim.init())
    assert metrics["rejected"] == []
    np.testing.assert_allclose(state.weights["0.running_var"], 0.9 + 0.1 * data["x"][:8].var(0, ddof=1), 1e-5)


class Noisy(nn.Linear):
    def forward(self, x):
        return super().forward(x + torch.randn_like(x) * random.random())


@pytest.mark.parametrize("layer", [nn.Dropout, lambda: Noisy(8, 8)])
def test_random_layers_follow_the_seed_and_leave_the_process_alone(layer):
    net = nn.Sequential(nn.LazyLinear(8), layer(), nn.LazyBatchNorm1d(), nn.Linear(8, 3))

    def weights(seed, workers):
        sim = simulation(net, clients(20, 9, 33, 12), "cross_entropy", seed=seed, workers=workers)
        return np.concatenate([w.ravel() for w in sim.step(sim.init())[0].weights.values()])

    def process():
        found = []
        thread = threading.Thread(target=lambda: found.append(torch.get_num_threads()))
        thread.start()
        thread.join()
        return torch.get_rng_state().tolist(), random.getstate(), torch.get_num_threads(), found

    before = process()
    first = weights(0, 3)
    assert process() == before
    torch.rand(1)
    np.testing.assert_array_equal(first, weights(0, 3))
    np.testing.assert_allclose(first, weights(0, 1), atol=1e-5)
    assert not np.allclose(first, weights(1, 3))
    assert net[0].has_uninitialized_params()


def test_dropout_keeps_its_share_and_differs_by_step_client_and_round():
    # With inputs of 1, a loss that is the output and a rate of 3/4, a weight falls by 1 for each mask that keeps it.
    net = nn.Sequential(nn.Dropout(0.25), nn.Linear(4000, 1, bias=False))
    sim = simulation(net, None, lambda out, y: out.sum(), fl.optim.SGD(0.75), epochs=1)
    ones = {"x": np.ones((1, 4000)), "y": np.zeros(1)}

    def mask(state, client_id, steps=1):
        after, _ = sim.step(state, clients={client_id: [ones] * steps})
        return tuple((state.weights["1.weight"] - after.weights["1.weight"]).round(3).ravel())

    start = sim.init()
    later, _ = sim.step(start, clients={"a": [ones]})
    assert len({mask(start, "a"), mask(start, "b"), mask(later, "a"), mask(start, "a")}) == 3
    assert set(mask(start, "a", steps=2)) == {0, 1, 2}
    assert np.mean(mask(start, "a")) == pytest.approx(0.75, abs=0.03)


def test_a_frozen_backbone_is_one_piece_of_memory_for_all_clients():
    places = set()
    backbone = nn.Linear(5, 400).requires_grad_(False)
    backbone.register_forward_hook(lambda layer, *_: places.add(layer.weight.data_ptr()))
    sim = simulation(nn.Sequential(backbone, nn.Linear(400, 3)), clients(9, 20, 7, 30), workers=2)
    start = sim.init()
    state, _ = sim.step(sim.step(start)[0])
    assert len(places) == 1
    assert state.weights["0.weight"] is start.weights["0.weight"]


@pytest.mark.parametrize(
    ("net", "loss", "message"),
    [
        (nn.Linear(6, 3), CLASSES, r'client "c0".*"x" with rows of shape \(5,\)'),
        (nn.Sequential(nn.Linear(5, 3), nn.Softmax(1)), CLASSES, "ends in a softmax"),
        (nn.Linear(5, 3), "cross_entropi", "cross_entropy, nll"),
        (nn.Linear(5, 3), nn.CrossEntropyLoss, r"CrossEntropyLoss\(\)"),
        (nn.Linear(5, 2), CLASSES, "has the label 2"),
    ],
)
def test_a_mistake_is_named_before_the_first_round(net, loss, message):
    with pytest.raises(fl.FedloomError, match=message):
        simulation(net, clients(20), loss).init()


class TwoHeads(nn.Module):
    def __init__(self, keys):
        super().__init__()
        self.keys, self.body, self.kind, self.size = keys, nn.Linear(5, 4), nn.Linear(4, 3), nn.Linear(4, 1)

    def forward(self, x):
        x = self.body(x).tanh()
        return formed(self.keys, self.kind(x), self.size(x)[:, 0])


def formed(keys, *values):
    return dict(zip(keys, values, strict=True)) if keys else list(values)


@pytest.mark.parametrize("count", [1, 4], ids=["alone", "stacked"])
@pytest.mark.parametrize("keys", [("kind", "size"), ()], ids=["dict", "list"])
def test_several_outputs_with_loss_weights(keys, count):
    net, data = TwoHeads(keys), rows(8)
    data["amount"] = data["x"].sum(1)
    model = fl.Model(
        net,
        formed(keys, "cross_entropy", "mse"),
        formed(keys, ["accuracy"], ["mae"]),
        target=formed(keys, "y", "amount"),
        loss_weights=formed(keys, 2.0, 0.25),
    )
    federation, fedavg = fl.from_clients(dict.fromkeys(range(count), data)), fl.algorithms.fedavg
    sim = fl.Simulation(model, federation, fedavg(fl.optim.SGD(0.1)), batch_size=8)
    state, metrics = sim.step(sim.init())

    x, y, amount = map(torch.from_numpy, data.values())
    logits, sizes = net(x).values() if keys else net(x)
    losses = CLASSES(logits, y), functional.mse_loss(sizes, amount)
    total = 2 * losses[0] + 0.25 * losses[1]
    total.backward()
    assert_close(state, {name: (w - 0.1 * w.grad).detach().numpy() for name, w in net.named_parameters()})
    kind, size = keys or ("y", "amount")
    expected = {
        "loss": total,
        f"{kind}_loss": losses[0],
        f"{size}_loss": losses[1],
        f"{kind}_accuracy": (logits.argmax(1) == y).float().mean(),
        f"{size}_mae": (sizes - amount).abs().mean(),
    }
    for found in (metrics, sim.evaluate(sim.init(), data)):
        for name, value in expected.items():
            assert found[name] == pytest.approx(value.item(), abs=1e-5), name


class LateCounter(nn.Linear):
    def __init__(self):
        super().__init__(5, 3)
        self.register_buffer("short_batches", torch.zeros(()))

    def forward(self, x):
        if self.training and len(x) == 3:
            self.short_batches += 1
        return super().forward(x)


def test_a_buffer_that_first_changes_late_is_averaged_or_named():
    sim = simulation(LateCounter(), clients(8, 11, 11, 10))
    # Two clients, with 22 of the 40 rows, have a short batch in each of two epochs.
    assert sim.step(sim.init())[0].weights["short_batches"] == pytest.approx(2 * 22 / 40)
    median = fl.algorithms.fedavg(fl.optim.SGD(0.1), aggregator=fl.aggregate.Median())
    sim = fl.Simulation(fl.Model(LateCounter(), CLASSES), clients(11, 11, 11), median, batch_size=8)
    with pytest.raises(fl.FedloomError, match='client "c0": the buffer "short_batches" changed'):
        sim.step(sim.init())


class LateNorm(nn.Linear):
    def __init__(self):
        super().__init__(5, 3)
        self.norm = nn.BatchNorm1d(5)

    def forward(self, x):
        return super().forward(self.norm(x) if len(x) == 3 else x)


def test_batch_norm_in_a_branch_that_is_taken_late_goes_through_any_aggregator():
    data, median = rows(11), fl.algorithms.fedavg(fl.optim.SGD(0.1), aggregator=fl.aggregate.Median())
    model = fl.Model(LateNorm(), CLASSES)
    sim = fl.Simulation(model, fl.from_clients({"a": data}), median, batch_size=8, shuffle=False)
    mean = sim.step(sim.init())[0].weights["norm.running_mean"]
    np.testing.assert_allclose(mean, 0.1 * data["x"][8:].mean(axis=0), atol=1e-6)


def test_complex_parameters_are_refused():
    with pytest.raises(fl.FedloomError, match="is complex"):
        simulation(nn.Linear(5, 3, dtype=torch.cfloat), clients(8)).run(1)


def test_images_as_files_hold_them_get_advice():
    net = nn.Sequential(nn.Conv2d(3, 2, 8), nn.Flatten())
    images = fl.from_clients({"a": (np.zeros((2, 8, 8, 3), np.uint8), np.array([0, 1]))})
    with pytest.raises(fl.FedloomError, match=r"channels first.*not bytes"):
        simulation(net, images).init()
