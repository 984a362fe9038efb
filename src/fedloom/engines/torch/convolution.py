"""A convolution through Fourier spectra. All of it is linear algebra, whose gradients autograd knows."""

from functools import lru_cache
from typing import Any

import torch

from fedloom.engines.fourier import Pair, transforms


def convolve(x: Any, weight: Any, bias: Any, padding: Pair, layout: Any) -> Any:
    """`conv2d` in float32 with a stride of one. `layout` is the memory format of the result."""
    (rows, channels), filters = x.shape[:2], len(weight)
    of_images, of_kernels, (down, across) = _tensors(x.shape[2:], weight.shape[2:], padding)
    images = _spectra(x.permute(2, 3, 0, 1), *of_images).view(-1, 2, rows, channels)
    images = images.transpose(1, 2).reshape(-1, 2 * rows, 2 * channels)
    kernels = _spectra(weight.permute(2, 3, 1, 0), *of_kernels).view(-1, 2 * channels, filters)
    halfway = torch.bmm(across, torch.bmm(images, kernels).view(len(across), -1, rows * filters))
    y = (down @ halfway.view(down.shape[1], -1)).view(len(down), -1, rows, filters).permute(2, 3, 0, 1)
    y = y.clone(memory_format=layout)
    return y if bias is None else y.add_(bias.view(-1, 1, 1))


def _spectra(x: Any, down: Any, across: Any) -> Any:
    """From (height, width, ...) to (frequencies down, frequencies across * planes, the rest)."""
    halfway = down @ x.contiguous().view(len(x), -1)
    return torch.bmm(across, halfway.view(len(across), across.shape[2], -1))


@lru_cache(64)
def _tensors(image: Pair, kernel: Pair, padding: Pair) -> list[tuple[Any, ...]]:
    return [tuple(map(torch.from_numpy, pair)) for pair in transforms(image, kernel, padding)]
