"""Turning fractions into whole numbers that add up."""

import numbers
from collections.abc import Iterable

import numpy as np

from fedloom.data.examples import Array
from fedloom.errors import SettingError, real_number, whole_number


def counts_or_fractions(sizes: object) -> tuple[int, ...] | tuple[float, ...]:
    """The user's `sizes`, checked: ints if all of them are ints, and floats otherwise."""
    given = list(sizes) if isinstance(sizes, Iterable) and not isinstance(sizes, str) else []
    if not given:
        raise SettingError(
            f"sizes must list counts or fractions, such as [80, 20] or [0.8, 0.2], not {sizes!r}."
        )
    if all(isinstance(size, numbers.Integral) for size in given):
        return tuple(whole_number("Each of sizes", size, 0) for size in given)
    return tuple(real_number("Each of sizes", size) for size in given)


def apportion(total: int, weights: Array) -> Array:
    """Counts that add up to `total`, in proportion to `weights`. The largest remainders are rounded up."""
    exact = weights / weights.sum() * total
    counts: Array = np.floor(exact).astype(np.int64)
    counts[np.argsort(counts - exact, kind="stable")[: total - counts.sum()]] += 1
    return counts


def deal(total: int, weights: Array, rng: np.random.Generator) -> Array:
    """An owner for each of `total` things. Shares are rounded up or down at random, without bias."""
    ends = np.cumsum(weights, dtype=np.float64)
    points = (np.arange(total) + rng.random()) / max(total, 1) * ends[-1]
    owners: Array = np.searchsorted(ends, np.minimum(points, np.nextafter(ends[-1], 0)), side="right")
    return owners
