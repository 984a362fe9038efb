"""A stack's step without vmap, for a network that trains only dense layers and keeps its rows apart.

The clients' batches, padded to one length, go through it end to end, and each dense layer is one batched product.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge

from fedloom.engines.engine import Feed
from fedloom.engines.torch.known import BATCH_NORMS, keeps_rows_apart
from fedloom.engines.torch.losses import Kept
from fedloom.engines.torch.network import Instance
from fedloom.engines.torch.shortcuts import Product
from fedloom.trees import Tree


def trains_only_linear(module: Any) -> bool:
    """And keeps its rows apart. It is a known module, in training mode."""
    for part in module.modules():
        trains = any(each.requires_grad for each in part.parameters(recurse=False))
        if (trains and type(part) is not nn.Linear) or (isinstance(part, BATCH_NORMS) and part.training):
            return False
    return keeps_rows_apart(module)


class DenseLayers:
    """Takes over the dense layers of a replica that train. Their weights then have a first axis of clients."""

    def __init__(self, module: Any) -> None:
        self._weights: Tree = {}
        self._calls: list[tuple[str, Any, Any]] = []
        self._clients = 1
        for path, part in module.named_modules():
            if type(part) is nn.Linear and any(each.requires_grad for each in part.parameters()):
                part.forward = partial(self._layer, part, f"{path}.".lstrip("."))

    def step(self, on: Instance, weights: Tree, rows: Feed, counted: Any) -> tuple[Tree, list[Product], Kept]:
        """The biases' gradients, the weights' as products, and what the step reports.

        `rows` has the clients' batches end to end, and `counted` says which rows of each are not padding.
        """
        self._weights, self._clients, self._calls = weights, len(counted), []
        try:
            values, kept = on.net.losses.of_stack(on.net.call(on.module, rows.inputs), rows, counted)
            slopes = torch.autograd.grad(sum(values[1:], values[0]).sum(), [edge for *_, edge in self._calls])
        finally:
            calls, self._weights, self._calls = self._calls, {}, []
        biases, products = {}, []
        for (prefix, inputs, _), slope in zip(calls, slopes, strict=True):
            if f"{prefix}bias" in weights:
                biases[f"{prefix}bias"] = slope.sum(1, dtype=weights[f"{prefix}bias"].dtype)
            if (name := f"{prefix}weight") in weights:
                # Under autocast these are narrower than the weight.
                products.append(
                    Product(name, slope.mT.to(weights[name].dtype), inputs.to(weights[name].dtype))
                )
        return biases, products, kept

    def _layer(self, layer: Any, prefix: str, input: Any) -> Any:
        weight, bias = (self._weights.get(prefix + key, getattr(layer, key)) for key in ("weight", "bias"))
        x = input.reshape(self._clients, -1, input.shape[-1])
        if weight.ndim == 2:
            weight = weight.expand(self._clients, -1, -1)
        y = torch.bmm(x, weight.mT) if bias is None else torch.baddbmm(bias.unsqueeze(-2), x, weight.mT)
        if not y.requires_grad:
            y = y.requires_grad_().clone()  # The next layer may write to it, which a leaf does not allow.
        # The edge stays that of this very value, whatever is written over it.
        self._calls.append((prefix, x.data, get_gradient_edge(y)))
        return y.view(*input.shape[:-1], -1)


def as_gradients(products: Sequence[Product]) -> Tree:
    return {name: torch.bmm(left, right) for name, left, right in products}
