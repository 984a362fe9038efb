"""A seed's data: the held-out rows and the pool are cut first, and the rest is partitioned among clients."""

import numbers
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fedloom import seeds
from fedloom.data import fills
from fedloom.data.examples import Array, Examples, as_examples, column_of, count_rows, real_rows
from fedloom.data.federation import Federation, series_of
from fedloom.data.overlap import overlap_in
from fedloom.data.standardize import Standardize
from fedloom.data.times import TIME
from fedloom.data.windows import windows_in
from fedloom.errors import DataError, SettingError, quoted
from fedloom.experiments.pool import Pool
from fedloom.partition import Partitioner
from fedloom.readers.memory import from_arrays, from_clients

Data: TypeAlias = Federation | Examples
Part: TypeAlias = Data | float | None
"""Rows of its own; or a fraction or a count of the training rows, to take away from them."""

_CACHED_BYTES = 2**30
_MOST_CLASSES = 10_000


class Apart(NamedTuple):
    """What keeps held-out rows apart from training rows, as `split_examples` takes it."""

    group: str | None = None
    order: str | None = None
    gap: int = 0


_AT_RANDOM = Apart()


@dataclass(frozen=True, eq=False)
class Task:
    """Facts about the training rows alone, to size a model by. Each is measured when it is first read."""

    rows: Federation = field(repr=False)
    _fit: Callable[[str, Any], Standardize] | None = field(default=None, repr=False)

    @cached_property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one row of `x`."""
        return tuple(next(self._column("x")).shape[1:])

    @cached_property
    def classes(self) -> tuple[str, ...] | None:
        """The names of the classes in `y`. None if it holds floats, which are taken for quantities."""
        if self.labels or self.rows.classes is not None or next(self._column("y")).dtype.kind == "f":
            return self.rows.classes
        labels = np.unique(np.concatenate([np.unique(column) for column in self._column("y")]))
        if labels.dtype.kind not in "biu" or labels[0] < 0 or labels[-1] >= _MOST_CLASSES:
            raise DataError(
                f'"y" runs from {labels[0]} to {labels[-1]}. Number the classes from 0, or make quantities floats.'
            )
        return tuple(map(str, range(max(2, int(labels[-1]) + 1))))

    @cached_property
    def labels(self) -> tuple[str, ...] | None:
        """The names of a table's label columns, if it has several."""
        names = (self.rows.encoding or {}).get("label")
        is_whole = isinstance(names, list) and next(self._column("y")).shape[1:] == (len(names),)
        return tuple(names or ()) if is_whole else None

    @cached_property
    def outputs(self) -> int:
        """One for each class, or for each number in a row of `y`."""
        return len(self.classes) if self.classes else int(next(self._column("y"))[0].size)

    @cached_property
    def scaling(self) -> Standardize:
        """Brings `x` to mean 0 and standard deviation 1. Under privacy it is the pool's, or noised and charged."""
        return self._scaling("x", "auto")

    def _scaling(self, column: str, axis: Any) -> Standardize:
        return self._fit(column, axis) if self._fit else Standardize.fit(self.rows, column, axis=axis)

    def _column(self, name: str) -> Iterator[Array]:
        for client_id in self.rows:
            if count_rows(rows := real_rows(self.rows.peek(client_id))):
                yield column_of(rows, name, f"client {quoted(client_id)}", "the model's own fl.Model")


@dataclass(frozen=True, eq=False)
class Split:
    """All that does not depend on the partition."""

    task: Task
    test: Data
    validation: Data | None
    pool_rows: Examples | None
    pool: Pool
    seed: int
    overlap: dict[tuple[str, ...], int] = field(default_factory=dict)
    """Test rows that are in training, by the columns that were compared."""

    def partitioned(self, partition: Partitioner | None) -> Federation:
        rows = self.task.rows
        if partition is None:
            return rows
        source = from_arrays(rows.pooled(), partition, self.seed).source
        return Federation(source, classes=rows.classes, encoding=rows.encoding)


class SplitCache:
    """Keeps the last split and its last partition, which the next arm of a study uses again."""

    def __init__(self, generators: Path | None, *, shared: bool = False) -> None:
        """`shared` is whether other processes train generators for that folder meanwhile."""
        self._generators, self._is_shared = generators, shared
        self._key: object = None
        self._kept: dict[bool, tuple[Split, Partitioner | None, Federation]] = {}

    def get(
        self,
        parts: tuple[Data, Part, Part, Part],
        partition: Partitioner | None,
        seed: int,
        *,
        private: bool,
        test_seed: int | None = None,
        apart: Apart = _AT_RANDOM,
    ) -> tuple[Split, Federation]:
        key = (
            seed,
            test_seed,
            apart,
            [repr(part) if isinstance(part, numbers.Real) else id(part) for part in parts],
        )
        if key != self._key:
            self._key, self._kept = key, {}
        kept = self._kept.get(private)
        if kept is None or kept[1] != partition:
            cut = kept[0] if kept else split(*parts, seed, self._generators, private, test_seed, apart)
            cut.pool._is_shared = self._is_shared
            self._kept[private] = kept = cut, partition, cut.partitioned(partition)
        return kept[0], kept[2]


def split(
    train: Data,
    test: Part,
    validation: Part,
    pool: Part,
    seed: int,
    folder: Path | None,
    private: bool = False,
    test_seed: int | None = None,
    apart: Apart = _AT_RANDOM,
) -> Split:
    """Cut the parts. A table's gaps get the training rows' means, unless the user gave a constant.

    If `private` they get the pool's means; with no pool they stay NaN, and the encoding's fills are None.
    """
    windows, (rest, again) = windows_in((whole := as_federation(train)).source), series_of(whole)
    parts: dict[str, Any] = {"test": test, "validation": validation, "pool": pool}
    encoding = rest.encoding or {}
    if learns_fills := encoding.get("kind") == "table" and (encoding["fills_by_mean"] or has_open_gaps(rest)):
        rest = _reopened(rest, insist=private or any(isinstance(p, numbers.Real) for p in parts.values()))
    if (first := next(rows_by_client(rest), None)) is None:
        raise DataError("The training data has no rows.")
    total = sum(rest.sizes().values())
    has_classes = "y" in first and first["y"].dtype.kind in "biu" and first["y"].size == len(first["y"])
    is_small = total * sum(column[:1].nbytes for column in first.values()) < _CACHED_BYTES
    rest = rest.cache() if is_small else rest

    if apart.group is None and apart.order is None:
        # At random, a test window's values would be in its neighbours, in training.
        if windows:
            apart = apart._replace(order=windows.order)
        elif overlap := overlap_in(first):
            apart = Apart(None, TIME, max(apart.gap, overlap))
    stratify = has_classes and apart.order is None

    left, were_cut = float(total), list[str]()
    for name, part in parts.items():
        if isinstance(part, numbers.Real):
            count = _count(name, part, total, left)
            own = test_seed if name == "test" and test_seed is not None else seed
            draws = seeds.integer(own, f"split/{name}")
            sides = again(rest).split_examples(
                count / left, draws, stratify, apart.group, order=apart.order, gap=apart.gap
            )
            rest, cut = (series_of(side)[0] for side in sides)
            were_cut.append(name)
            rest, parts[name] = (rest.cache(), cut.cache()) if is_small else (rest, cut)
            left -= count
        elif part is not None and not isinstance(part, Federation):
            parts[name] = as_examples(part, name)
    if learns_fills:
        parts = {name: _reopened(part, insist=private and name == "pool") for name, part in parts.items()}
        means = _means(parts["pool"] if private else rest)
        if means is not None and fills.holds_features(rest.source):
            encoding = with_means(encoding, means)
        if private and encoding is rest.encoding:
            encoding = fills.with_fills(encoding, None)
        rest, *held_out = filled([rest, *parts.values()], means, encoding)
        parts = dict(zip(parts, held_out, strict=True))
    rest, parts = again(rest), parts | {name: again(parts[name]) for name in were_cut}
    for name, part in parts.items():
        # Rows with no clients of their own are one client, and a pool has none.
        if isinstance(part, Federation) and (name == "pool" or len(part) == 1):
            parts[name] = part.pooled()
    public = Pool(parts["pool"], seed, folder)
    return Split(Task(rest), parts["test"], parts["validation"], parts["pool"], public, seed)


def rows_by_client(data: Data | None, *, real: bool = False) -> Iterator[Examples]:
    """Of each client that has any. Examples are one client."""
    each = map(data.peek, data) if isinstance(data, Federation) else [data] if data else []
    return filter(count_rows, map(real_rows, each) if real else each)


def has_open_gaps(rows: Federation) -> bool:
    """Whether a table's encoding has yet to say what fills some column's gaps."""
    return any(feature.get("fill", 0) is None for feature in (rows.encoding or {}).get("features", ()))


def with_means(encoding: fills.Encoding, means: Array) -> fills.Encoding:
    """The encoding with these fills, if they are of its features."""
    return fills.with_fills(encoding, means) if means.shape == fills.fills_in(encoding).shape else encoding


def filled(parts: list[Any], means: Array | None, encoding: fills.Encoding) -> list[Any]:
    """The parts with `means` in their gaps. Those that are coded as the first one is get the new `encoding`."""

    def fill(data: Any) -> Any:
        if not isinstance(data, Federation):
            return data if data is None or means is None else fills.fill(data, means)
        source = data.source if means is None else fills.Filled(data.source, means, own=False)
        is_alike = data.encoding == parts[0].encoding
        return Federation(source, classes=data.classes, encoding=encoding if is_alike else data.encoding)

    return list(map(fill, parts))


def as_federation(data: Data) -> Federation:
    return data if isinstance(data, Federation) else from_clients({"all": data})


def _count(name: str, part: Any, total: int, left: float) -> float:
    count = float(part if isinstance(part, numbers.Integral) else part * total)
    if isinstance(part, bool) or not 1 <= count <= left - 1:
        raise SettingError(
            f"{name} = {part!r} must be a fraction or a count that takes at least one of the {total:,} rows, "
            f"and leaves some of the {left:,.0f} that remain to train on."
        )
    return count


def _reopened(data: Any, *, insist: bool) -> Any:
    """With NaN again where a mean was filled in, if that can be undone."""
    if not isinstance(data, Federation):
        return data
    try:
        return Federation(fills.reopened(data.source), classes=data.classes, encoding=data.encoding)
    except DataError:
        if insist:
            raise
        return data


def _means(data: Data | None) -> Array | None:
    first = next(rows_by_client(data), {})
    if data is None or "x" not in first or first["x"].dtype.kind != "f" or not first["x"].size:
        return None
    return fills.means_of(as_federation(data).source)
