"""Means and deviations under differential privacy, for features whose size nobody has stated.

Three noised sums over the clients find each feature's size, then its mean, then its spread about that. Each
sum's noise is scaled to the most that one client can add to it, so together they are one Gaussian release.
With too few clients for three, all of the budget goes to the first.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np

from fedloom.data.examples import Array
from fedloom.secret import Gaussian

_SUMS = 3
_POWERS = np.arange(-12, 25)
_SIZES = 4.0**_POWERS
"""A spread is known to about a factor of two, which is all that training needs."""
_LOG_PRIOR = -2 - np.maximum(0.4 * _POWERS, -1.5 * _POWERS)[:-1]
"""A size far from 1 needs more evidence, above all a small one, which would blow the feature up if wrong."""
_FEWEST, _ENOUGH = 8, 12
"""Clients, in deviations of the noise: the fewest whose mean is worth having, and a peak that is beyond doubt."""
_REACH = 3.0
"""A client's mean is clipped at so many times the feature's size."""

Values = Callable[[], Iterator[Array]]
"""Gives each client's values as a matrix with a column for each feature, and NaN for a gap; or a stack of those.

Under DP-SGD, every row counts as a client here.
"""


def noised_moments(
    values: Values, count: int, width: int, noise: float, gaussian: Gaussian
) -> tuple[Array, Array]:
    """Each feature's mean and deviation, over `count` clients that count alike. NaN is what noise hides."""
    deviation = noise * math.sqrt(_SUMS * width)
    if count < _FEWEST * deviation:
        size = _spread(values, count, np.zeros(width), noise * math.sqrt(width), gaussian)
        return np.full(width, np.nan), size
    size = _spread(values, count, np.zeros(width), deviation, gaussian)
    bound = _REACH * np.nan_to_num(size, nan=1.0)

    sums = np.zeros((2, width))
    for mean in map(_column_means, values()):
        is_known = np.isfinite(mean)
        sums += np.where(is_known, np.clip(mean / bound, -1, 1), 0).sum(axis=0), is_known.sum(axis=0) / 2
    total, half_count = sums + math.hypot(1, 1 / 2) * deviation * gaussian(sums.shape)
    mean = bound * np.clip(total / np.maximum(2 * half_count, 1), -1, 1)

    spread = _spread(values, count, mean, deviation, gaussian)
    spread = np.where(np.isnan(spread), size, spread)
    return np.where(np.isnan(size), np.nan, mean), np.where(np.isnan(size), np.nan, spread)


def _spread(values: Values, count: int, centre: Array, deviation: float, gaussian: Gaussian) -> Array:
    """The usual root mean square distance from `centre`, by a histogram in which each client counts once."""
    features = np.arange(len(centre))
    counts = np.zeros((len(centre), len(_SIZES)))
    for client in values():
        with np.errstate(over="ignore"):
            distance = np.sqrt(_column_means((client - centre) ** 2))
        nearest = np.searchsorted(2 * _SIZES[:-1], np.nan_to_num(distance))
        np.add.at(counts, (features, nearest), distance > 0)
    counts = counts + deviation * gaussian(counts.shape)

    # The log odds, against noise alone, that the clients are all in one bin, or split between it and the next.
    deviation = max(deviation, 1e-3)
    crowd = min(count, _ENOUGH * deviation)
    whole = crowd * counts[:, :-1] - crowd**2 / 2
    split = crowd * (counts[:, :-1] + counts[:, 1:]) / 2 - crowd**2 / 4
    odds = np.maximum(whole, split) / deviation**2 + _LOG_PRIOR

    # The best bin, and as much of its neighbours as stands clear of the noise.
    away = np.abs(np.arange(len(_SIZES)) - odds.argmax(axis=1, keepdims=True))
    shares = np.where(away <= 1, np.maximum(counts - 2 * deviation, 1e-9 * (away == 0)), 0)
    spread = np.sqrt(shares @ _SIZES**2 / shares.sum(axis=1))
    return np.where(odds.max(axis=1) > 0, spread, np.nan)


def _column_means(values: Array) -> Array:
    is_known = np.isfinite(values)
    with np.errstate(invalid="ignore", over="ignore"):
        return np.atleast_2d(values.sum(axis=-2, where=is_known) / is_known.sum(axis=-2))
