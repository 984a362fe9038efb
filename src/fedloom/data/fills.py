"""A table's missing numbers, filled as a client is read, so that each split can take means of its own."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np

from fedloom.data.examples import Array, Examples, count_rows, real_rows
from fedloom.data.source import Ids, Source
from fedloom.data.views import Changed, Selected, Unchanged, View, with_source
from fedloom.errors import DataError, FedloomError

Encoding: TypeAlias = Mapping[str, Any]
Encoded: TypeAlias = tuple[Source, Encoding | None]

_VALUES_AT_ONCE = 1 << 20
_HEADROOM = 2.0**64
"""Dividing by it is exact, and keeps a sum from overflowing."""


class Filled(View):
    """The parent's clients, with `means` in place of each NaN in `x`."""

    def __init__(self, parent: Source, means: Array, *, own: bool) -> None:
        super().__init__(parent)
        self.means = means
        self.own = own
        """Whether the means are of these very rows, so that holding some out has to change them."""

    def read(self, client_id: str) -> Examples:
        return fill(self.parent.read(client_id), self.means)

    def size(self, client_id: str) -> int | None:
        return self.parent.size(client_id)


def fill(examples: Examples, means: Array) -> Examples:
    x = examples.get("x")
    if x is None or x.dtype.kind != "f" or x.shape[1:] != means.shape or not (gaps := np.isnan(x)).any():
        return examples
    return examples | {"x": np.where(gaps, means.astype(x.dtype), x)}


def means_of(source: Source) -> Array:
    """The mean of each value of `x` over the real rows that have it, or 0 where none does.

    Its sum is `math.fsum`'s, whatever the rows' order: a run's folder keeps a digest of the filled rows.
    """
    sums, counts = list[Array](), np.zeros(())
    low, high = np.full((), np.nan), np.full((), np.nan)
    for x in _blocks(source):
        low, high = np.fmin(low, np.fmin.reduce(x)), np.fmax(high, np.fmax.reduce(x))
        known = ~np.isnan(x)
        counts, values = counts + known.sum(axis=0), np.where(known, x, 0).astype(np.float64) / _HEADROOM
        # The top 30 bits add up with no rounding, and that of the rest is too small to show.
        grid = np.ldexp(1.0, np.frexp(np.abs(values).max(axis=0))[1] + 23)
        top = values + grid - grid
        sums += top.sum(axis=0), (values - top).sum(axis=0)
    means = np.apply_along_axis(math.fsum, 0, sums or [np.zeros(())]) / np.maximum(counts, 1) * _HEADROOM
    return np.where(low == high, low, means)  # Rounding must not make a constant vary.


def _blocks(source: Source) -> Iterator[Array]:
    parts, size = [], 0
    for client_id in source.ids:
        if count_rows(rows := real_rows(source.read(client_id))):
            step = 1 + _VALUES_AT_ONCE // max(rows["x"][0].size, 1)
            for start in range(0, len(rows["x"]), step):
                parts.append(rows["x"][start : start + step])
                if (size := size + parts[-1].size) >= _VALUES_AT_ONCE:
                    yield np.concatenate(parts)
                    parts, size = [], 0
    if parts:
        yield np.concatenate(parts)


def fills_in(encoding: Encoding) -> Array:
    """What the encoding puts in each column of `x` for a missing number."""
    each = ([f["fill"]] if "fill" in f else [0.0] * len(f["categories"]) for f in encoding["features"])
    return np.array([value for values in each for value in values], np.float64)


def features_in(encoding: Encoding | None) -> list[str]:
    """What each column of a table's `x` holds."""
    return [
        feature["name"].casefold() + ("" if part is None else f"={part}")
        for feature in (encoding["features"] if encoding and encoding.get("kind") == "table" else ())
        for part in feature.get("categories", [feature.get("date")])
    ]


def with_fills(encoding: Encoding, means: Array | None) -> Encoding:
    """The encoding with these means as its fills. None leaves the gaps open."""
    features, place = [], 0
    for feature in encoding["features"]:
        if "fill" in feature:
            feature = {**feature, "fill": None if means is None else float(means[place])}
        features.append(feature)
        place += 1 if "fill" in feature else len(feature["categories"])
    return {**encoding, "features": features, "fills_by_mean": means is not None}


def filling_of(source: Source) -> Filled | None:
    """The filling beneath any `map`, `cache` and augmentation."""
    while isinstance(source, Changed | Unchanged):
        source = source.parent
    return source if isinstance(source, Filled) else None


def rebuilt(source: Source, change: Callable[[Filled], Source]) -> Source:
    """The same views, over a changed filling."""
    filled = filling_of(source)
    assert filled is not None
    return with_source(source, filled, change(filled))


def holds_features(source: Source, beneath: Source | None = None) -> bool:
    """Whether `x` is still the table's own, or that of the source `beneath`: no `map` has changed it."""
    while source is not beneath and isinstance(source, View):
        view, source = source, source.parent
        for client_id in view.ids if isinstance(view, Changed) else ():
            before = source.read(client_id)
            if count_rows(before) and not _is_alike(view.read(client_id).get("x"), before.get("x")):
                return False
    return True


def _is_alike(one: Array | None, other: Array | None) -> bool:
    if one is None or other is None or one.shape != other.shape:
        return False
    if "f" in (one.dtype.kind, other.dtype.kind) and object not in (one.dtype, other.dtype):
        return bool(np.allclose(one, other, rtol=1e-5, atol=1e-5, equal_nan=True))
    return all(map(np.array_equal, one, other)) if one.dtype == object else np.array_equal(one, other)


def reopened(source: Source) -> Source:
    """The source with NaN again wherever a mean was filled in. A `map` has to pass those through."""
    if (filled := filling_of(source)) is None:
        return source
    opened = rebuilt(source, lambda filled: filled.parent)
    view = source
    while isinstance(view, Unchanged):
        view = view.parent
    if view is not filled and not all(_keeps_gaps(source, opened, filled, key) for key in source.ids):
        raise DataError(
            "This table's missing numbers were filled with means over all its rows, and map() has worked "
            "those into other values, so they cannot be taken out again. Split before map(), or give "
            "from_table a constant fill=."
        )
    return opened


def _keeps_gaps(source: Source, opened: Source, filled: Filled, client_id: str) -> bool:
    before = source.read(client_id)
    if not count_rows(before):
        return True
    try:
        with np.errstate(invalid="ignore"):
            after = opened.read(client_id)
    except FedloomError:
        return False
    if "x" in after and after["x"].dtype.kind == "f" and after["x"].shape == before["x"].shape:
        gaps = np.isnan(after["x"])
        rows_with_gaps = np.isnan(filled.parent.read(client_id)["x"]).reshape(-1, filled.means.size).any(1)
        if gaps.reshape(len(gaps), -1).any(1).sum() > rows_with_gaps.sum():
            return False
        after = after | {"x": np.where(gaps, before["x"], after["x"])}
    return all(_is_alike(after.get(name), column) for name, column in before.items())


def _own_means(opened: Source, encoding: Encoding | None) -> tuple[Filled, Encoding | None]:
    means = means_of(opened)
    if encoding is not None and means.shape == fills_in(encoding).shape and holds_features(opened):
        encoding = with_fills(encoding, means)
    return Filled(opened, means, own=True), encoding


def subset(source: Source, encoding: Encoding | None, ids: Ids) -> Encoded:
    """Some of the clients. Where gaps are filled with means, the other clients have no part in those."""
    filled = filling_of(source)
    if filled is None or not filled.own or not ids:
        return Selected(source, ids), encoding
    refilled, encoding = _own_means(Selected(filled.parent, ids), encoding)
    return rebuilt(source, lambda _: refilled), encoding


def sides(
    source: Source, encoding: Encoding | None, split: Callable[[Source], tuple[Source, Source]]
) -> tuple[Encoded, Encoded]:
    """The training and test sides of `split`. Where gaps are filled with means, both get the training side's."""
    filled = filling_of(source)
    if filled is None or not filled.own:
        train, test = split(source)
    else:
        train, test = split(reopened(source))
        train, encoding = _own_means(train, encoding)
        test = Filled(test, train.means, own=False)
    return (train, encoding), (test, encoding)


def for_storing(source: Source) -> tuple[Source, dict[str, Any] | None]:
    """The rows to store, with their gaps open, and the JSON values that say how to fill them."""
    filled = filling_of(source)
    if filled is not None and holds_features(source, filled):
        with suppress(DataError):
            return reopened(source), {"means": filled.means.tolist(), "own": filled.own}
    return source, None
