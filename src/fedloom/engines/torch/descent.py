"""Gradients, and the steps of SGD made in place."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from fedloom.engines.torch.shortcuts import Product
from fedloom.errors import ModelError
from fedloom.optim import SGD, Optimizer, Proximal, WeightDecay
from fedloom.trees import Nest, Tree


def gradients_of(loss: Any, parameters: Tree) -> Tree:
    """For the parameters that the loss reaches."""
    try:
        found = torch.autograd.grad(loss, list(parameters.values()), allow_unused=True)
    except RuntimeError as error:
        if "use_reentrant" not in str(error):
            raise
        raise ModelError("the model's checkpoint(...) needs use_reentrant=False.") from error
    pairs = zip(parameters, found, strict=True)
    return {name: each.to_dense() if each.is_sparse else each for name, each in pairs if each is not None}


def completed(gradients: Tree, values: Tree) -> Tree:
    """With zeros for the parameters that the loss does not reach."""
    return {name: gradients[name] if name in gradients else torch.zeros_like(values[name]) for name in values}


class InPlace(NamedTuple):
    """SGD, with any momentum, weight decay and proximal term. Its steps only add multiples, so need no new arrays."""

    momentum: float
    decay: float
    mu: float

    @classmethod
    def of(cls, optimizer: Optimizer) -> "InPlace | None":
        """None for any other optimizer, and for a subclass, which may have a step of its own."""
        decay = mu = 0.0
        while True:
            if type(optimizer) is WeightDecay:
                decay, optimizer = decay + optimizer.rate, optimizer.optimizer
            elif type(optimizer) is Proximal:
                mu, optimizer = mu + optimizer.mu, optimizer.optimizer
            else:
                return cls(optimizer.momentum, decay, mu) if type(optimizer) is SGD else None

    def init(self, values: Tree) -> Nest:
        makers = {"velocity": (self.momentum, torch.zeros_like), "start": (self.mu, torch.clone)}
        return {key: {n: make(v) for n, v in values.items()} for key, (used, make) in makers.items() if used}

    def step(
        self, gradients: Tree, state: Nest, values: Tree, rate: float, products: Sequence[Product] = ()
    ) -> None:
        """Moves `values` and `state`. The whole gradient is `gradients` plus `products`."""
        weights = list(values.values())
        # The terms of the gradient go to the velocity if there is one, and otherwise straight to the weights.
        sums, scale = (state["velocity"], 1.0) if self.momentum else (values, -rate)
        listed = list(sums.values())
        if self.momentum:
            torch._foreach_mul_(listed, self.momentum)
        if self.decay + self.mu:
            torch._foreach_add_(listed, weights, alpha=scale * (self.decay + self.mu))
        if self.mu:
            torch._foreach_add_(listed, list(state["start"].values()), alpha=-scale * self.mu)
        if gradients:
            torch._foreach_add_([sums[name] for name in gradients], list(gradients.values()), alpha=scale)
        for name, left, right in products:
            sums[name].addmm_(left, right, alpha=scale)
        if self.momentum:
            torch._foreach_add_(weights, listed, alpha=-rate)
