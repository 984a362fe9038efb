"""Clients that step together end as they would alone. The path for a GPU runs here on the CPU, and on "meta"."""

from dataclasses import dataclass

import numpy as np
import pytest

import fedloom as fl
from fedloom.algorithms import fedavg, fedbn, fedper, fedprox, scaffold
from fedloom.optim import SGD, Adam, ClipGradients, WeightDecay

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402
from torch.utils._pytree import tree_leaves  # noqa: E402

from fedloom.engines.torch import engine, plan, stacked  # noqa: E402
from fedloom.engines.torch.draws import Draws  # noqa: E402
from fedloom.engines.torch.hardware import Hardware  # noqa: E402

SIZES = (16, 9, 20, 17, 19, 12, 20, 16)
MOMENTUM = fedavg(SGD(0.1, 0.5))


@pytest.fixture(autouse=True)
def fixed_weights():
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        yield


@pytest.fixture
def stacks(monkeypatch):
    """The size of each stack that trained to its end."""
    sizes, train_stacked = [], engine.train_stacked

    def counted(*arguments):
        result = train_stacked(*arguments)
        sizes.append(len(arguments[-1]))
        return result

    monkeypatch.setattr(engine, "train_stacked", counted)
    return sizes


def as_gpu(monkeypatch, free=2**32):
    monkeypatch.setattr(Hardware, "accelerated", True)
    monkeypatch.setattr(Hardware, "free_bytes", lambda _: free)


def clients(sizes=SIZES):
    rng = np.random.default_rng(0)
    return {
        f"c{i}": {"x": rng.normal(size=(n, 16)), "y": rng.integers(0, 3, n), "w": rng.random(n)}
        for i, n in enumerate(sizes)
    }


def trained(net, algorithm=MOMENTUM, data=None, model=None, rounds=1, **settings):
    model = fl.Model(net, **{"loss": "cross_entropy", "metrics": ["accuracy"]} | (model or {}))
    settings = {"batch_size": 4, "epochs": 2} | settings
    sim = fl.Simulation(model, fl.from_clients(data or clients()), algorithm, **settings)
    state = sim.init()
    for _ in range(rounds):
        state, metrics = sim.step(state)
    return state.weights, metrics


def alone(monkeypatch, *arguments, **settings):
    with monkeypatch.context() as patch:
        patch.setattr(plan, "_CACHE_BYTES", 0)
        return trained(*arguments, **settings)


def assert_alike(found, expected):
    for name, weight in expected[0].items():
        np.testing.assert_allclose(found[0][name], weight, rtol=0, atol=2e-5, err_msg=name)
        assert found[0][name].dtype == weight.dtype
    assert found[1] == {name: pytest.approx(value, abs=1e-5) for name, value in expected[1].items()}


def dense(*middle):
    return nn.Sequential(nn.Linear(16, 6), *middle, nn.Tanh(), nn.Linear(6, 3))


def convolutional(*middle):
    layers = nn.Conv2d(1, 4, 3, padding=1), *middle, nn.Tanh(), nn.MaxPool2d(2), nn.Flatten()
    return nn.Sequential(nn.Unflatten(1, (1, 4, 4)), *layers, nn.Linear(16, 3))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(4, 5, batch_first=True), nn.Linear(5, 3)

    def forward(self, x):
        return self.head(self.lstm(x.view(-1, 4, 4))[0][:, -1])


RATES = {f"c{i}": 1 / (1 + i % 3) for i in range(len(SIZES))}
WEIGHTED = {"loss": nn.CrossEntropyLoss(torch.tensor([3.0, 1.0, 0.5])), "sample_weight": "w"}
CASES = {
    "momentum": (dense, MOMENTUM, {}),
    "convolution": (lambda: convolutional(nn.GroupNorm(2, 4)), fedavg(SGD(0.1)), {}),
    "batch_norm": (lambda: convolutional(nn.BatchNorm2d(4)), MOMENTUM, {}),
    "one_row": (lambda: nn.Sequential(nn.BatchNorm1d(16), dense()), fedavg(SGD(0.01)), {}),
    "frozen_and_proximal": (
        lambda: dense(nn.Linear(6, 6).requires_grad_(False)),
        fedprox(WeightDecay(SGD(0.1, 0.5), 0.1), mu=0.3),
        {},
    ),
    "own_norm_and_count": (dense, fedavg(ClipGradients(Adam(0.01, epsilon=1e-3), norm=0.5)), {}),
    "own_rates": (dense, MOMENTUM, {"rate_scale": RATES}),
    "own_corrections": (dense, scaffold(SGD(0.1)), {"rounds": 2}),
    "own_layers": (dense, fedper(SGD(0.1), personal=["2.*"]), {"rounds": 2}),
    "own_buffers": (lambda: convolutional(nn.BatchNorm2d(4)), fedbn(SGD(0.1)), {"rounds": 2}),
    "weights": (dense, MOMENTUM, {"model": WEIGHTED}),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_the_path_for_a_gpu_gives_what_the_cpu_gives(name, monkeypatch, stacks):
    make, algorithm, settings = CASES[name]
    net = make()
    expected = alone(monkeypatch, net, algorithm, **settings)
    as_gpu(monkeypatch)
    assert_alike(trained(net, algorithm, **settings), expected)
    assert stacks == [len(SIZES)] * settings.get("rounds", 1)


def by_position(rows, rng):
    """Sequences of two to four steps of four values, with a class for each step."""
    lengths = rng.integers(2, 5, len(rows["y"]))
    uneven = {name: np.empty(len(lengths), object) for name in "xy"}
    for at, length in enumerate(lengths):
        uneven["x"][at], uneven["y"][at] = rng.normal(size=(length, 4)), rng.integers(0, 3, length)
    return uneven


def frozen_weight():
    layer = nn.Linear(6, 6)
    layer.weight.requires_grad = False
    return layer


PADDED = {
    "dropout_and_writes": (lambda: dense(nn.Dropout(0.25, inplace=True), nn.ReLU(inplace=True)), {}, None),
    "frozen_parts": (
        lambda: dense(frozen_weight(), nn.BatchNorm1d(6).requires_grad_(False).eval()),
        {},
        None,
    ),
    "weights": (dense, WEIGHTED, None),
    "a_sum": (dense, {"loss": nn.CrossEntropyLoss(reduction="sum", label_smoothing=0.1)}, None),
    "weightless_batches": (dense, {"loss": nn.CrossEntropyLoss(torch.tensor([0.0, 0.0, 1.0]))}, None),
    "ignored_ids": (dense, {"loss": nn.CrossEntropyLoss(ignore_index=0)}, None),
    "quantities": (dense, {"loss": "mse", "metrics": ["mae"]}, lambda rows, _: {"y": rows["x"][:, :3]}),
    "ignored_flags": (
        lambda: nn.Sequential(dense(), nn.Linear(3, 1, bias=False)),
        {"loss": "binary_cross_entropy_with_logits", "ignore": 2},
        None,
    ),
    "positions": (
        lambda: nn.Sequential(nn.Linear(4, 6), nn.Dropout1d(0.25), nn.Linear(6, 3)),
        {"class_axis": -1},
        by_position,
    ),
}


@pytest.mark.parametrize("name", PADDED)
def test_uneven_clients_of_a_dense_network_are_padded_and_end_as_they_would_alone(name, monkeypatch, stacks):
    (make, model, change), rng = PADDED[name], np.random.default_rng(0)
    data = {
        key: rows | (change(rows, rng) if change else {}) for key, rows in clients([6, 31, 1, 13, 18]).items()
    }
    # Pinned to one width, as clients must be to share a stack.
    for rows in data.values() if name == "positions" else ():
        rows["x"][0], rows["y"][0] = np.ones((4, 4)), np.arange(4) % 3
    settings = {"data": data, "model": model, "algorithm": fedavg(SGD(0.02, 0.5))}
    assert_alike(trained(net := make(), **settings), alone(monkeypatch, net, **settings))
    assert stacks == [5]


def test_stacks_do_not_depend_on_what_the_engine_met_first(monkeypatch, stacks):
    monkeypatch.setattr(plan, "_CACHE_BYTES", 2**15)
    model, data = fl.Model(dense(nn.PReLU()), "cross_entropy"), fl.from_clients(clients([2] + [32] * 9))
    found = []
    for first in "c0", "c1":
        sim = fl.Simulation(model, data, MOMENTUM, workers=1)
        sim.step(sim.init(), [first])
        stacks.clear()
        sim.step(sim.init(), data.client_ids[1:])
        found.append(list(stacks))
    assert found[0] == found[1] and max(found[0]) < 9


def test_sorted_clients_reach_the_aggregator_in_the_cohorts_order(monkeypatch, stacks):
    seen, data = [], clients([3, 9, 40, 5, 22, 8, 30, 12, 200])

    class Noting(fl.aggregate.Mean):
        def encode(self, reply, memory, client_id, turn):
            seen.append(client_id)
            return reply, memory

    settings = {"algorithm": scaffold(SGD(0.1), aggregator=Noting()), "data": data, "rounds": 2, "epochs": 1}
    found = trained(net := dense(), **settings)
    assert seen == [*data, *data] and stacks == [8, 8]
    assert_alike(found, alone(monkeypatch, net, **settings))


@pytest.mark.slow
def test_a_client_in_several_blocks_is_stacked(monkeypatch, stacks):
    settings = {"data": clients([650, 650, 660]), "model": {"preprocess": dict}, "batch_size": 128}
    expected = alone(monkeypatch, net := dense(), **settings)
    as_gpu(monkeypatch)
    assert_alike(trained(net, **settings), expected)
    assert stacks == [3]


@pytest.mark.slow
def test_a_module_that_vmap_cannot_take_trains_one_client_at_a_time(monkeypatch, stacks):
    expected = alone(monkeypatch, net := Recurrent(), batch_size=8)
    as_gpu(monkeypatch)
    assert_alike(trained(net, batch_size=8), expected)
    assert stacks == []


@pytest.mark.slow
def test_masks_on_a_gpu_do_not_depend_on_the_stacks(monkeypatch, stacks):
    net, before = convolutional(nn.Dropout2d(0.25), nn.Dropout(0.25)), torch.get_rng_state()
    as_gpu(monkeypatch, free=0)
    expected = trained(net)
    as_gpu(monkeypatch)
    assert_alike(trained(net), expected)
    assert stacks == [len(SIZES)]
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(("sizes", "expected"), [([8] * 5, [5]), ([8] * 11 + [9], [12]), ([1, 2, 3, 40], [])])
@pytest.mark.slow
def test_the_cpu_stacks_small_clients_that_share_most_steps(sizes, expected, monkeypatch, stacks):
    net, settings = dense(nn.Dropout(0.25), nn.PReLU()), {"data": clients(sizes), "epochs": 1}
    assert_alike(trained(net, **settings), alone(monkeypatch, net, **settings))
    assert stacks == expected


@pytest.mark.slow
def test_a_stack_holds_no_more_outputs_than_its_bound(stacks):
    # Each client's outputs are 4 MB, held three times, and a stack may take 64 MiB.
    net, data = nn.Sequential(nn.Linear(16, 1), nn.PReLU(), nn.Linear(1, 2000)), clients([500] * 10)
    trained(net, data=data, epochs=1, batch_size=10)
    trained(net, data=data, epochs=1, batch_size=10, model={"metrics": []})
    assert stacks == [5, 5, 10]


@pytest.mark.slow
@pytest.mark.parametrize("weight", [None, torch.tensor([3.0, 1.0, 0.5])])
def test_a_batch_whose_labels_are_all_ignored_does_no_harm_in_a_stack(weight, monkeypatch, stacks):
    net, data = dense(), clients([8] * 4)
    data["c1"]["y"][:4] = -100
    settings = {"data": data, "shuffle": False, "model": {"loss": nn.CrossEntropyLoss(weight)}}
    assert_alike(trained(net, **settings), expected := alone(monkeypatch, net, **settings))
    assert (stacks, expected[1]["rejected"]) == ([4], [])


@pytest.mark.filterwarnings("ignore:dropout")
@pytest.mark.parametrize("rank", [3, 4])
@pytest.mark.parametrize("kind", [nn.Dropout2d, nn.Dropout3d])
def test_dropout_shares_its_draws_along_the_axes_that_torch_does(kind, rank):
    layer, x = kind(0.5), torch.ones([8] * rank)
    expected = layer(x)
    Draws(Hardware(None, torch.device("cpu"))).serve(layer)
    varies = [[bool(y.diff(dim=axis).any()) for axis in range(rank)] for y in (layer(x), expected)]
    assert varies[0] == varies[1]


def test_a_token_past_the_vocabulary_does_not_reach_the_next_client_of_a_stack(stacks):
    net = nn.Sequential(nn.Embedding(5, 2), nn.Flatten(), nn.Linear(4, 3))
    data = {f"c{i}": {"x": np.ones((4, 2), int), "y": np.arange(4) % 3} for i in range(4)}
    trained(net, data=data)
    data["c1"]["x"][2] = 5
    with pytest.raises(fl.FedloomError, match=r'client "c1".*out of range'):
        trained(net, data=data)
    assert stacks == [4]


def test_clients_never_share_the_draws_of_a_generator_in_the_module(stacks):
    net, generator = dense(), torch.Generator()
    net.register_forward_hook(lambda _, x, y: y + 1e-9 * torch.rand(y.shape, generator=generator))
    trained(net, data=clients([4] * 4), epochs=1)
    assert stacks == []


@pytest.mark.slow
def test_a_client_that_is_not_finite_leaves_its_stack_unharmed(monkeypatch, stacks):
    net, data = convolutional(nn.BatchNorm2d(4)), clients([10, 10, 11, 10])
    weights, metrics = alone(monkeypatch, net, data={id: rows for id, rows in data.items() if id != "c1"})
    data["c1"]["x"][5] = 3e38
    as_gpu(monkeypatch)
    four = {"clients": 4, "rejected": ["c1"], "bytes_down": metrics["bytes_down"] * 4 / 3}
    assert_alike(trained(net, data=data), (weights, metrics | four))
    assert stacks == [4]


@pytest.mark.slow
def test_a_stack_that_is_out_of_memory_is_halved_for_good(monkeypatch, stacks):
    settings, tried = {"rounds": 2, "epochs": 1, "data": clients([8] * 8)}, []
    expected = alone(monkeypatch, net := dense(nn.PReLU()), **settings)
    as_gpu(monkeypatch)
    stacked_forward = stacked.stacked_forward

    def with_room_for_two(on, replica, clients, *rest, **named):
        if len(clients) > 2:
            tried.append(len(clients))
            raise torch.cuda.OutOfMemoryError
        return stacked_forward(on, replica, clients, *rest, **named)

    monkeypatch.setattr(stacked, "stacked_forward", with_room_for_two)
    assert_alike(trained(net, **settings), expected)
    assert (tried, stacks) == ([8, 4], [2] * 8)


@dataclass(frozen=True)
class HeavyBall(SGD):
    """Momentum, from a state that holds the parameters of the step before."""

    def init(self, parameters):
        return {"before": parameters}

    def step(self, gradients, state, parameters, extras):
        rate, before = extras["learning_rate"], state["before"]
        moved = {n: w - rate * gradients[n] + self.momentum * (w - before[n]) for n, w in parameters.items()}
        return moved, {"before": parameters}


def test_an_optimizer_may_keep_the_parameters_that_it_was_given(monkeypatch, stacks):
    net, own, data = dense(), fedavg(HeavyBall(0.1, 0.5)), clients([8] * 4)
    expected = alone(monkeypatch, net, MOMENTUM, data)
    assert_alike(alone(monkeypatch, net, own, data), expected)
    assert_alike(trained(net, own, data), expected)
    assert stacks == [4]


class Elsewhere(TorchDispatchMode):
    """Has "meta" stand for a GPU: it refuses to mix devices, and counts what would make the host wait."""

    def __init__(self):
        super().__init__()
        self.transfers, self.mixed = 0, []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [each for each in tree_leaves((args, kwargs)) if torch.is_tensor(each)]
        if len({each.device for each in tensors if each.ndim or each.is_meta}) > 1:
            self.mixed.append(operation)
        if operation is torch.ops.aten._to_copy.default and tensors:
            source = tensors[0]
            if (kwargs.get("device") or source.device) != source.device:
                self.transfers += 1
                if source.is_meta:
                    return torch.ones(source.shape, dtype=source.dtype)
        return operation(*args, **kwargs)


@pytest.mark.slow
@pytest.mark.parametrize("free", [2**32, 0], ids=["stacked", "alone"])
@pytest.mark.parametrize("algorithm", [MOMENTUM, fedavg(Adam(0.1)), scaffold(SGD(0.1))])
def test_steps_stay_on_the_device(algorithm, free, monkeypatch, stacks):
    as_gpu(monkeypatch, free)
    monkeypatch.setattr(Hardware, "place", property(lambda _: torch.device("meta"), lambda *_: None), False)
    monkeypatch.setattr(Hardware, "generator", lambda *_: None)
    net = nn.Sequential(nn.Linear(16, 3), nn.BatchNorm1d(3), nn.Dropout(0.5))
    model, transfers = fl.Model(net, metrics=["accuracy"], **WEIGHTED), []
    for steps in (1, 3):
        with Elsewhere() as mode:
            data = fl.from_clients(clients([4 * steps] * 6 + [4 * steps - 2]))
            sim = fl.Simulation(model, data, algorithm, batch_size=4, workers=1)
            state, _ = sim.step(sim.init())
            sim.evaluate(state, data["c0"])
            assert sim.export(state)[0].weight.is_cpu
        assert mode.mixed == []
        transfers.append(mode.transfers)
    assert transfers[0] == transfers[1] > 0
    assert stacks == ([7, 7] if free else [])
    assert WEIGHTED["loss"].weight.is_cpu


def test_cudnn_is_deterministic_only_while_the_module_runs(monkeypatch):
    as_gpu(monkeypatch)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    net, seen = dense(), set()

    def settings():
        return torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark

    net.register_forward_hook(lambda *_: seen.add(settings()))
    trained(net, data=clients([4, 4]))
    assert (seen, settings()) == ({(True, False)}, (False, True))


def test_a_device_that_cannot_be_used_is_named():
    with pytest.raises(fl.FedloomError, match='device is "gpu:99", but torch sees only cpu'):
        trained(dense(), device="cuda:99")
    with pytest.raises(fl.FedloomError, match="no values"):
        trained(dense().to("meta"))
    with pytest.raises(fl.FedloomError, match="on cpu and meta"):
        trained(dense(nn.Linear(6, 6, device="meta")))
