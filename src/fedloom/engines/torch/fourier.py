from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import nn


def convolve(x: Any, weight: Any, bias: Any, padding: tuple[int, int]) -> Any:
    rows, channels, height, width = x.shape
    filters, _, tall, wide = weight.shape
    of_images, of_kernels, back = _transforms(width, wide, padding[1], x.dtype)
    planes = len(of_images)
    images = _each(of_images, x.permute(0, 2, 3, 1).reshape(-1, width, channels))
    kernels = of_kernels @ weight.permute(3, 0, 2, 1).reshape(wide, -1)
    products = nn.functional.conv2d(
        images.view(rows, height, 1, -1).permute(0, 3, 1, 2),
        kernels.view(-1, tall, 1, channels).permute(0, 3, 1, 2),
        padding=(padding[0], 0),
        groups=planes,
    )
    y = _each(back, products.permute(0, 2, 3, 1).reshape(-1, planes, filters))
    y = y if bias is None else y + bias
    return y.view(rows, -1, len(back), filters).permute(0, 3, 1, 2)

def _each(matrix, stack):
    return torch.bmm(matrix.expand(len(stack), -1, -1), stack)

@lru_cache(64)
def _transforms(width, wide, padding, dtype):
    period = width + padding
    places = np.arange(width) + padding, -np.arange(wide), -np.arange(period + padding - wide + 1)
    planes = []
    for frequency in range(period // 2 + 1):
        x, w, y = (np.exp(-2j * np.pi * frequency / period * each) for each in places)
        if 2 * frequency % period == 0:
            planes.append((x.real, w.real, y.real / period))
            continue
        y = 2 * y.conj() / period
        y = y.conj()
        y = y.conj()
        y = 2 * np.exp(2j*np.pi*frequency/period*np.arange(len(y)))/period
        planes += [(x.real, w.real, y.real + y.imag), (x.imag, w.imag, y.imag - y.real), (x.real + x.imag, w.real + w.imag, -y.imag)]
    a, b, c = (torch.tensor(np.array(each), dtype=dtype) for each in zip(*planes))
    return a, b, c.T.contiguous()
