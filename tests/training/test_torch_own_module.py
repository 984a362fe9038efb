"""A module that is not known trains as itself, and is left exactly as it was."""

import copy
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import fedloom as fl
from fedloom.optim import SGD, Adagrad

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402
from torch.nn import functional  # noqa: E402
from torch.nn.utils import prune  # noqa: E402

from fedloom.engines.torch import step  # noqa: E402
from fedloom.training import batches  # noqa: E402
from tests.training.test_torch_engine import CLASSES, assert_close, clients, rows, simulation  # noqa: E402


def seeded(build):
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return build()


def own_loop(net, loss, data, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(net.parameters(), 0.1, 0.5)
    for x, y in 2 * list(zip(*(torch.tensor(data[name]).split(8) for name in "xy"), strict=True)):
        optimizer.zero_grad()
        loss(net(x.clone()), y).backward()
        optimizer.step()
    return {name: value.numpy() for name, value in net.state_dict().items()}


def assert_trains_as_itself(build, data=None, **settings):
    """Two clients with the same rows both end where a newly built network and loss do."""
    data, (net, loss) = data or rows(20), seeded(build)
    sim = simulation(net, fl.from_clients({"a": data, "b": data}), loss, **settings)
    sim.evaluate(sim.init(), data)
    state, _ = sim.step(sim.init())
    assert_close(state, own_loop(*seeded(build), data))
    return sim, state


def dense():
    return nn.Sequential(nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 3))


def own(outputs, labels):
    return functional.cross_entropy(outputs, labels)


class Stateful(nn.Linear):
    def __init__(self):
        super().__init__(5, 3)
        self.hidden, self.clock, self.means = None, SimpleNamespace(steps=0), np.zeros(5, np.float32)
        self.generator, self.lock = torch.Generator().manual_seed(1), threading.Lock()
        self.register_buffer("cache", torch.zeros(0), persistent=False)

    def forward(self, x):
        if not self.clock.steps:
            self.weight.register_hook(lambda gradient: gradient / 2)
        self.clock.steps += 1
        self.means += x.mean(0).numpy()
        self.cache = torch.cat([self.cache, x.mean()[None]])
        x = x.mul_(2) + torch.tensor(self.means) + self.cache.sum() + torch.rand(5, generator=self.generator)
        y = super().forward(x) + (0 if self.hidden is None else self.hidden)
        self.hidden = y.detach().mean(0) / self.clock.steps
        return y


@pytest.mark.slow
def test_python_state_starts_afresh_for_each_client_and_is_put_back():
    net, data = seeded(Stateful), rows(20)
    sim = simulation(net, fl.from_clients({"a": data, "b": data}), workers=2)
    state = sim.run(1, test=data).state
    assert_close(state, own_loop(seeded(Stateful), CLASSES, data) | {"cache": np.zeros(0, np.float32)})
    assert (net.hidden, net.clock.steps, net.means.any(), len(net.cache)) == (None, 0, False, 0)
    np.testing.assert_array_equal(sim.clients["a"]["x"], rows(20)["x"])


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_the_module_is_put_back_after_an_error(error):
    net, data = dense().eval(), {"a": rows(8), "b": rows(11)}
    net(torch.ones(1, 5)).sum().backward()
    before, grads = copy.deepcopy(net.state_dict()), [each.grad for each in net.parameters()]

    def loss(outputs, labels):
        if net.training and len(labels) == 3:
            raise error
        return own(outputs, labels)

    sim = simulation(net, fl.from_clients(data), loss)
    with pytest.raises(fl.FedloomError if error is ValueError else error):
        sim.step(sim.init())
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)
    assert all(each.grad is grad for each, grad in zip(net.parameters(), grads, strict=True))
    assert not any(part.training for part in net.modules())


class Annealed(nn.Module):
    """A loss that holds the network, and has a buffer and a counter of its own."""

    def __init__(self, net):
        super().__init__()
        self.net, self.calls = net, 0
        self.register_buffer("scale", torch.ones(()))

    def forward(self, outputs, labels):
        self.calls += 1
        self.scale *= 0.9
        return self.scale * own(outputs, labels) + self.net[0].weight.square().sum() / self.calls


def global_reader():
    global NET
    NET = dense()
    return NET, lambda outputs, labels: own(outputs, labels) + NET[0].bias.square().sum()


def sharing_memory():
    net = nn.Sequential(nn.Linear(5, 5), nn.Tanh(), *dense())
    net[2].weight = nn.Parameter(net[0].weight.data.T)
    return net, CLASSES


def a_view_in_the_loss():
    net = dense()
    flat = net[0].weight.view(-1)
    return net, lambda outputs, labels: own(outputs, labels) + flat.square().sum()


class Autocast(nn.Linear):
    def forward(self, x):
        with torch.autocast("cpu"):
            return super().forward(x).float()


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.steps = nn.Sequential(nn.BatchNorm1d(5), nn.Linear(5, 3)), 0
        self.register_buffer("mean", torch.zeros(5))

    def forward(self, x):
        self.steps += 1
        self.mean = (self.mean + x.mean(0)) / 2
        return self.layers(x - self.mean) / self.steps


class FrozenNorm(nn.Sequential):
    def train(self, mode=True):
        super().train(mode)
        self[0].eval()
        return self


PROGRAMS = {
    "loss_module": lambda: (net := dense(), Annealed(net)),
    "bound_method": lambda: (net := dense(), Annealed(net).forward),
    "global": global_reader,
    "sharing_memory": sharing_memory,
    "shared_between_processes": lambda: (sharing_memory()[0].share_memory(), CLASSES),
    "a_view_in_the_loss": a_view_in_the_loss,
    "autocast": lambda: (Autocast(5, 3), CLASSES),
    "data_parallel": lambda: (nn.DataParallel(dense()).cpu() if not torch.cuda.is_available() else dense(), CLASSES),
    "own_train": lambda: (FrozenNorm(nn.BatchNorm1d(5), nn.Linear(5, 3)).train(), CLASSES),
    "scripted": lambda: (torch.jit.script(Counting()), CLASSES),
    "compiled": lambda: (torch.compile(dense(), backend="eager"), CLASSES),
}  # fmt: skip


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=pytest.mark.slow) if n in ("scripted", "compiled") else n for n in PROGRAMS],
)
def test_programs(name):
    sim, state = assert_trains_as_itself(PROGRAMS[name])
    exported, x = sim.export(state), rows(4)["x"]
    np.testing.assert_allclose(exported.eval()(torch.tensor(x)).detach(), sim.predict(state, x), atol=1e-6)


def test_a_loss_has_its_parameters_trained_as_a_part_of_the_model_or_is_refused():
    def build():
        net = nn.Linear(5, 3)
        net.criterion = Annealed(dense())
        return net, net.criterion

    assert_trains_as_itself(build)
    with pytest.raises(fl.FedloomError, match="parameters of its own"):
        simulation(dense(), clients(8), Annealed(dense())).init()


def test_parameters_that_share_memory_both_move_it_under_any_optimizer():
    net, twin, data = seeded(sharing_memory)[0], seeded(sharing_memory)[0], rows(20)
    optimizer = fl.optim.Proximal(Adagrad(0.1, epsilon=0), mu=0)
    sim = simulation(net, fl.from_clients({"a": data}), optimizer=optimizer)
    theirs = torch.optim.Adagrad(twin.parameters(), 0.1, initial_accumulator_value=0.1)
    assert_close(sim.step(sim.init())[0], own_loop(twin, CLASSES, data, theirs))


def test_other_processes_never_see_a_clients_weights():
    net, seen = dense().share_memory(), []
    view, before = net[0].weight.data, net[0].weight.data.clone()
    sim = simulation(net, clients(20), lambda *both: seen.append(view.equal(before)) or own(*both))
    sim.step(sim.init())
    assert set(seen) == {True}
    assert net[0].weight.is_shared()


@pytest.mark.parametrize("settings", [{"sparse": True}, {"max_norm": 1.0}, {"padding_idx": 0}])
@pytest.mark.parametrize("loss", [CLASSES, own])
def test_embeddings(settings, loss):
    data = rows(20) | {"x": np.random.default_rng(0).integers(0, 9, (20, 2))}
    layers = lambda: (nn.Embedding(9, 4, **settings), nn.Flatten(), nn.Linear(8, 3))  # noqa: E731
    assert_trains_as_itself(lambda: (nn.Sequential(*layers()), loss), data)


class Since(nn.Linear):
    def forward(self, seconds):
        return super().forward((seconds - 1.7e9).to(self.weight.dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_module_that_takes_float64_gets_every_digit(dtype):
    data = rows(20) | {"x": rows(20)["x"].astype(np.float64) + 1.7e9}
    assert_trains_as_itself(lambda: (Since(5, 3, dtype=dtype), CLASSES), data)


def test_a_global_hook_acts():
    def halve(module, into, out):
        return (into[0] / 2,) if type(module) is nn.Tanh else None

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(nn.modules.module, "_global_is_full_backward_hook", None)
        with (
            nn.modules.module.register_module_full_backward_hook(halve),
            warnings.catch_warnings(action="ignore"),
        ):
            net, data = seeded(dense), rows(20)
            sim = simulation(net, fl.from_clients(dict.fromkeys(range(8), data)))
            assert_close(sim.step(sim.init())[0], own_loop(net, CLASSES, data))


@pytest.mark.parametrize(
    "edit",
    [lambda net: setattr(net[1], "negative_slope", 0.5), lambda net: net[0].bias.register_hook(torch.neg)],
)
def test_an_edit_between_rounds_acts(edit):
    net, data = nn.Sequential(nn.Linear(5, 5), nn.LeakyReLU(), nn.Linear(5, 3)), rows(20)
    sim = simulation(net, fl.from_clients({"a": data}))
    sim.step(start := sim.init())
    edit(net)
    assert_close(sim.step(start)[0], own_loop(net, CLASSES, data))


@pytest.mark.parametrize("loss", [CLASSES, own])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_callers_mode_does_not_reach_the_clients(mode, loss):
    net, data = dense(), rows(20)
    with mode():
        sim = simulation(net, fl.from_clients({"a": data}), loss, workers=1)
        state, _ = sim.step(sim.init())
    assert_close(state, own_loop(net, loss, data))


@pytest.mark.slow
def test_threads_can_share_a_module():
    net = dense()

    def trained(seed):
        return simulation(net, clients(20, 9), own, seed=seed, shuffle=True).run(2).state

    with ThreadPoolExecutor(3) as pool:
        states = list(pool.map(trained, range(3)))
    for seed, state in enumerate(states):
        assert_close(state, trained(seed).weights)


def test_batches_that_are_made_late_find_the_module_as_the_user_left_it(monkeypatch):
    monkeypatch.setattr(batches, "_EAGER_BYTES", 0)
    monkeypatch.setattr(batches, "_BLOCK_ROWS", 8)
    (net, loss), data, seen = seeded(PROGRAMS["loss_module"]), rows(20), set()
    model = fl.Model(net, loss, preprocess=lambda batch: seen.add(net[0].bias[0].item()) or batch)
    fedavg = fl.algorithms.fedavg(SGD(0.1, 0.5))
    sim = fl.Simulation(model, fl.from_clients({"a": data}), fedavg, batch_size=8, epochs=2, shuffle=False)
    assert_close(sim.step(sim.init())[0], own_loop(*seeded(PROGRAMS["loss_module"]), data))
    assert len(seen) == 1


@pytest.mark.parametrize("loss", [CLASSES, own])
def test_outputs_go_to_the_metrics_in_parts(loss, monkeypatch):
    sizes, joined = [], step.joined
    sim = simulation(dense(), clients(20), loss, metrics=["accuracy"], shuffle=True)
    expected = sim.step(sim.init())[1]
    monkeypatch.setattr(step, "_MOST_KEPT_BYTES", 100)
    monkeypatch.setattr(step, "joined", lambda steps, *rest: sizes.append(len(steps)) or joined(steps, *rest))
    assert sim.step(sim.init())[1] == {name: pytest.approx(value) for name, value in expected.items()}
    assert sizes == [2, 2, 2]


def test_an_exported_module_shows_its_pruned_weight_and_shares_no_memory():
    net = dense()
    prune.l1_unstructured(net[0], "weight", 0.5)
    sim = simulation(net, clients(20))
    state, _ = sim.step(sim.init())
    layer, expected = sim.export(state)[0], state.weights["0.weight_orig"] * state.weights["0.weight_mask"]
    np.testing.assert_array_equal(layer.weight.detach(), expected)
    assert layer.bias.data_ptr() != net[0].bias.data_ptr()


def test_a_lazy_module_stays_lazy():
    net = nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d(), nn.Linear(4, 3))
    sim = simulation(net, clients(20), own)
    built = sim.export(sim.init())
    assert_close(sim.step(sim.init())[0], own_loop(built, own, rows(20)))
    assert (type(net[0]), net[0].has_uninitialized_params()) == (nn.LazyLinear, True)
    assert net(torch.ones(2, 7)).shape == (2, 3)


class Growing(nn.Linear):
    def __init__(self, grow):
        super().__init__(5, 3)
        self.grow = grow
        self.register_buffer("seen", torch.tensor([torch.inf]))

    def forward(self, x):
        self.grow(self)
        return super().forward(x)


@pytest.mark.parametrize(
    ("grow", "message"),
    [
        (lambda net: setattr(net, "late", nn.Linear(1, 1)), 'made the parameter "late.weight"'),
        (lambda net: setattr(net, "seen", torch.zeros(2)), 'gave "seen" another shape'),
        (lambda net: net.seen.clamp_(max=1), '"seen" starts at infinity'),
    ],
)
def test_weights_that_cannot_be_averaged_are_named(grow, message):
    with pytest.raises(fl.FedloomError, match=f'client "c0".*{message}'):
        simulation(Growing(grow), clients(8)).run(1)


class Clock:
    __slots__ = ("history", "last", "steps")

    def __init__(self):
        self.steps, self.history = 0, []


class Clocked(nn.Linear):
    def __init__(self):
        super().__init__(5, 3)
        self.clock = Clock()

    def forward(self, x):
        self.clock.last = self.clock.steps = self.clock.steps + 1
        self.clock.history.append(len(x))
        return super().forward(x) / (self.clock.steps + len(self.clock.history))


def test_state_in_slots_starts_afresh_for_each_client():
    sim, state = assert_trains_as_itself(lambda: (Clocked(), own))
    assert not hasattr(sim.export(state).clock, "last")


def test_fedprox_pulls_weights_that_share_memory_as_its_penalty_does():
    def build():
        net = nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 5), nn.Linear(5, 3))
        net[1].weight = nn.Parameter(net[0].weight.t())
        return net

    def penalised(outputs, labels):
        moves = (now - then for now, then in zip(net.parameters(), seeded(build).parameters(), strict=True))
        return own(outputs, labels) + sum(move.square().sum() for move in moves)

    net, data, fedprox = seeded(build), rows(20), fl.algorithms.fedprox(SGD(0.1, 0.5), mu=2.0)
    settings = {"batch_size": 8, "epochs": 2, "shuffle": False}
    sim = fl.Simulation(fl.Model(seeded(build), own), fl.from_clients({"a": data}), fedprox, **settings)
    assert_close(sim.step(sim.init())[0], own_loop(net, penalised, data))
