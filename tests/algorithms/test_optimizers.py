import keras
import numpy as np
import pytest

import fedloom as fl
from fedloom.optim import SGD, Adagrad, Adam, AdamW, ClipGradients, Proximal, RMSprop, WeightDecay, Yogi

RNG = np.random.default_rng(0)
START = {"a": RNG.normal(size=(3, 2)).astype(np.float32), "b": RNG.normal(size=4).astype(np.float32)}
GRADIENTS = [
    {name: RNG.normal(size=w.shape).astype(np.float32) for name, w in START.items()} for _ in range(5)
]


def descend(optimizer, convert=np.array):
    parameters = {name: convert(w) for name, w in START.items()}
    state = optimizer.init(parameters)
    for gradients in GRADIENTS:
        gradients = {name: convert(g) for name, g in gradients.items()}
        parameters, state = optimizer.step(gradients, state, parameters, optimizer.extras(0))
    return [np.asarray(w) for w in parameters.values()]


def assert_all_close(found, expected):
    for one, other in zip(found, expected, strict=True):
        assert one.dtype == np.float32
        np.testing.assert_allclose(one, other, atol=1e-5)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (AdamW(0.1, weight_decay=0.2), lambda: keras.optimizers.AdamW(0.1, weight_decay=0.2)),
        (ClipGradients(SGD(0.1), norm=3), lambda: keras.optimizers.SGD(0.1, global_clipnorm=3.0)),
        (ClipGradients(Adam(0.1), value=0.5), lambda: keras.optimizers.Adam(0.1, clipvalue=0.5)),
    ],
)
def test_equals_keras(ours, theirs):
    variables, optimizer = [keras.Variable(w) for w in START.values()], theirs()
    for gradients in GRADIENTS:
        optimizer.apply([keras.ops.convert_to_tensor(g) for g in gradients.values()], variables)
    assert_all_close(descend(ours), [variable.numpy() for variable in variables])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ours", "name", "settings"),
    [
        (RMSprop(0.1, 0.8, 0.01), "RMSprop", {"alpha": 0.8, "eps": 0.01}),
        (WeightDecay(SGD(0.1, 0.9), 0.3), "SGD", {"momentum": 0.9, "weight_decay": 0.3}),
    ],
)
def test_equals_torch(ours, name, settings):
    torch = pytest.importorskip("torch")
    parameters = [torch.tensor(w, requires_grad=True) for w in START.values()]
    optimizer = getattr(torch.optim, name)(parameters, lr=0.1, **settings)
    for gradients in GRADIENTS:
        for parameter, gradient in zip(parameters, gradients.values(), strict=True):
            parameter.grad = torch.tensor(gradient)
        optimizer.step()
    assert_all_close(descend(ours), [parameter.detach().numpy() for parameter in parameters])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "make"), [("jax.numpy", "array"), ("torch", "tensor"), ("tensorflow", "constant")]
)
def test_every_optimizer_gives_the_same_on_every_framework(module, make):
    convert = getattr(pytest.importorskip(module), make)
    for optimizer in [
        SGD(0.1, 0.9),
        AdamW(0.1),
        Yogi(0.1),
        Adagrad(0.1),
        RMSprop(0.1),
        Proximal(Adam(0.1), 0.5),
        WeightDecay(SGD(0.1), 0.1),
        ClipGradients(SGD(0.1), norm=1),
        ClipGradients(SGD(0.1), value=0.3),
    ]:
        assert_all_close(descend(optimizer, convert), descend(optimizer))


def test_a_norm_is_not_elementwise_however_deep_it_is():
    assert Proximal(WeightDecay(ClipGradients(SGD(1), value=1), 0.1), 1).elementwise
    assert not Proximal(WeightDecay(ClipGradients(SGD(1), norm=1), 0.1), 1).elementwise


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ClipGradients(SGD(1)), "either norm or value"),
        (lambda: ClipGradients(SGD(1), norm=0), "norm must be"),
        (lambda: WeightDecay(0.1, SGD(1)), "one of fedloom's"),
        (lambda: Proximal(SGD(1), -1), "mu must be"),
        (lambda: RMSprop(0.1, rho=1), "rho must be"),
    ],
)
def test_bad_settings_are_named(make, message):
    with pytest.raises(fl.FedloomError, match=message):
        make()
