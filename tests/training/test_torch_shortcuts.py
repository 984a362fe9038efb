"""The quicker ways on the CPU give what torch's own layers and optimizer give."""

import copy

import numpy as np
import pytest

import fedloom as fl
from fedloom.optim import SGD, Proximal, WeightDecay

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402
from torch.nn import functional  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

from fedloom.engines import fourier  # noqa: E402
from fedloom.engines.torch import descent, shortcuts  # noqa: E402


@pytest.fixture(autouse=True)
def fixed_weights():
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        yield


@pytest.fixture
def taken(monkeypatch):
    """Has small layers take the shortcuts too, and collects the names of those that training took."""
    names, convolve, step = set(), shortcuts.convolve, descent.InPlace.step

    def convolving(*arguments):
        names.add("fourier")
        return convolve(*arguments)

    def stepping(*arguments):
        names.update(product.name for product in arguments[-1])
        step(*arguments)

    monkeypatch.setattr(shortcuts, "_LARGE_WEIGHT", 1)
    monkeypatch.setattr(fourier, "pays", lambda *_: True)
    monkeypatch.setattr(shortcuts, "convolve", convolving)
    monkeypatch.setattr(descent.InPlace, "step", stepping)
    return names


def assert_trains_as_torch_does(net, momentum=0.0, decay=0.0, mu=0.0, x=None):
    x, y, twin = torch.randn(12, 2, 6, 6) if x is None else x, torch.arange(12) % 3, copy.deepcopy(net)
    algorithm = fl.algorithms.fedavg(Proximal(WeightDecay(SGD(0.1, momentum), decay), mu))
    clients = fl.from_clients({"a": {"x": x.numpy(), "y": y.numpy()}})
    sim = fl.Simulation(fl.Model(net, "cross_entropy"), clients, algorithm, batch_size=4, shuffle=False)
    state, _ = sim.step(sim.init())

    optimizer = torch.optim.SGD(twin.parameters(), 0.1, momentum, weight_decay=decay)
    for inputs, labels in zip(x.split(4), y.split(4), strict=True):
        optimizer.zero_grad()
        pairs = zip(twin.parameters(), net.parameters(), strict=True)
        pull = sum((now - start.detach()).square().sum() for now, start in pairs)
        (functional.cross_entropy(twin(inputs), labels) + mu / 2 * pull).backward()
        optimizer.step()
    for name, weight in state.weights.items():
        np.testing.assert_allclose(weight, twin.state_dict()[name], rtol=0, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    ("image", "kernel", "padding"),
    [
        ((14, 14), (5, 5), (2, 2)),
        ((7, 10), (3, 4), (0, 1)),
        ((2, 3), (5, 5), (2, 2)),
        ((5, 4), (2, 1), (3, 2)),
        ((1, 6), (1, 6), (0, 0)),
    ],
)
def test_a_convolution_through_spectra_and_its_gradients(image, kernel, padding, layout):
    arguments = [torch.randn(shape, requires_grad=True) for shape in ((2, 3, *image), (4, 3, *kernel), (4,))]
    found, expected = (
        shortcuts.convolve(*arguments, padding, layout),
        functional.conv2d(*arguments, 1, padding),
    )
    assert found.is_contiguous(memory_format=layout)
    slope = torch.randn_like(expected)
    torch.testing.assert_close(
        *((y, *torch.autograd.grad(y, arguments, slope)) for y in (found, expected)), rtol=1e-5, atol=5e-5
    )


def test_spectra_are_only_for_wide_kernels_over_many_channels():
    assert fourier.pays((32, 64, 16, 16), (64, 64, 5, 5), (2, 2))
    assert not fourier.pays((32, 64, 16, 16), (64, 64, 3, 3), (1, 1))
    assert not fourier.pays((32, 3, 16, 16), (64, 3, 5, 5), (2, 2))
    assert not fourier.pays((4096, 64, 16, 16), (64, 64, 5, 5), (2, 2))


def convolutional(**settings):
    layers = nn.Conv2d(2, 4, **{"kernel_size": 3} | settings), nn.ReLU(inplace=True), nn.MaxPool2d(2)
    width = nn.Sequential(*layers)(torch.zeros(1, 2, 6, 6)).numel()
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(width, 3))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("settings", "by_spectra"),
    [
        ({"padding": 1}, True),
        ({"padding": "same", "kernel_size": (3, 5)}, True),
        ({"padding": "valid"}, True),
        ({"bias": False}, False),
        ({"padding": "same", "kernel_size": 2}, False),
        ({"padding": 1, "padding_mode": "reflect"}, False),
        ({"stride": 2}, False),
        ({"dilation": 2}, False),
        ({"groups": 2}, False),
    ],
)
def test_convolutions(settings, by_spectra, taken):
    assert_trains_as_torch_does(convolutional(**settings))
    assert ("fourier" in taken) == by_spectra


def test_blank_images_leave_a_bias_of_zero_alone(taken):
    net = convolutional()
    nn.init.zeros_(net[0].bias)
    x = torch.zeros(12, 2, 6, 6)
    x[..., 0, 0] = torch.randn(12, 2)
    assert_trains_as_torch_does(net, x=x)
    assert "4.weight" in taken


def test_a_convolution_without_a_bias_goes_through_spectra_before_a_normalisation(taken):
    net = convolutional(bias=False)
    assert_trains_as_torch_does(net.insert(1, nn.GroupNorm(2, 4)))
    assert "fourier" in taken


def test_a_hook_on_a_relu_sees_it_before_the_pooling():
    net, shapes = convolutional(), set()
    net[1].register_forward_hook(lambda _, x, y: shapes.add(y.shape[2:]))
    assert_trains_as_torch_does(net)
    assert shapes == {(4, 4)}


def test_a_first_convolution_over_one_channel_has_its_channels_last(monkeypatch):
    net = nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten(), nn.Linear(8, 3))
    strides, flatten = [], nn.Flatten.forward
    monkeypatch.setattr(
        nn.Flatten, "forward", lambda layer, y: strides.append(y.stride(1)) or flatten(layer, y)
    )
    clients = fl.from_clients({"a": {"x": np.ones((3, 1, 4, 4)), "y": np.arange(3)}})
    sim = fl.Simulation(fl.Model(net, "cross_entropy"), clients, fl.algorithms.fedavg(SGD(0.1)))
    sim.step(sim.init())
    assert strides[-1] == 1


@pytest.mark.parametrize("momentum", [0.0, 0.5])
def test_a_dense_layer_whose_gradient_is_never_made(momentum, taken):
    net = nn.Sequential(nn.Flatten(), nn.Linear(72, 8), nn.ReLU(inplace=True), nn.Sequential(nn.Linear(8, 3)))
    assert_trains_as_torch_does(net, momentum, decay=0.1, mu=0.3)
    assert taken == {"1.weight", "3.0.weight"}


class Reused(nn.Module):
    """A dense layer's weight that is used in every way: twice, by itself, as an input, and in a gradient."""

    def __init__(self, way):
        super().__init__()
        self.way, self.first, self.again, self.head = way, nn.Linear(72, 8), nn.Linear(8, 8), nn.Linear(8, 3)

    def forward(self, x):
        x = self.first(x.flatten(1)).tanh()
        if self.way == "twice":
            x = self.again(self.again(x).tanh()) @ self.again.weight
        elif self.way == "as_input":
            x = x @ self.again(self.again.weight)
        elif self.way == "checkpoint":
            x = checkpoint(self.again, x, use_reentrant=False)
        elif self.way == "swapped":
            x = torch.func.functional_call(self.again, {"weight": 2 * self.again.weight}, x) + self.again(x)
        elif self.way == "nested" and self.training:
            # As in an equilibrium model, the backward pass takes a gradient of its own.
            z = x.detach().requires_grad_()
            inner, x = self.again(z), self.again(x)
            x.register_hook(lambda g: g + torch.autograd.grad(inner, z, g)[0])
        elif self.training:
            x = x + torch.autograd.grad(self.again(x).tanh().sum(), x, create_graph=True)[0]
        return self.head(x)


@pytest.mark.parametrize("way", ["twice", "as_input", "checkpoint", "swapped", "nested", "gradient"])
def test_a_weight_that_is_used_in_other_ways_takes_no_shortcut(way, taken):
    assert_trains_as_torch_does(Reused(way), 0.5, decay=0.1, mu=0.3)
    assert not taken
