"""The arithmetic on pixels, written once for `xp`, which is either NumPy or `jax.numpy`.

Images are (rows, height, width, channels), and every other argument has one row for each image.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial, reduce
from typing import Any

import numpy as np

from fedloom.augment.transforms.base import Fill
from fedloom.data.examples import Array
from fedloom.errors import DataError
from fedloom.processes import is_forked

_ROWS = (1, 8, 32, 128)
"""Every batch is cut and padded to these, so an image shape costs four compilations at most."""
_VALUES = 1 << 19
"""The most values in a piece, unless one image is larger. Its intermediate arrays then stay in cache."""
_SMALL_IMAGE = 1 << 13
"""For one image of at most so many values, a call to JAX costs more than NumPy's arithmetic."""


def run_kernel(kernel: Callable[..., Any], compiled: bool, images: Array, *settings: Array) -> Array:
    """`kernel(xp, images, *settings)`, piece by piece, as a new array that may be read-only."""
    compiled = compiled and (len(images) > 1 or images.size > _SMALL_IMAGE)
    run = _in_jax if compiled and images.dtype.isnative and not is_forked() else _in_numpy
    if len(images) == 1:
        return np.asarray(run(kernel, (images, *settings)))
    most = max(rows for rows in _ROWS if rows == 1 or rows * images[0].size <= _VALUES)
    pieces = [
        run(kernel, [array[start : start + most] for array in (images, *settings)])
        for start in range(0, len(images), most)
    ]
    # JAX works in the background until a piece is read. Only the last piece can have padding.
    return np.concatenate([np.asarray(piece) for piece in pieces], dtype=images.dtype)[: len(images)]


def warp(xp: Any, images: Any, matrices: Any, fill: Any = None) -> Any:
    """The samples at `matrix @ (x, y, 1)`."""
    return sample(xp, images, *places(xp, matrices, *images.shape[1:3]), fill)


def places(xp: Any, matrices: Any, height: int, width: int) -> tuple[Any, Any]:
    """The x and the y that each pixel comes from."""
    m = matrices[..., None, None]
    across, down = xp.arange(width, dtype=m.dtype), xp.arange(height, dtype=m.dtype)[:, None]
    both = xp.maximum(m[:, :, 0] * across + (m[:, :, 1] * down + m[:, :, 2]), -1)
    return xp.minimum(both[:, 0], width), xp.minimum(both[:, 1], height)


def sample(xp: Any, images: Any, x: Any, y: Any, fill: Any = None) -> Any:
    """Bilinear sampling, up to a pixel outside. There lies `fill`, or without it the nearest edge."""
    rows, height, width, channels = images.shape
    if xp is np:
        return _sample_by_channel(images, x, y, fill)
    # A frame around each image spares every sample a test of whether it is inside.
    if fill is None:
        framed = xp.pad(images, ((0, 0), (1, 2), (1, 2), (0, 0)), mode="edge")
    else:
        colour = fill[:, None, None, :]
        side, cap = xp.broadcast_to(colour, (rows, height, 1, channels)), (rows, 1, width + 3, channels)
        top = xp.broadcast_to(colour, cap)
        framed = xp.concatenate([top, xp.concatenate([side, images, side, side], axis=2), top, top], axis=1)
    pixels = framed.reshape(-1, channels)

    left, above = xp.floor(x), xp.floor(y)
    stride = width + 3
    origins = xp.arange(rows)[:, None, None] * ((height + 3) * stride) + (stride + 1)
    corner = origins + above.astype(origins.dtype) * stride + left.astype(origins.dtype)

    def at(offset: int) -> Any:
        return xp.take(pixels, corner + offset, axis=0, mode="clip").astype(x.dtype)

    between = partial(_between, xp, images.dtype)
    dx, dy = (x - left)[..., None], (y - above)[..., None]
    sampled = between(between(at(0), at(1), dx), between(at(stride), at(stride + 1), dx), dy)
    return rounded(xp, sampled, images.dtype)


def _sample_by_channel(images: Array, x: Array, y: Array, fill: Array | None) -> Array:
    """The same with the channels first, since NumPy is slow along a short last axis."""
    rows, height, width, channels = images.shape
    planes, stride = images.transpose(3, 0, 1, 2), width + 3
    if fill is None:
        framed = np.pad(planes, ((0, 0), (0, 0), (1, 2), (1, 2)), mode="edge").astype(x.dtype)
    else:
        framed = np.empty((channels, rows, height + 3, stride), x.dtype)
        framed[:], framed[:, :, 1:-2, 1:-2] = fill.T[:, :, None, None], planes
    left, above = np.floor(x), np.floor(y)
    origins = np.arange(stride + 1, framed[0].size, framed[0, 0].size)[:, None, None]
    corner = above.astype(np.intp) * stride + left.astype(np.intp) + origins
    near = np.array([0, stride, 1, stride + 1])[:, None, None, None] + corner
    pixels = framed.reshape(channels, -1).take(near, 1, mode="clip")
    lines = _between(np, images.dtype, pixels[:, :2], pixels[:, 2:], x - left)
    sampled: Array = rounded(
        np, _between(np, images.dtype, lines[:, 0], lines[:, 1], y - above), images.dtype
    )
    return sampled.transpose(1, 2, 3, 0)


def _between(xp: Any, dtype: Any, start: Any, end: Any, share: Any) -> Any:
    blend = start + (end - start) * share
    # A sample that falls on a pixel is that pixel, even beside a NaN.
    return xp.where(share == 0, start, blend) if dtype.kind == "f" else blend


def brighten(xp: Any, images: Any, factors: Any, limits: Any) -> Any:
    """Multiply the distance from black, within `limits`, which are (black, white)."""
    return _stretch(xp, images, limits[:, :1], factors, limits)


def contrast(xp: Any, images: Any, factors: Any, limits: Any) -> Any:
    """Multiply the distance from each channel's mean, which passes over missing values."""
    known = xp.isfinite(images)
    # Summed in two stages, because one running sum in float32 would drift on a large image.
    totals = xp.where(known, images, 0).astype(factors.dtype).sum(axis=1).sum(axis=1)
    counts = known.astype(factors.dtype).sum(axis=1).sum(axis=1)
    return _stretch(xp, images, totals / xp.maximum(counts, 1), factors, limits)


def saturate(xp: Any, images: Any, factors: Any, limits: Any) -> Any:
    """Multiply the S of HSV, up to 1. With H and V held, that scales each channel's distance from V."""
    rgb, value, least = _split(xp, images)
    black, chroma = limits[:, 0, None, None], value - least
    gain = xp.minimum(factors[:, None, None], xp.maximum(value - black, 0) / xp.where(chroma > 0, chroma, 1))
    return _join(xp, [xp.maximum(value - (value - channel) * gain, black) for channel in rgb], images)


def turn_hue(xp: Any, images: Any, turns: Any) -> Any:
    """Add to the H of HSV, where 1 is the whole circle."""
    (red, green, blue), value, least = _split(xp, images)
    chroma = value - least
    lead = xp.where(value == red, green - blue, xp.where(value == green, blue - red, red - green))
    sector = xp.where(value == red, 0, xp.where(value == green, 2, 4)).astype(value.dtype)
    sixths = sector + lead / xp.where(chroma > 0, chroma, 1) + 6 * turns[:, None, None]

    def channel(phase: int) -> Any:
        k = sixths + phase
        k = k - 6 * xp.floor(k / 6)
        return xp.maximum(value - chroma * xp.clip(xp.minimum(k, 4 - k), 0, 1), least)

    return _join(xp, [channel(5), channel(3), channel(1)], images)


def rounded(xp: Any, values: Any, dtype: Any) -> Any:
    """Floats back in the images' own type, to the nearest whole number if need be."""
    return (values if dtype.kind == "f" else xp.rint(values)).astype(dtype)


@cache
def working_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The smallest float, of 32 bits at least, that holds every value of `dtype`."""
    return np.result_type(dtype, np.float32)


def border_of(images: Array) -> Array:
    """(rows, pixels, channels)."""
    return np.concatenate([images[:, 0], images[:, -1], images[:, 1:-1, 0], images[:, 1:-1, -1]], axis=1)


def fill_colours(images: Array, fill: Fill) -> Array:
    """(rows, channels), in the images' type. The background is the median of an image's own border."""
    rows, _, _, channels = images.shape
    if isinstance(fill, str):
        border = border_of(images).transpose(0, 2, 1).astype(working_type(images.dtype), order="C")
        border.sort()
        return border[..., border.shape[-1] // 2].astype(images.dtype)
    colour = np.asarray(fill)
    if colour.size not in (1, channels):
        raise DataError(f"fill has {colour.size} values, but the images have {channels} channels.")
    with np.errstate(invalid="ignore"):
        held = colour.astype(images.dtype)
    if images.dtype.kind != "f" and (held != colour).any():
        raise DataError(f"{images.dtype} images cannot hold fill={fill}. Give it in the images' own units.")
    return np.broadcast_to(held, (rows, channels))


def _stretch(xp: Any, images: Any, pivots: Any, factors: Any, limits: Any) -> Any:
    gain, limits = factors[:, None, None, None], limits[:, None, None]
    values = images.astype(gain.dtype) * gain + pivots[:, None, None] * (1 - gain)
    return rounded(xp, xp.clip(values, limits[..., :1], limits[..., 1:]), images.dtype)


def _split(xp: Any, images: Any) -> tuple[list[Any], Any, Any]:
    """The three channels, and each pixel's greatest and least."""
    rgb = [images[..., index].astype(working_type(images.dtype)) for index in range(3)]
    return rgb, reduce(xp.maximum, rgb), reduce(xp.minimum, rgb)


def _join(xp: Any, rgb: list[Any], images: Any) -> Any:
    alpha = [images[..., 3]] if images.shape[-1] == 4 else []
    return xp.stack([rounded(xp, channel, images.dtype) for channel in rgb] + alpha, axis=-1)


def _in_numpy(kernel: Callable[..., Any], arguments: Sequence[Array]) -> Any:
    with np.errstate(invalid="ignore"):
        return kernel(np, *arguments)


def _in_jax(kernel: Callable[..., Any], arguments: Sequence[Array]) -> Any:
    import jax

    count = len(arguments[0])
    if missing := _ROWS[bisect_left(_ROWS, count)] - count:
        arguments = [np.concatenate([a, np.zeros((missing, *a.shape[1:]), a.dtype)]) for a in arguments]
    function = _compile(kernel, arguments[0].shape, arguments[0].dtype)
    wide = arguments[1].dtype == np.float64
    if wide == jax.enable_x64.value:
        return function(*arguments)
    with jax.enable_x64(wide):
        return function(*arguments)


@lru_cache(maxsize=128)
def _compile(kernel: Callable[..., Any], shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
    """A function of its own for each shape, so that dropping it from this cache frees its machine code."""
    import jax

    def traced(*arguments: Any) -> Any:
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            return kernel(jax.numpy, *arguments)

    return jax.jit(traced)
