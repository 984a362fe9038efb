"""The caller's autocast reaches every client's forward pass, on every path, as in a plain loop under autocast."""

import copy

import numpy as np
import pytest

import fedloom as fl

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402

from tests.training.test_torch_stacks import Recurrent, clients, convolutional, dense  # noqa: E402

SGD = fl.optim.SGD(0.1)


class Own(nn.Linear):
    def forward(self, x):
        return super().forward(x)


NETS = {
    "padded": dense,
    "mapped": lambda: dense(nn.LayerNorm(6)),
    "convolution": convolutional,
    "large": lambda: nn.Sequential(nn.Linear(16, 512), nn.Tanh(), nn.Linear(512, 512), nn.Linear(512, 3)),
    "own": lambda: Own(16, 3),
}


@pytest.fixture(autouse=True)
def fixed_weights():
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        yield


def simulation(net, sizes, algorithm=None, **settings):
    model, data = fl.Model(net, "cross_entropy", ["accuracy"]), fl.from_clients(clients(sizes))
    settings = {"batch_size": 4, "workers": 2, "shuffle": False} | settings
    return fl.Simulation(model, data, algorithm or fl.algorithms.fedavg(SGD), **settings)


def plain_loop(net, rows, kind):
    net = copy.deepcopy(net)
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    for x, y in zip(*(torch.tensor(rows[name], device=kind).split(4) for name in "xy"), strict=True):
        optimizer.zero_grad()
        with torch.autocast(kind, torch.bfloat16):
            loss = nn.functional.cross_entropy(net(x.float()), y)
        loss.backward()
        optimizer.step()
    return flat({name: each.cpu().numpy() for name, each in net.state_dict().items()})


def flat(weights):
    return np.concatenate([each.ravel() for each in weights.values()])


def check(name, sizes, kind="cpu"):
    sim = simulation(net := NETS[name]().to(kind), sizes)
    with torch.autocast(kind, torch.bfloat16):
        state, _ = sim.step(start := sim.init())
        halved = sim.predict(state, clients()["c0"])
    expected = np.average([plain_loop(net, rows, kind) for rows in clients(sizes).values()], 0, sizes)
    found, wide, step = flat(state.weights), flat(sim.step(start)[0].weights), flat(start.weights) - expected
    # bfloat16 has eight bits, and paths round at different places.
    assert found.dtype == np.float32 and np.linalg.norm(found - expected) < 2**-7 * np.linalg.norm(step)
    assert np.linalg.norm(found - wide) > 2**-13 * np.linalg.norm(step)
    np.testing.assert_array_equal(halved, torch.tensor(halved).bfloat16().float())


@pytest.mark.parametrize("sizes", [(10,), (12,) * 4])
@pytest.mark.parametrize("name", NETS)
def test_a_round_equals_a_plain_loop(name, sizes):
    check(name, sizes)


@pytest.mark.slow
@pytest.mark.parametrize("make", [dense, Recurrent])
@pytest.mark.parametrize(
    "settings",
    [
        {"algorithm": fl.algorithms.moon(SGD)},
        {"algorithm": fl.algorithms.ditto(SGD)},
        {"privacy": fl.privacy.DPSGD(1.0, noise_multiplier=0)},
    ],
    ids=["moon", "ditto", "dpsgd"],
)
def test_other_methods_stay_close_to_float32_whatever_the_threads(make, settings, tmp_path):
    net, sizes = make(), (8, 8, 12)
    wide = simulation(net, sizes, **settings)
    with torch.autocast("cpu"):
        one, two = (
            simulation(net, sizes, workers=n, **settings).run(2, out=tmp_path / str(n)) for n in (1, 2)
        )
    np.testing.assert_allclose(flat(one.state.weights), flat(two.state.weights), atol=1e-6)
    expected = flat(wide.run(2).state.weights)
    apart = np.linalg.norm(flat(two.state.weights) - expected) / np.linalg.norm(
        flat(wide.init().weights) - expected
    )
    assert 2**-13 < apart < 2**-4


def test_float16_is_refused():
    sim = simulation(dense(), (4,))
    with torch.autocast("cpu", torch.float16), pytest.raises(fl.FedloomError, match=r"dtype=torch\.bfloat16"):
        sim.step(sim.init())
