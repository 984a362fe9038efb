"""Random programs end, on every path of the torch engine, where a plain loop with torch.optim does."""

from collections import Counter

import numpy as np
import pytest

import fedloom as fl

torch = pytest.importorskip("torch")
from fedloom.engines.torch import dense, engine, plain, stacked  # noqa: E402
from fedloom.engines.torch.hardware import Hardware  # noqa: E402
from tests.training.torch_draws import ATTACHMENTS, OPTIMIZERS, draw_model, pick  # noqa: E402

pytestmark = pytest.mark.slow
BATCH = 4


@pytest.fixture
def paths(monkeypatch):
    """Counts the times that each path was taken."""
    counts = Counter()

    def count(owner, name, path):
        function = getattr(owner, name)

        def counted(*arguments, **named):
            result = function(*arguments, **named)
            counts[path] += 1
            return result

        monkeypatch.setattr(owner, name, counted)

    count(stacked._Stack, "_mapped", "stacked")
    count(dense.DenseLayers, "step", "padded")
    count(engine.TorchEngine, "_train_alone", "alone")
    count(plain.PlainEngine, "_train", "plain")
    return counts


def as_gpu(monkeypatch):
    monkeypatch.setattr(Hardware, "accelerated", True)
    monkeypatch.setattr(Hardware, "free_bytes", lambda _: 2**32)


def weights_of(net):
    return {name: each.data for name, each in (*net.named_parameters(), *net.named_buffers())}


def plain_loop(build, weights, rows, epochs, make_optimizer, norm=None, mu=0.0, epsilon=None):
    net, loss = build()
    for name, each in weights_of(net).items():
        each.copy_(torch.tensor(weights[name]))
    trained = [each for each in net.parameters() if each.requires_grad]
    starts, optimizer = (
        [each.detach().clone() for each in trained],
        make_optimizer([{"params": p} for p in trained]),
    )
    for x, y in epochs * list(zip(*(torch.tensor(rows[name]).split(BATCH) for name in "xy"), strict=True)):
        optimizer.zero_grad()
        value = loss(net(x.clone()), y)
        if mu:
            value = value + mu / 2 * sum((p - s).square().sum() for p, s in zip(trained, starts, strict=True))
        value.backward()
        if norm:
            torch.nn.utils.clip_grad_norm_(trained, norm)
        for group in optimizer.param_groups if epsilon else ():
            # torch adds Adam's epsilon after it corrects for bias, and fedloom before.
            count = float(optimizer.state[group["params"][0]].get("step", 0)) + 1
            group["eps"] = epsilon / (1 - 0.999**count) ** 0.5
        optimizer.step()
    return {name: each.numpy() for name, each in weights_of(net).items()}


def check(rng, counts, attach=None, device=None):
    """Two rounds of one random program. Each client of the reference builds the network afresh."""
    build, rows = draw_model(rng, attach)
    optimizer, make_optimizer, settings = pick(rng, OPTIMIZERS)
    sizes = rng.choice(pick(rng, ([8], [11], [3, 6, 8, 11], [6, 8, 8, 8])), pick(rng, counts))
    data, epochs = {f"c{i}": rows(size) for i, size in enumerate(sizes)}, pick(rng, (1, 2))
    # Clipping that never clips has each update handed over, where the plain mean has the engine add them up.
    algorithm = fl.algorithms.fedavg(optimizer, aggregator=pick(rng, (None, fl.aggregate.Clip(1e6))))
    net, loss = build()
    sim = fl.Simulation(
        fl.Model(net, loss), fl.from_clients(data), algorithm,
        batch_size=BATCH, epochs=epochs, shuffle=False, workers=pick(rng, (1, 2, 3)), device=device,
    )  # fmt: skip
    state = sim.init()
    for _ in range(2):
        ends = [
            plain_loop(build, state.weights, x, epochs, make_optimizer, **settings) for x in data.values()
        ]
        sim.evaluate(state, data["c0"])
        state, _ = sim.step(state)
        for name, weight in state.weights.items():
            expected = np.average(np.stack([end[name] for end in ends]), 0, sizes)
            atol = 0.5 if weight.dtype.kind == "i" else 2e-5
            np.testing.assert_allclose(weight, expected, rtol=2e-4, atol=atol, err_msg=f"{name} of {net}")
    torch.testing.assert_close(weights_of(net), weights_of(build()[0]), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("on_gpu", "counts", "path"),
    [
        (False, (1, 2, 3), "alone"),
        (False, (8, 9), "stacked"),
        (False, (2, 5), "padded"),
        (True, (1,), "alone"),
        (True, (3, 8), "stacked"),
    ],
)
def test_known_layers(on_gpu, counts, path, paths, monkeypatch):
    if on_gpu:
        as_gpu(monkeypatch)
    # Some draws cannot be stacked. They are checked too, but do not count.
    reached = 0
    for draw in range(60):
        before = paths[path]
        check(np.random.default_rng([draw, on_gpu, *counts]), counts)
        if (reached := reached + (paths[path] > before)) == 8:
            break
    assert reached == 8
    assert not paths["plain"]


@pytest.mark.parametrize("attach", ATTACHMENTS)
def test_anything_else(attach, paths, monkeypatch):
    for draw, counts in enumerate([(8,), (1, 2, 3)]):
        if draw:
            as_gpu(monkeypatch)
        check(np.random.default_rng([draw, *attach.__name__.encode()]), counts, attach)
    assert set(paths) == {"plain"}
