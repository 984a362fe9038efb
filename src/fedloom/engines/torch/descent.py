"""An optimizer's steps, made in place."""

from collections.abc import Sequence
from typing import NamedTuple, cast

import torch

from fedloom import optim
from fedloom.algorithms.control_variates import Corrected
from fedloom.engines.torch.shortcuts import Product
from fedloom.engines.torch.weights import share_memory
from fedloom.optim import SGD, ClipGradients, Optimizer, Proximal, WeightDecay, Wrapper
from fedloom.trees import Nest, Tree, map_leaves

_RULES = (SGD, optim.Adagrad, optim.Adam, optim.AdamW, optim.RMSprop, optim.Yogi)


def completed(gradients: Tree, values: Tree) -> Tree:
    """With zeros for the parameters that the loss does not reach."""
    return {name: gradients[name] if name in gradients else torch.zeros_like(values[name]) for name in values}


class InPlace(NamedTuple):
    """SGD, with any momentum, decay, proximal term and correction. Its steps only add multiples, so make no arrays."""

    momentum: float
    decay: float
    mu: float
    is_corrected: bool

    @classmethod
    def of(cls, optimizer: Optimizer) -> "InPlace | None":
        """None for any other optimizer, and for a subclass, which may have a step of its own."""
        decay = mu = 0.0
        is_corrected = type(optimizer) is Corrected
        if type(optimizer) is Corrected:
            optimizer = optimizer.optimizer
        while True:
            if type(optimizer) is WeightDecay:
                decay, optimizer = decay + optimizer.rate, optimizer.optimizer
            elif type(optimizer) is Proximal:
                mu, optimizer = mu + optimizer.mu, optimizer.optimizer
            else:
                return cls(optimizer.momentum, decay, mu, is_corrected) if type(optimizer) is SGD else None

    def init(self, values: Tree) -> Nest:
        makers = {"velocity": (self.momentum, torch.zeros_like), "start": (self.mu, torch.clone)}
        return {key: {n: make(v) for n, v in values.items()} for key, (used, make) in makers.items() if used}

    def step(
        self, gradients: Tree, state: Nest, values: Tree, extras: Nest, products: Sequence[Product] = ()
    ) -> None:
        """Moves `values` and `state`. The whole gradient is `gradients` plus `products`."""
        rate, correction = (
            float(extras["learning_rate"]),
            extras.get("correction", {}) if self.is_corrected else {},
        )
        if not (self.mu or self.is_corrected) and len(gradients) + len(products) < len(values):
            # As in torch.optim, a parameter with no gradient stands still. Those two terms give each one.
            reached = {*gradients, *(product.name for product in products)}
            values = {name: value for name, value in values.items() if name in reached}
        if not (weights := list(values.values())):
            return
        # The terms of the gradient go to the velocity if there is one, and otherwise straight to the weights.
        sums, scale = (state["velocity"], 1.0) if self.momentum else (values, -rate)
        listed = [sums[name] for name in values]
        if self.momentum:
            torch._foreach_mul_(listed, self.momentum)
        if self.decay + self.mu:
            torch._foreach_add_(listed, weights, alpha=scale * (self.decay + self.mu))
        if self.mu:
            torch._foreach_add_(listed, list(state["start"].values()), alpha=-scale * self.mu)
        for terms in filter(None, (gradients, correction)):
            torch._foreach_add_([sums[name] for name in terms], list(terms.values()), alpha=scale)
        for name, left, right in products:
            (sums[name].addmm_ if left.ndim == 2 else sums[name].baddbmm_)(left, right, alpha=scale)
        if self.momentum:
            torch._foreach_add_(weights, listed, alpha=-rate)


class Descent:
    """One client's optimizer, which moves its parameters in place.

    With `skipping`, the optimizers that torch.optim also has treat a parameter with no gradient as it does:
    no decay, no momentum, and no step in Adam's count. Any other is given zeros.
    """

    def __init__(self, optimizer: Optimizer, values: Tree, extras: Nest, *, skipping: bool) -> None:
        self._extras, self.in_place = extras, InPlace.of(optimizer)
        if self.in_place and self.in_place.mu and share_memory(values.values()):
            self.in_place = None  # One weight's proximal term would move the other before that is read.
        if self.in_place:
            self._state = self.in_place.init(values)
            return
        rule, wrappers = optimizer, list[Wrapper]()
        while type(rule) is WeightDecay or type(rule) is ClipGradients:
            wrappers.append(cast(Wrapper, rule))
            rule = wrappers[-1].optimizer
        self._skips, self._shared = skipping and type(rule) in _RULES, share_memory(values.values())
        self._rule, self._wrappers = (rule, wrappers) if self._skips else (optimizer, [])
        groups = [(name,) for name in values] if self._skips else [tuple(values)]
        self._states = {names: self._rule.init({n: values[n].clone() for n in names}) for names in groups}

    def step(self, gradients: Tree, values: Tree, products: Sequence[Product] = ()) -> None:
        if self.in_place:
            self.in_place.step(gradients, self._state, values, self._extras, products)
            return
        gradients = gradients if self._skips else completed(gradients, values)
        for wrapper in self._wrappers if gradients else ():
            gradients = wrapper.change(gradients, {}, values, self._extras)
        for names in self._states:
            if names[0] in gradients:
                self._move(names, {n: gradients[n] for n in names}, {n: values[n] for n in names})

    def _move(self, names: tuple[str, ...], gradients: Tree, values: Tree) -> None:
        moved, state = self._rule.step(gradients, self._states[names], values, self._extras)
        old, new = list(values.values()), [moved[name] for name in names]
        # The state may keep the parameters as they were, and those are about to be written over.
        ids = set(map(id, old))
        self._states[names] = map_leaves(lambda leaf: leaf.clone() if id(leaf) in ids else leaf, state)
        if self._shared:
            torch._foreach_add_(old, torch._foreach_sub(new, old))
        else:
            torch._foreach_copy_(old, new)
