"""A conditional GAN (Mirza and Osindero, 2014), with the non-saturating loss of Goodfellow et al. (2014)."""

from collections.abc import Callable
from typing import Any

from fedloom import ops
from fedloom.generative.federated import Method
from fedloom.generative.networks import Design, discriminator
from fedloom.generative.neural import NeuralGenerator
from fedloom.optim import Adam

# With the images' steps, a table's two networks circle each other, and its spread shrinks by half.
_IMAGE_OPTIMIZER, _TABLE_OPTIMIZER = Adam(1e-3, 0.5, 0.99), Adam(3e-4, 0.0, 0.99)
# The discriminator sees rows through uniform noise that reaches this far, so that it cannot win outright.
_IMAGE_JITTER, _TABLE_JITTER = 0.35, 0.5


class ConditionalGAN(NeuralGenerator):
    """A `Generator` that learns to fool a discriminator. Its images are sharper than a VAE's.

    Clients train the discriminator alone, and the server trains the generator against it (Augenstein et al., 2020).
    Your own `networks` are `{"generator": ..., "discriminator": ...}`. The first takes noise and one-hot labels, and
    gives rows. The second takes rows and one-hot labels, and gives for each the logit that it is real.

    Rows are images in -1..1, or a table's normal scores. Batch normalization in the discriminator is refused under
    privacy.
    """

    _MAKER, _READER = "generator", "discriminator"

    @staticmethod
    def _method(design: Design) -> Method:
        losses = gan_loss, discriminator_loss, ("discriminator",), generator_loss
        optimizer, jitter = (
            (_IMAGE_OPTIMIZER, _IMAGE_JITTER) if design.bounded else (_TABLE_OPTIMIZER, _TABLE_JITTER)
        )
        return Method(design, "generator", optimizer, *losses, jitter)

    @staticmethod
    def _reader(design: Design) -> tuple[Callable[..., Any], int]:
        return discriminator, 1


def discriminator_loss(net: Any, batch: Any, local: Any) -> Any:
    """Made rows have the real ones' classes: with others, a client would teach that those are never real."""
    return _telling(net, batch, _made(net, batch))


def generator_loss(net: Any, batch: Any, local: Any) -> Any:
    return _fooling(net, batch, _made(net, batch))


def gan_loss(net: Any, batch: Any, local: Any) -> Any:
    """Both at once, each with the other part held still."""
    made = _made(net, batch)
    return _telling(net, batch, made) + _fooling(net, batch, made)


def _made(net: Any, batch: Any) -> Any:
    jitter = batch["jitter"]
    return ops.reshape(net["generator"](batch["noise"], batch["y"]), jitter.shape) + jitter


def _telling(net: Any, batch: Any, made: Any) -> Any:
    on_real = net["discriminator"](batch["x"] + batch["jitter"], batch["y"])
    on_made = net["discriminator"](ops.stop_gradient(made), batch["y"])
    return ops.mean(ops.softplus(-on_real) + ops.softplus(on_made))


def _fooling(net: Any, batch: Any, made: Any) -> Any:
    logits = net["discriminator"](made, batch["y"], weights=ops.stop_gradient(net.weights), training=True)
    return ops.mean(ops.softplus(-logits))
