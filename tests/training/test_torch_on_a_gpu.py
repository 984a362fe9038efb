"""The torch engine on a real GPU, against the CPU. FEDLOOM_TEST_DEVICE=cpu rehearses these with none."""

import os

import numpy as np
import pytest

import fedloom as fl

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402

from tests.training import test_torch_autocast, test_torch_plain_loop  # noqa: E402
from tests.training import test_torch_stacks as stacks  # noqa: E402
from tests.training.torch_draws import ATTACHMENTS  # noqa: E402

DEVICE = os.environ.get("FEDLOOM_TEST_DEVICE") or ("gpu" if torch.cuda.is_available() else None)
KIND = "cpu" if DEVICE == "cpu" else "cuda"
pytestmark = [pytest.mark.slow, pytest.mark.skipif(DEVICE is None, reason="there is no GPU")]


@pytest.fixture(autouse=True)
def exact(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.manual_seed(0)


@pytest.mark.parametrize("draw", range(24))
def test_known_layers(draw):
    test_torch_plain_loop.check(np.random.default_rng(draw), (1, 3, 8), device=DEVICE)


@pytest.mark.parametrize("attach", ATTACHMENTS)
def test_anything_else(attach):
    test_torch_plain_loop.check(np.random.default_rng([*attach.__name__.encode()]), (2,), attach, DEVICE)


@pytest.mark.parametrize("name", stacks.CASES)
def test_algorithms(name):
    make, algorithm, settings = stacks.CASES[name]
    expected = stacks.trained(net := make(), algorithm, **settings)
    stacks.assert_alike(stacks.trained(net, algorithm, **settings, device=DEVICE), expected)


@pytest.mark.parametrize("name", test_torch_autocast.NETS)
def test_autocast(name):
    test_torch_autocast.check(name, (12,) * 4, KIND)


@pytest.mark.parametrize("make", [lambda: stacks.dense(nn.Dropout()), stacks.convolutional, stacks.Recurrent])
def test_a_module_stays_on_its_device_and_its_run_repeats(make):
    sim = fl.Simulation(
        fl.Model(make().to(KIND), "cross_entropy"), fl.from_clients(stacks.clients()), stacks.MOMENTUM
    )
    assert sim.device.startswith(DEVICE)
    first, again = (sim.run(2).state for _ in range(2))
    np.testing.assert_equal(first.weights, again.weights)
    assert {each.device.type for each in sim.export(first).parameters()} == {KIND}
