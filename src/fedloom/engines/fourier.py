"""Convolutions as products of spectra, which for wide kernels and many channels take far less arithmetic.

The images are small, so a Fourier transform is two matrix products: one down the image, and one across it.
Complex numbers are two real planes: for each frequency, [[a, -b], [b, a]] @ [c, d] is (a + bi) * (c + di).
"""

from functools import lru_cache
from math import prod
from typing import Any

import numpy as np

from fedloom.data.examples import Array

Pair = tuple[int, ...]
"""Down and across."""

# The matrices are thin, so a multiplication costs about twice what it does in a direct convolution.
_LEAST_SAVING = 3
# Larger arrays are mapped and zeroed afresh in each step, which takes the gain away.
_MOST_NUMBERS = 4 * 2**20


@lru_cache(256)
def pays(images: tuple[int, ...], kernels: tuple[int, ...], padding: Pair) -> bool:
    """Whether spectra are the quicker way, for arguments of these shapes, channels first."""
    (rows, channels), filters = images[:2], kernels[0]
    periods, sizes = _geometry(images[2:], kernels[2:], padding)
    if channels != kernels[1] or min(sizes) < 1:
        return False
    downs = periods[0] // 2 + 1
    frequencies = downs * periods[1]
    # For each of the three spectra: how many images, their size, and how many planes a frequency has.
    spectra = (
        (rows * channels, images[2:], 4),
        (channels * filters, kernels[2:], 2),
        (rows * filters, sizes, 2),
    )
    transforming = sum(
        count * 2 * (downs * height + frequencies * planes) * width
        for count, (height, width), planes in spectra
    )
    products, largest = (
        4 * frequencies * rows * channels * filters,
        max(n * planes for n, _, planes in spectra),
    )
    direct = rows * prod(kernels) * prod(sizes)
    return direct > _LEAST_SAVING * (transforming + products) and largest * frequencies <= _MOST_NUMBERS


def _geometry(image: Pair, kernel: Pair, padding: Pair) -> tuple[Pair, Pair]:
    """The transforms' periods, and the result's size. A transform wraps, so one border of zeros serves both sides."""
    periods = tuple(size + pad for size, pad in zip(image, padding, strict=True))
    return periods, tuple(n + pad - k + 1 for n, pad, k in zip(periods, padding, kernel, strict=True))


@lru_cache(64)
def transforms(image: Pair, kernel: Pair, padding: Pair) -> list[tuple[Array, Array]]:
    """The matrices down and across: for images, for kernels, and for the way back."""
    (tall, wide), (height, width) = _geometry(image, kernel, padding)
    # The spectrum of a real image is symmetric, so half of the frequencies down are enough, and count twice.
    downs = np.arange(tall // 2 + 1)
    shares = np.where(2 * downs % tall, 2, 1) / (tall * wide)

    def matrices(ys: Array, xs: Array, *, blocks: bool = False, scales: Any = 1) -> tuple[Any, Any]:
        down = (scales * np.exp(-2j * np.pi / tall * np.outer(ys, downs))).T
        across = np.exp(-2j * np.pi / wide * np.outer(np.arange(wide), xs))
        real, imaginary = np.hstack([across.real, -across.imag]), np.hstack([across.imag, across.real])
        planes = (real, -imaginary, imaginary, real) if blocks else (real, imaginary)
        return _interleaved(down.real, down.imag), np.tile(_interleaved(*planes), (len(downs), 1, 1))

    down, across = matrices(np.arange(height), np.arange(width), scales=shares)
    return [
        matrices(np.arange(image[0]) + padding[0], np.arange(image[1]) + padding[1], blocks=True),
        # A layer's convolution correlates, so the kernel is taken backwards.
        matrices(-np.arange(kernel[0]), -np.arange(kernel[1])),
        (down.mT, across.mT),
    ]


def _interleaved(*planes: Array) -> Array:
    return np.stack(planes, 1).reshape(-1, planes[0].shape[1]).astype(np.float32, order="C")
