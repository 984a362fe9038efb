"""Quicker ways to the same results, to rounding. They are set on the layers of a known module's replica."""

from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import nn

from fedloom.engines import fourier
from fedloom.engines.torch.convolution import convolve

# A smaller gradient stays in the processor's cache, and costs less than the Python that would avoid it.
_LARGE_WEIGHT = 2**18
_NORMS = (nn.BatchNorm2d, nn.GroupNorm)


class Product(NamedTuple):
    """A part of a dense layer's gradient, `left @ right`, which can be added to an array without being made."""

    name: str
    left: Any
    right: Any


class Products:
    """Where large dense layers leave their weights' gradients, in place of giving them to autograd."""

    def __init__(self) -> None:
        self.wanted = False
        self.found: list[Product] = []

    def take(self) -> list[Product]:
        found, self.found = self.found, []
        return found


def take_shortcuts(module: Any, products: Products, head: str | None) -> None:
    """For a client that trains alone on the CPU. The layer called `head` keeps its input."""
    cut = dict(module.named_modules()).get(head)
    layers = [part for _, part in module.named_modules(remove_duplicate=False) if not part._modules]
    normed = {part for part, after in pairwise(layers) if type(after) in _NORMS and after.training}
    for name, part in module.named_modules():
        if type(part) is nn.Conv2d and (padding := _padding(part)):
            part.forward = partial(_convolution, part, padding, part in normed)
        elif type(part) is nn.Linear and part.weight.requires_grad and part.weight.numel() >= _LARGE_WEIGHT:
            part.forward = partial(_dense, part, f"{name}.weight".lstrip("."), products)
        elif type(part) is nn.Sequential and (order := _pooling_first(list(part), cut)) != list(part):
            part.forward = partial(_in_turn, part, order)


def suit_stacks(module: Any) -> None:
    """For layers that run under vmap."""
    for part in module.modules():
        if type(part) is nn.Linear and part.weight.requires_grad:
            part.forward = partial(_weight_first, part)
        elif type(part) is nn.Embedding and part.weight.requires_grad:
            part.forward = partial(_own_rows, part)


def _own_rows(layer: Any, input: Any) -> Any:
    """vmap joins the clients' tables, so only the first would keep its padding, and a wrong id reach the next."""
    ids = input.where((input >= 0) & (input < layer.num_embeddings), -(2**40))
    y = nn.functional.embedding(ids, layer.weight, scale_grad_by_freq=layer.scale_grad_by_freq)
    return y if layer.padding_idx is None else y.where((ids != layer.padding_idx)[..., None], y.detach())


def _weight_first(layer: Any, input: Any) -> Any:
    """Under vmap, the gradient comes transposed, and is slow to add. This has it come as the weight is."""
    if input.ndim != 2:
        return nn.Linear.forward(layer, input)
    y = (layer.weight @ input.T).T.contiguous()
    return y if layer.bias is None else y + layer.bias.to(y.dtype)


def _padding(layer: Any) -> fourier.Pair | None:
    """The zeros on each side, if `convolve` can stand in for the layer."""
    if (layer.stride, layer.dilation, layer.groups, layer.padding_mode) != ((1, 1), (1, 1), 1, "zeros"):
        return None
    if layer.padding == "same":
        return (
            tuple(size // 2 for size in layer.kernel_size) if all(n % 2 for n in layer.kernel_size) else None
        )
    return (0, 0) if layer.padding == "valid" else tuple(layer.padding)


def _convolution(layer: Any, padding: fourier.Pair, is_normed: bool, input: Any) -> Any:
    x, weight, bias = input, layer.weight, layer.bias
    pays = x.ndim == 4 and x.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    pays = pays and fourier.pays(x.shape, weight.shape, padding)
    # With a bias of zero, blank regions give exactly zero, where rounding would decide a ReLU's slope.
    if not pays or not (is_normed if bias is None else bias.all()):
        return nn.Conv2d.forward(layer, x)
    layout = torch.contiguous_format if x.is_contiguous() and weight.is_contiguous() else torch.channels_last
    return convolve(x, weight, bias, padding, layout)


def _dense(layer: Any, name: str, products: Products, input: Any) -> Any:
    if (
        products.wanted
        and input.ndim == 2
        and input.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
    ):
        return _Dense.apply(input, layer.weight, layer.bias, name, products)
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
        ctx.products.found.append(Product(ctx.name, gradient.T, x.data))
        return gradient @ weight if for_x else None, None, gradient.sum(0) if for_bias else None, None, None


def _pooling_first(layers: list[Any], cut: Any) -> list[Any]:
    """ReLU and max-pooling give the same in either order, and after pooling ReLU has fewer numbers to pass."""
    for at in range(1, len(layers) - 1):
        maker, relu, pool = layers[at - 1 : at + 2]
        # Nothing else has seen a maker's output, so it does not matter whether the ReLU works in place.
        fits = type(maker) in (nn.Conv2d, *_NORMS) and type(relu) is nn.ReLU and type(pool) is nn.MaxPool2d
        if fits and not pool.return_indices and cut not in (relu, pool):
            layers[at : at + 2] = pool, relu
    return layers


def _in_turn(plain: Any, layers: list[Any], input: Any) -> Any:
    # An objective that intercepts a layer has to see it in its own place.
    for layer in plain if any(layer._forward_hooks for layer in layers) else layers:
        input = layer(input)
    return input
