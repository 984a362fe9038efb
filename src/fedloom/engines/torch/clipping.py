"""The sum of some rows' clipped gradients: layer by layer for known modules, and otherwise row by row."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.func import functional_call, grad, vjp, vmap

from fedloom.engines.engine import Batches, Feed, Scores
from fedloom.engines.private import added, clipped_one_by_one
from fedloom.engines.torch.losses import Kept, widened
from fedloom.engines.torch.net import TorchNet
from fedloom.engines.torch.network import Instance
from fedloom.engines.torch.snapshot import Snapshot
from fedloom.engines.torch.step import forward, gradients
from fedloom.engines.torch.tensors import as_array
from fedloom.engines.torch.weights import all_tensors
from fedloom.trees import Nest, Tree, each

_MOST_VALUES = 2**25
Clipped = tuple[Tree, list[Scores]]


def one_by_one(on: Instance, data: Nest, rows: Feed, norm: float) -> Clipped:
    """The plain path. The module is put back after each row, so that none leaves a trace for the next."""
    net, parameters = on.net, on.net.parameters_of(on.module)
    frozen = [tensor for name, tensor in all_tensors(on.module).items() if name not in parameters]
    before = Snapshot(net.roots, skipped=frozen)

    def of_row(at: int) -> Clipped:
        row = rows.map(itemgetter([at]))
        value, kept = forward(on, net.tensors(row), data)
        found = each(lambda tensor: as_array(widened(tensor)).copy(), gradients(on, value, parameters))
        scores = _scores(net, row, [tuple(part[None].clone() for part in head) for head in kept])
        before.restore()
        return found, scores

    return clipped_one_by_one(map(of_row, range(len(rows.inputs[0]))), norm)


def mapped(on: Instance, rows: Feed, norm: float) -> Clipped:
    """The same under `torch.vmap`, which refuses a module that branches on its rows or writes to its weights."""
    net, parameters = on.net, each(torch.Tensor.detach, on.net.parameters_of(on.module))

    def of_row(parameters: Tree, row: Feed) -> tuple[Any, Kept]:
        def module(*inputs: Any, **named: Any) -> Any:
            return functional_call(on.module, parameters, inputs, named)

        return net.losses(net.call(module, row.inputs), row)

    def part(some: Feed) -> Clipped:
        found, kept = _by_row(partial(grad(of_row, has_aux=True), parameters), net.tensors(some))
        return _summed({name: _RowGradients(stack) for name, stack in found.items()}, norm), _scores(
            net, some, kept
        )

    return added(map(part, _parts(rows, sum(each.numel() for each in parameters.values()))))


def by_layer(on: Instance, rows: Feed, norm: float) -> Clipped:
    """For a known module that keeps its rows apart. One backward pass gives each layer's share for every row."""
    net, parameters = on.net, on.net.parameters_of(on.module)
    layers = {
        layer: names
        for path, layer in on.module.named_modules()
        if (names := {key: name for name, key in _own(path, layer) if name in parameters})
    }

    def part(some: Feed) -> Clipped:
        calls, given = {}, net.tensors(some)

        def keep(layer: Any, inputs: Any, output: Any) -> Any:
            calls[layer] = inputs[0].detach(), output
            return output.clone()  # The next layer may write to it.

        with ExitStack() as hooks:
            for layer in layers:
                hooks.enter_context(layer.register_forward_hook(keep))
            outputs = net.call(on.module, given.inputs)
        values, kept = _by_row(lambda row: net.losses(row.inputs, row), given._replace(inputs=tuple(outputs)))
        slopes = torch.autograd.grad(values.sum(), [output for _, output in calls.values()])
        found: dict[str, _RowGradients] = {}
        for (layer, (inputs, _)), slope in zip(calls.items(), slopes, strict=True):
            found |= {
                layers[layer][key]: own for key, own in _of_layer(layer, layers[layer], inputs, slope).items()
            }
        return _summed(found, norm), _scores(net, some, kept)

    stored = (layer.weight.numel() for layer in layers if type(layer) is not nn.Linear)
    return added(map(part, _parts(rows, sum(stored))))


class _RowGradients:
    """Each row's gradient for one parameter."""

    def __init__(self, *factors: Any) -> None:
        """With two factors, a row's gradient is their outer product, which is never worked out."""
        self._factors = [widened(each) for each in factors]

    def squares(self) -> Any:
        return (
            torch.stack([torch.linalg.vector_norm(x.reshape(len(x), -1), dim=1) for x in self._factors]).prod(
                0
            )
            ** 2
        )

    def weighted(self, weights: Any, rows: Any) -> Any:
        first, *other = (each[rows] for each in self._factors)
        return (first.T * weights) @ other[0] if other else torch.tensordot(weights.to(first.dtype), first, 1)


def _own(path: str, layer: Any) -> Iterator[tuple[str, str]]:
    return ((f"{path}.{key}" if path else key, key) for key, _ in layer.named_parameters(recurse=False))


def _of_layer(layer: Any, keys: Any, inputs: Any, slope: Any) -> dict[str, _RowGradients]:
    if type(layer) is nn.Linear and inputs.ndim == 2:
        return {
            key: _RowGradients(slope, inputs) if key == "weight" else _RowGradients(slope) for key in keys
        }
    own = {key: getattr(layer, key).detach() for key in keys}

    def of_row(row: Any, slope: Any) -> Any:
        return vjp(lambda own: functional_call(layer, own, row[None]), own)[1](slope[None])[0]

    return each(_RowGradients, vmap(of_row)(inputs, slope))


def _summed(found: dict[str, _RowGradients], norm: float) -> Tree:
    sizes = torch.stack([own.squares() for own in found.values()]).sum(0).sqrt()
    # A gradient that is not finite counts as zero.
    rows = slice(None) if (finite := sizes.isfinite()).all() else finite
    weights = norm / sizes[rows].clamp(min=norm)
    return {name: as_array(own.weighted(weights, rows)) for name, own in found.items()}


def _parts(rows: Feed, values_a_row: int) -> Iterator[Feed]:
    count, step = len(rows.inputs[0]), max(1, _MOST_VALUES // max(1, values_a_row))
    return (rows.map(itemgetter(slice(first, first + step))) for first in range(0, count, step))


def _by_row(function: Callable[[Feed], Any], rows: Feed) -> Any:
    """`function` of each row as a batch of one, stacked."""

    def call(*columns: Any) -> Any:
        own = dict(zip(map(id, rows.columns()), columns, strict=True))
        return function(rows.map(lambda column: own[id(column)][None]))

    return vmap(call, randomness="different")(*rows.columns())


def _scores(net: TorchNet, rows: Feed, kept: Kept) -> list[Scores]:
    """`kept` has a first axis of rows, each of which was a batch of one."""
    count = len(rows.inputs[0])
    steps = [[as_array(widened(part)) for part in (first, *(x[:, 0] for x in rest))] for first, *rest in kept]
    return net.losses.training_scores(Batches(rows, np.arange(count), np.ones(count, np.int64), None), steps)
