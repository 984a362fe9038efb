"""What the VAE and the GAN share: their rounds, their convolutions, and the user's own networks."""

import copy
import hashlib
import pickle

import keras
import numpy as np
import pytest

import fedloom as fl
from fedloom.engines.keras.known import is_known_layer
from fedloom.generative import ClassGaussian, ConditionalGAN, ConditionalVAE, Generator, federated, networks
from fedloom.generative.scaling import ImageScaling
from fedloom.keras_private import layers_in

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.slow

OWN = {"noise_size": 3, "labels": [0, 1], "value_range": (0, 1)}


class Mlp(torch.nn.Module):
    def __init__(self, inputs, outputs, *last, middle=None):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(inputs + outputs)
            first, second = torch.nn.Linear(inputs + 2, 8), torch.nn.Linear(8, outputs)
        self.layers = torch.nn.Sequential(first, middle or torch.nn.ELU(), second, *last)

    def forward(self, values, labels):
        return self.layers(torch.cat([values.flatten(1), labels], 1))


def keras_mlp(shape, outputs, activation=None):
    values, labels = keras.Input(shape), keras.Input((2,))
    hidden = keras.layers.Concatenate()([keras.layers.Flatten()(values), labels])
    first = keras.initializers.GlorotUniform(seed=outputs)
    hidden = keras.layers.BatchNormalization()(keras.layers.Dense(8, kernel_initializer=first)(hidden))
    return keras.Model(
        [values, labels], keras.layers.Dense(outputs, activation, kernel_initializer=first)(hidden)
    )


def clients(count=2):
    rng = np.random.default_rng(0)
    return fl.from_clients({i: (rng.random((5, 2, 2), np.float32), np.full(5, i % 2)) for i in range(count)})


@pytest.fixture
def batches(monkeypatch):
    """Every batch that is drawn, in order."""
    drawn, draw = [], federated.Method.batch

    def recorded(*arguments):
        batch = draw(*arguments)
        drawn.append({name: torch.tensor(column) for name, column in batch.items()})
        return batch

    monkeypatch.setattr(federated.Method, "batch", recorded)
    return drawn


def adam(method, *modules):
    parameters = [each for module in modules for each in module.parameters()]
    rule = method.optimizer
    return torch.optim.Adam(parameters, rule.learning_rate, (rule.beta_1, rule.beta_2), eps=1e-7)


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def told(discriminator, rows, batch, is_real):
    logits = discriminator(rows.reshape(-1, 2, 2) + batch["jitter"], batch["y"])
    return torch.nn.functional.binary_cross_entropy_with_logits(logits, torch.full_like(logits, is_real))


def assert_is_average(generator, states):
    """The first round's weights, moved 10/11 of the way to the second's, and then 10/12 to the third's."""
    for name, array in generator.weights.items():
        expected = states[0][name]
        for round, state in enumerate(states[1:], 1):
            expected = expected.lerp(state[name], 10 / (round + 10))
        np.testing.assert_allclose(array, expected, atol=2e-5)


def test_a_federated_gans_rounds_are_central_steps_on_the_cohorts_rows(batches):
    g, d, states = Mlp(3, 4, torch.nn.Tanh()), Mlp(4, 1), []
    own = {"generator": g, "discriminator": d}
    gan = ConditionalGAN.train_federated(clients(), rounds=3, networks=own, workers=1, **OWN)
    of_g, of_d = (adam(gan._method(gan.design), part) for part in (g, d))
    for *cohort, server in zip(batches[::3], batches[1::3], batches[2::3], strict=True):
        assert sorted(batch["y"].mean(0).tolist() for batch in cohort) == [[0, 1], [1, 0]]
        assert "x" not in server
        losses = [told(d, b["x"], b, 1) + told(d, g(b["noise"], b["y"]), b, 0) for b in cohort]
        descend(of_d, sum(losses) / 2)
        descend(of_g, told(d, g(server["noise"], server["y"]), server, 1))
        states.append(copy.deepcopy(g.state_dict()))
    assert_is_average(gan, states)
    # Six visits. The discriminator has 65 weights and the generator 84, of four bytes each.
    assert (gan.bytes_up, gan.bytes_down) == (6 * 65 * 4, 6 * (65 + 84) * 4)


def test_on_a_pool_each_of_a_gans_networks_descends_its_own_loss(batches):
    g, d = Mlp(3, 4, torch.nn.Tanh()), Mlp(4, 1)
    own = {"generator": g, "discriminator": d}
    gan = ConditionalGAN.train(clients().pooled(), steps=3, networks=own, noise_size=3)
    optimizer = adam(gan._method(gan.design), g, d)
    for batch in batches:
        optimizer.zero_grad()
        made = g(batch["noise"], batch["y"])
        told(d, made, batch, 1).backward(inputs=list(g.parameters()))
        (told(d, batch["x"], batch, 1) + told(d, made.detach(), batch, 0)).backward()
        optimizer.step()
    assert (len(batches), gan.trained_on) == (3, "pool")
    assert_is_average(gan, [g.state_dict()])


def test_a_federated_vae_ascends_the_evidence_lower_bound(batches):
    from torch.distributions import Normal, kl_divergence

    encoder, decoder, states = Mlp(4, 6), Mlp(3, 4, torch.nn.Tanh()), []
    own = {"encoder": encoder, "decoder": decoder}
    vae = ConditionalVAE.train_federated(clients(), rounds=3, networks=own, workers=1, **OWN)
    method = vae._method(vae.design)
    optimizer = adam(method, encoder, decoder)
    for cohort in zip(batches[::2], batches[1::2], strict=True):
        x, y, noise = (torch.cat([batch[name] for batch in cohort]) for name in ("x", "y", "noise"))
        mean, log_variance = encoder(x, y).chunk(2, 1)
        code = Normal(mean, log_variance.exp().sqrt())
        rows = Normal(decoder(code.mean + code.stddev * noise, y), method.objective.deviation)
        bound = rows.log_prob(x.flatten(1)).sum(1) - kl_divergence(code, Normal(0, 1)).sum(1)
        descend(optimizer, -bound.mean())
        states.append(copy.deepcopy(decoder.state_dict()))
    assert_is_average(vae, states)


def test_a_generator_of_any_kind_has_the_digest_of_its_clients_ids():
    own = {"encoder": Mlp(4, 6), "decoder": Mlp(3, 4)}
    vae = ConditionalVAE.train_federated(clients().select([1, 0]), rounds=1, networks=own, **OWN)
    expected = hashlib.sha256(b'["0", "1"]').hexdigest()[:16]
    assert vae.population == ClassGaussian.train_federated(clients()).population == expected


def test_a_saved_convolutional_generator_is_dense_layers_and_then_convolutions_with_pixel_shuffles(tmp_path):
    """Files depend on this: three channels first, at a size that is cropped from 20 by 20."""
    functional, rng = torch.nn.functional, np.random.default_rng(0)
    design = networks.Design((3, 17, 19), 2, True, 4, "convolutional")
    shapes = {"0": (6, 128), "1": (128, 5 * 5 * 32), "conv2d": (2, 2, 32, 64), "conv2d_1": (2, 2, 16, 12)}
    weights = {f"{name}/kernel": rng.normal(0, 0.15, shape) for name, shape in shapes.items()}
    weights |= {f"{name}/bias": rng.normal(0, 0.1, shape[-1]) for name, shape in shapes.items()}
    scaling = ImageScaling(np.array([-1.0, 1.0]))
    ConditionalVAE((0, 1), design.row_shape, np.dtype("float32"), scaling, weights, design).save(
        tmp_path / "vae"
    )

    w = {name: torch.tensor(array) for name, array in weights.items()}
    code = torch.tensor(np.c_[np.random.default_rng(1).standard_normal((2, 4), np.float32), np.eye(2)])
    values = functional.leaky_relu(code @ w["0/kernel"] + w["0/bias"], 0.2) @ w["1/kernel"] + w["1/bias"]
    values = values.reshape(2, 5, 5, 32).permute(0, 3, 1, 2)
    for name in "conv2d", "conv2d_1":
        padded = functional.pad(functional.leaky_relu(values, 0.2), (0, 1, 0, 1))
        values = functional.conv2d(padded, w[f"{name}/kernel"].permute(3, 2, 0, 1), w[f"{name}/bias"])
        values = functional.pixel_shuffle(values.unflatten(1, (4, -1)).transpose(1, 2).flatten(1, 2), 2)
    made = Generator.load(tmp_path / "vae")([0, 1], np.random.default_rng(1))
    np.testing.assert_allclose(made, values[..., :17, :19].tanh(), atol=1e-5)

    parts = {"a": networks.maker(design, "a"), "b": networks.encoder(design, "b", rng)}
    model = networks.joined(parts | {"c": networks.discriminator(design, "c", rng)})
    assert all(map(is_known_layer, layers_in(model))), "the JAX engine's fast convolutions are off"


def test_a_vae_learns_where_each_class_is_bright_with_channels_first():
    y, x = np.arange(30) % 3, np.zeros((30, 3, 5, 7), np.uint8)
    x[np.arange(30), y, :, :3] = 200
    made = ConditionalVAE.train({"x": x, "y": y}, steps=100).sample([0, 1, 2])
    assert made.dtype == np.uint8
    np.testing.assert_allclose(made, x[:3], atol=50)


def test_a_vae_keeps_a_tables_spread_and_correlation():
    rng, y = np.random.default_rng(0), np.arange(1000) % 2
    x = rng.multivariate_normal([0, 0, 0], [[1, 0.8, 0], [0.8, 1, 0], [0, 0, 1]], 1000) + 2 * y[:, None]
    made = ConditionalVAE.train({"x": x, "y": y}, steps=500).sample([1] * 2000)
    np.testing.assert_allclose(made.mean(axis=0), 2, atol=0.3)
    np.testing.assert_allclose(np.cov(made.T), np.cov(x[y == 1].T), atol=0.3)


@pytest.mark.parametrize("framework", ["keras", "torch"])
def test_own_networks_are_left_unchanged_and_their_weights_load_into_a_new_one(framework, tmp_path):
    def decoder(outputs=4):
        if framework == "keras":
            return keras_mlp((3,), outputs, "tanh")
        return Mlp(3, outputs, torch.nn.Tanh(), middle=torch.nn.BatchNorm1d(8))

    def values(network):
        return network.get_weights() if framework == "keras" else list(network.state_dict().values())

    own = {"encoder": keras_mlp((2, 2), 6) if framework == "keras" else Mlp(4, 6), "decoder": decoder()}
    vae = ConditionalVAE.train_federated(clients(), rounds=2, networks=own, **OWN)
    assert all(map(np.array_equal, values(own["decoder"]), values(decoder())))
    assert next(array for name, array in vae.weights.items() if name.endswith("mean")).any()
    vae.save(path := tmp_path / "vae")
    for other in ConditionalVAE.load(path, network=decoder()), pickle.loads(pickle.dumps(vae)):
        np.testing.assert_array_equal(other.sample([0, 1]), vae.sample([0, 1]))
    with pytest.raises(fl.FedloomError, match=r"load\(path, network=decoder\)"):
        ConditionalVAE.load(path)
    with pytest.raises(fl.FedloomError, match=r"give 4 numbers a row, but .* \(5,\)"):
        ConditionalVAE.load(path, network=decoder(5))


@pytest.mark.parametrize(
    ("generator", "discriminator", "message"),
    [
        (lambda: Mlp(3, 4, torch.nn.Sigmoid()), lambda: Mlp(4, 1), "no negative values.* tanh"),
        (lambda: Mlp(3, 4), lambda: Mlp(4, 1, torch.nn.Sigmoid()), "logits are needed"),
        (lambda: Mlp(100, 4), lambda: Mlp(4, 1), r"generator has to take values of shape \(3,\)"),
        (lambda: Mlp(3, 4), lambda: keras_mlp((2, 2), 1), "both be of Keras, or both of torch"),
        (lambda: Mlp, lambda: Mlp(4, 1), "must be a Keras model or a torch module"),
    ],
)
def test_a_network_that_does_not_fit_is_refused(generator, discriminator, message):
    own = {"generator": generator(), "discriminator": discriminator()}
    with pytest.raises(fl.FedloomError, match=message):
        ConditionalGAN.train(clients().pooled(), networks=own, noise_size=3)


def test_epsilon_is_spent_on_the_gradients_and_batch_statistics_are_refused():
    dp = pytest.importorskip("dp_accounting")
    settings = OWN | {"rounds": 2, "epsilon": 2, "delta": 1e-4}
    own = {"encoder": Mlp(4, 6), "decoder": Mlp(3, 4)}
    vae = ConditionalVAE.train_federated(clients(), networks=own, **settings)
    ((chance, noise, times),) = vae.releases
    spent = dp.rdp.RdpAccountant().compose(dp.GaussianDpEvent(noise), 2).get_epsilon(1e-4)
    assert (chance, times, vae.guarantee) == (1, 2, "real")
    assert vae.epsilon == pytest.approx(spent) == pytest.approx(2, rel=1e-3)
    own["decoder"] = Mlp(3, 4, middle=torch.nn.BatchNorm1d(8))
    with pytest.raises(fl.FedloomError, match=r"running_mean.* holds statistics"):
        ConditionalVAE.train_federated(clients(), networks=own, **settings)
