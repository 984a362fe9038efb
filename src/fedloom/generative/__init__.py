"""Train a generator, to make rows for clients that lack them."""

from fedloom.generative.gan import ConditionalGAN

__all__ = ["ConditionalGAN"]
