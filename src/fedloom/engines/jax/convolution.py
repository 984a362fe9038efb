"""A convolution and its gradients as matrix products over patches, a few images at a time; or through spectra.

XLA's own gradients put the batch where the channels go. That is slow, and inside a loop many times slower.
"""

import math
from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from fedloom.engines import fourier
from fedloom.engines.jax.forms import unfused
from fedloom.engines.jax.tracing import arrays_of

Pair: TypeAlias = tuple[int, int]

_MOST_PATCH_BYTES = 2**28
_BLOCK_BYTES = 3 * 2**18
# A matrix product with fewer columns than this leaves the processor's registers half empty.
_FEWEST_COLUMNS = 16


def is_plain_convolution(equation: JaxprEqn) -> bool:
    """Whether it is over one or two axes, channels last, with no groups or holes, and of moderate size."""
    if equation.primitive.name != "conv_general_dilated":
        return False
    params, (x, kernel, y) = equation.params, arrays_of(equation)
    axes = len(params["window_strides"])
    images, kernels = (0, axes + 1, *range(1, axes + 1)), (axes + 1, axes, *range(axes))
    return bool(
        axes in (1, 2)
        and tuple(map(tuple, params["dimension_numbers"])) == (images, kernels, images)
        and {params["feature_group_count"], params["batch_group_count"]} == {1}
        and {*params["lhs_dilation"], *params["rhs_dilation"]} == {1}
        and np.min(params["padding"]) >= 0
        and x.dtype == kernel.dtype == y.dtype == np.float32
        and x.size > 0
        and 0 < 4 * math.prod(y.shape[1:-1]) * math.prod(kernel.shape[:-1]) <= _MOST_PATCH_BYTES
    )


def convolved(x: Any, kernel: Any, strides: tuple[int, ...], padding: tuple[Pair, ...]) -> Any:
    if len(strides) == 1:
        return convolved(x[:, None], kernel[None], (1, *strides), ((0, 0), *padding))[:, 0]
    (down, across), (rows, columns) = strides, padding
    if (down, across) == (1, 1) and all(before == after for before, after in padding):
        sides, channels_first = (rows[0], columns[0]), (len(x), x.shape[3], *x.shape[1:3])
        if fourier.pays(channels_first, (kernel.shape[3], kernel.shape[2], *kernel.shape[:2]), sides):
            return _through_spectra(x, kernel, sides)
    width = (x.shape[2] + sum(columns) - kernel.shape[1]) // across + 1
    # With few filters, several neighbouring outputs are made at once, as further filters of a wider kernel.
    filters = kernel.shape[-1]
    wanted = 1 if filters >= _FEWEST_COLUMNS else 2 * _FEWEST_COLUMNS // filters
    together = max(count for count in range(1, wanted + 1) if width % count == 0)
    shifts = [(at * across, (together - 1 - at) * across) for at in range(together)]
    wide = jnp.concatenate([jnp.pad(kernel, [(0, 0), shift, (0, 0), (0, 0)]) for shift in shifts], -1)
    padded = jnp.pad(x, [(0, 0), rows, columns, (0, 0)])
    y = _convolved(padded, wide, (down, across * together))
    return y.reshape(len(x), -1, width, filters)


def _through_spectra(x: Any, kernel: Any, padding: Pair) -> Any:
    def spectra(array: Any, down: Any, across: Any) -> Any:
        return across @ (down @ array.reshape(len(array), -1)).reshape(len(across), across.shape[2], -1)

    rows, (channels, filters) = len(x), kernel.shape[2:]
    of_images, of_kernels, (down, across) = fourier.transforms(x.shape[1:3], kernel.shape[:2], padding)
    images = spectra(x.transpose(1, 2, 0, 3), *of_images).reshape(-1, 2, rows, channels)
    images = images.transpose(0, 2, 1, 3).reshape(-1, 2 * rows, 2 * channels)
    products = images @ spectra(kernel, *of_kernels).reshape(-1, 2 * channels, filters)
    halfway = across @ products.reshape(len(across), -1, rows * filters)
    y = (
        (down @ halfway.reshape(down.shape[1], -1))
        .reshape(len(down), -1, rows, filters)
        .transpose(2, 0, 1, 3)
    )
    # A blank patch has to give exactly zero: with a bias of zero, rounding would decide a ReLU's slope.
    sides = [(0, 0), *((each, each) for each in padding), (0, 0)]
    is_used = (x != 0).any(-1, keepdims=True)
    is_reached = lax.reduce_window(is_used, False, lax.bitwise_or, (1, *kernel.shape[:2], 1), (1,) * 4, sides)
    return y - lax.stop_gradient(jnp.where(unfused(jnp.asarray, is_reached), 0, y))


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def _convolved(x: Any, kernel: Any, strides: Pair) -> Any:
    """A row of outputs for each place of the kernel, in blocks of a few images."""
    blocks, starts = _blocks(x, kernel.shape, strides)
    matrix = kernel.reshape(-1, kernel.shape[-1])
    return lax.map(lambda block: _patches(kernel.shape, block, starts) @ matrix, blocks)


def _backward(strides: Pair, kept: Any, gradients: Any) -> tuple[Any, Any]:
    x, kernel = kept
    blocks, starts = _blocks(x, kernel.shape, strides)
    turned = kernel.reshape(-1, kernel.shape[-1]).T

    def body(for_kernel: Any, pair: Any) -> tuple[Any, Any]:
        block, gradient = pair
        spread = jax.linear_transpose(lambda block: _lines(kernel.shape, block, starts), block)
        (for_block,) = spread((gradient @ turned).reshape(len(starts), -1))
        return for_kernel + gradient.T @ _patches(kernel.shape, block, starts), for_block

    for_kernel, for_blocks = lax.scan(body, jnp.zeros_like(turned), (blocks, gradients))
    return for_blocks.reshape(x.shape), for_kernel.T.reshape(kernel.shape)


_convolved.defvjp(lambda x, kernel, strides: (_convolved(x, kernel, strides), (x, kernel)), _backward)


def _blocks(x: Any, kernel: tuple[int, ...], strides: Pair) -> tuple[Any, Any]:
    """The images in blocks whose patches stay in the processor's cache, and `_line_starts` for a block."""
    an_image = 4 * kernel[1] * kernel[2] * len(_line_starts((1, *x.shape[1:]), kernel, strides))
    # Each block reads the whole kernel, so a large kernel needs a larger block.
    most_bytes = max(_BLOCK_BYTES, 8 * 4 * math.prod(kernel))
    size = max(n for n in range(1, min(len(x), max(1, most_bytes // an_image)) + 1) if len(x) % n == 0)
    blocks = x.reshape(-1, size, *x.shape[1:])
    return blocks, _line_starts(blocks.shape[1:], kernel, strides)


def _patches(kernel: tuple[int, ...], x: Any, starts: Any) -> Any:
    return unfused(partial(_lines, kernel), x, starts).reshape(-1, math.prod(kernel[:-1]))


def _line_starts(images: tuple[int, ...], kernel: tuple[int, ...], strides: Pair) -> Any:
    """For each place of the kernel and each of its lines, where the values under that line begin."""
    count, height, width, channels = images
    tops = jnp.arange(count)[:, None] * height + jnp.arange(0, height - kernel[0] + 1, strides[0])
    lefts = jnp.arange(0, width - kernel[1] + 1, strides[1])
    starts = ((tops[..., None, None] + jnp.arange(kernel[0])) * width + lefts[:, None]) * channels
    return starts.reshape(-1, 1)


def _lines(kernel: tuple[int, ...], x: Any, starts: Any) -> Any:
    """What is under a line of the kernel lies in one piece in memory, and is copied so."""
    numbers = lax.GatherDimensionNumbers(offset_dims=(1,), collapsed_slice_dims=(), start_index_map=(0,))
    return lax.gather(x.ravel(), starts, numbers, (kernel[1] * kernel[2],), mode="promise_in_bounds")
