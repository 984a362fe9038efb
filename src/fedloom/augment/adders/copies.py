"""Adders that make up no values: they repeat or thin a client's rows, or take them from a pool."""

from dataclasses import KW_ONLY, dataclass, field

import numpy as np

from fedloom.augment.adders.base import ByClass, Count, Labels, complete, draw_rows, labels_like, row_classes
from fedloom.augment.images import reshape_rows
from fedloom.augment.ranges import check_same_range
from fedloom.augment.steps import Adder, Context, columns_read
from fedloom.data.examples import SYNTHETIC, Array, Examples, as_examples, copy, count_rows, is_real, take
from fedloom.data.labels import rows_by_code
from fedloom.errors import DataError, SettingError, quoted, real_number

_PREPARE = "Prepare the pool just as the clients' rows are prepared."


@dataclass(frozen=True, kw_only=True)
class FromOwnRows(ByClass):
    """An adder whose every row starts from one of the client's, so it cannot add a class."""

    labels: Labels = "own"
    count: Count = "balance"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.labels == "missing":
            raise SettingError(
                f"{type(self).__name__} works from a client's own rows, so it cannot add missing labels. "
                "Use Share or Generate."
            )

    def _draw(self, examples: Examples, context: Context) -> tuple[Array, Array]:
        """Each of the client's rows' class, and the rows to start from."""
        held = row_classes(examples, context.label)
        return held, draw_rows(held, self._plan(held, np.unique(held), examples, context.rng), context.rng)


@dataclass(frozen=True, kw_only=True)
class Oversample(FromOwnRows):
    """Add copies of a client's rows: by default, until each of its classes is as large as its largest.

    Args:
        labels: The classes to repeat: "own" for all that the client has, or a class, or a list.
        count: "balance", a number of rows (20), or a fraction of the client's real rows (0.5).
    """

    def _rows(self, examples: Examples, context: Context) -> Examples:
        return take(examples, self._draw(examples, context)[1])


@dataclass(frozen=True)
class Undersample(Adder):
    """Leave out rows of a client's larger classes, afresh in each round. It runs with the adders, in their order.

    The client's weight stays as it was, and so do its steps under `match_steps`. One with a single class keeps all.

    Args:
        ratio: The most rows that a class keeps, for each row of the client's smallest class.
    """

    ratio: float = 1.0

    def __post_init__(self) -> None:
        real_number("Undersample: ratio", self.ratio, 1)

    def __call__(self, examples: Examples, context: Context) -> Examples:
        return take(examples, slice(0))

    def kept(self, examples: Examples, context: Context) -> Array:
        """The numbers of the rows that stay, in order."""
        _, held, sizes = np.unique(
            row_classes(examples, context.label), return_inverse=True, return_counts=True
        )
        # Real rows come first, so that a class keeps those before any that were added.
        order = np.lexsort((context.rng.random(len(held)), ~is_real(examples)))
        most = int(self.ratio * sizes.min())
        return np.sort(np.concatenate([rows[:most] for rows in rows_by_code(held, len(sizes), order)]))


@dataclass(frozen=True, eq=False)
class Share(ByClass):
    """Add real rows from a pool that every client may see (Zhao et al. 2018). By default, all of it.

    Keep the pool apart from the validation and test data.

    Args:
        pool: Examples with the clients' columns. Any that the model does not read may be left out.
        labels: "all", "missing" (those that the client lacks), "own", a class, or a list. Rows are then
            spread evenly over those classes. By default they are drawn whatever their label.
        count: A number of rows (20), a fraction of the client's real rows (0.5), or "balance". A row is
            repeated only when the pool has too few.
    """

    pool: Examples = field(repr=False)
    _: KW_ONLY
    labels: Labels | None = None
    count: Count | None = None

    def __post_init__(self) -> None:
        if hasattr(self.pool, "pooled"):
            raise DataError("Share takes examples, not a federation. Pass federation.pooled().")
        object.__setattr__(self, "pool", copy(as_examples(self.pool, "Share's pool")))
        if not count_rows(self.pool):
            raise DataError("Share's pool has no rows.")
        super().__post_init__()

    def _rows(self, examples: Examples, context: Context) -> Examples:
        # Only what the model never sees may be filled in from the client's rows.
        for name in columns_read(examples, context):
            if name not in self.pool and name != SYNTHETIC:
                raise DataError(
                    f"The pool has no {quoted(name)}, only {', '.join(map(quoted, self.pool))}. It needs every "
                    "column that the model or its preprocess may read."
                )
        rows = take(self.pool, self._draw(examples, context))
        made = {key: _conform(rows, key, own, context.label) for key, own in examples.items() if key in rows}
        return complete(made, examples, context.rng)

    def _draw(self, examples: Examples, context: Context) -> Array:
        every, rng = np.arange(count_rows(self.pool)), context.rng
        if self.labels is None and self.count != "balance":
            return (
                every if self.count is None else np.resize(rng.permutation(every), self._count_for(examples))
            )
        held, pooled = row_classes(examples, context.label), row_classes(self.pool, context.label, "the pool")
        self._check_offered(offered := np.unique(pooled), "the pool")
        if self.count is None:
            return np.flatnonzero(np.isin(pooled, self._classes(held, offered)))
        return draw_rows(pooled, self._plan(held, offered, examples, rng), rng)


def _conform(rows: Examples, name: str, own: Array, label: str) -> Array:
    """One column of the pool's rows in the client's shape and type, where that changes no value."""
    values, what = rows[name], f"The pool's {quoted(name)}"
    numeric = own.dtype.kind in "biuf"
    if numeric != (values.dtype.kind in "biuf"):
        raise DataError(f"{what} is {values.dtype}, but the client's is {own.dtype}. {_PREPARE}")
    if not numeric:
        return values.astype(object) if own.dtype == object else values
    if name == label and np.prod(values.shape[1:]) != np.prod(own.shape[1:]):
        return labels_like(row_classes(rows, label, "the pool"), own)
    values = reshape_rows(values, own.shape[1:], what)
    if name != label and own.ndim > 1:
        check_same_range(values, own, what, _PREPARE)
    converted = values.astype(own.dtype, copy=False)
    if own.dtype.kind != "f" and not np.array_equal(converted, values):
        raise DataError(f"{what} has values that the client's {own.dtype} cannot hold. {_PREPARE}")
    return converted
