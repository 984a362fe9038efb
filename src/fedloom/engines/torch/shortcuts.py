"""Quicker ways to the same results, to rounding. They are set on a replica's layers, never on a class.

Only torch's own classes get them: a subclass may mean something else.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from fedloom.engines.torch import fourier

# A smaller gradient stays in the processor's cache, and costs less than the Python that would avoid it.
_LARGE_WEIGHT = 2**18
_MAKERS = (nn.Conv2d, nn.BatchNorm2d, nn.GroupNorm)


class Product(NamedTuple):
    """A part of a dense layer's gradient, `left @ right`, which can be added to an array without being made."""

    name: str
    left: Any
    right: Any


class Products:
    """Where large dense layers leave their weights' gradients, in place of giving them to autograd."""

    def __init__(self) -> None:
        self.expected = False
        self._task: int | None = None
        self._found: list[Product] = []

    @contextmanager
    def collecting(self, loss: Any) -> Iterator[list[Product]]:
        """Around the backward pass of this loss."""
        if self.expected:
            loss.register_hook(self._begin)
        try:
            yield self._found
        finally:
            self._found, self._task = [], None

    def takes(self, name: str, gradient: Any, x: Any) -> bool:
        """False in a backward pass of the module's own, as for a gradient penalty or an adjoint solver."""
        if self._task != torch._C._current_graph_task_id():
            return False
        # A copy, since the input may itself be a parameter, and move first.
        self._found.append(Product(name, gradient.T, x.clone()))
        return True

    def _begin(self, _: Any) -> None:
        self._task = torch._C._current_graph_task_id()


def take_shortcuts(module: Any, products: Products) -> None:
    """For a client that trains alone on the CPU."""
    names = {id(parameter): name for name, parameter in module.named_parameters() if parameter.requires_grad}
    for part in module.modules():
        if _is_plain(part, nn.Conv2d) and (padding := _padding(part)):
            part.forward = partial(_convolution, part, padding)
        elif _is_plain(part, nn.Linear) and id(part.weight) in names and part.weight.numel() >= _LARGE_WEIGHT:
            part.forward = partial(_dense, part, part.weight, names[id(part.weight)], products)
            products.expected = True
        elif _is_plain(part, nn.Sequential) and (layers := _pooling_first(list(part))) != list(part):
            part.forward = partial(_in_turn, layers)


def suit_stacks(module: Any) -> None:
    """Under vmap, a dense layer's gradient comes transposed, and is slow to add. This has it come as the weight is."""
    for part in module.modules():
        if _is_plain(part, nn.Linear) and part.weight.requires_grad:
            part.forward = partial(_weight_first, part)


def _weight_first(layer: Any, input: Any) -> Any:
    if input.ndim != 2:
        return nn.Linear.forward(layer, input)
    y = (layer.weight @ input.T).T.contiguous()
    return y if layer.bias is None else y + layer.bias


def _is_plain(part: Any, kind: type) -> bool:
    return type(part) is kind and "forward" not in vars(part)


def _is_float32(x: Any, weight: Any) -> bool:
    dense = x.layout == torch.strided and not x.is_nested
    return dense and x.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")


def _padding(layer: Any) -> fourier.Pair | None:
    """The zeros on each side, if `fourier.convolve` can stand in for the layer."""
    if (layer.stride, layer.dilation, layer.groups, layer.padding_mode) != ((1, 1), (1, 1), 1, "zeros"):
        return None
    if layer.padding == "same":
        return (
            tuple(size // 2 for size in layer.kernel_size) if all(n % 2 for n in layer.kernel_size) else None
        )
    return (0, 0) if layer.padding == "valid" else tuple(layer.padding)


def _convolution(layer: Any, padding: fourier.Pair, input: Any) -> Any:
    x, weight, bias = input, layer.weight, layer.bias
    pays = x.ndim == 4 and _is_float32(x, weight) and fourier.pays(x.shape, weight.shape, padding)
    # With a bias of zero, blank regions give exactly zero, where rounding would decide a ReLU's slope.
    if not pays or (bias is not None and not bias.all()):
        return nn.Conv2d.forward(layer, x)
    layout = torch.contiguous_format if x.is_contiguous() and weight.is_contiguous() else torch.channels_last
    return fourier.convolve(x, weight, bias, padding, layout)


def _dense(layer: Any, weight: Any, name: str, products: Products, input: Any) -> Any:
    if layer.weight is weight and input.ndim == 2 and _is_float32(input, weight):
        return _Dense.apply(input, weight, layer.bias, name, products)
    return nn.Linear.forward(layer, input)


class _Dense(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, x: Any, weight: Any, bias: Any, name: str, products: Products) -> Any:
        ctx.save_for_backward(x, weight)
        ctx.name, ctx.products = name, products
        return nn.functional.linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        (x, weight), (for_x, _, for_bias, *_) = ctx.saved_tensors, ctx.needs_input_grad
        of_weight = None if ctx.products.takes(ctx.name, gradient, x) else gradient.T @ x
        return (
            gradient @ weight if for_x else None,
            of_weight,
            gradient.sum(0) if for_bias else None,
            None,
            None,
        )


def _pooling_first(layers: list[Any]) -> list[Any]:
    """ReLU and max-pooling give the same in either order, and after pooling ReLU has fewer numbers to pass."""
    for at in range(1, len(layers) - 1):
        maker, relu, pool = layers[at - 1 : at + 2]
        # Nothing else has seen a maker's output, so it does not matter whether the ReLU works in place.
        fits = type(maker) in _MAKERS and _is_plain(relu, nn.ReLU) and _is_plain(pool, nn.MaxPool2d)
        if fits and not pool.return_indices and not any(map(_is_hooked, (maker, relu, pool))):
            layers[at : at + 2] = pool, relu
    return layers


def _is_hooked(layer: Any) -> bool:
    return any(
        (layer._forward_hooks, layer._forward_pre_hooks, layer._backward_hooks, layer._backward_pre_hooks)
    )


def _in_turn(layers: list[Any], input: Any) -> Any:
    for layer in layers:
        input = layer(input)
    return input
