"""New table rows between a client's own."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from fedloom.augment.adders.base import features_of
from fedloom.augment.adders.copies import FromOwnRows
from fedloom.augment.steps import Context
from fedloom.data.examples import Array, Examples, take
from fedloom.errors import DataError, SettingError, quoted, whole_number

_DISTANCES_AT_ONCE = 2**22
_MOST_DISTANCES = 2_000_000_000
_MOST_CODES = 20
_TIES = 1e-3
_TOO_FEW_TO_TELL, _MOST_STEPS = 3, 1000
_STEPS = np.arange(1, _MOST_STEPS + 1)


@dataclass(frozen=True, kw_only=True)
class Smote(FromOwnRows):
    """Add rows on the line from a row to one of its nearest neighbours of the same class.

    This is SMOTE (Chawla et al. 2002), with each feature in units of its standard deviation in the client. A
    class of one row is repeated. Codes, flags and the other columns all come from the nearer end of the line, so
    a code stays a code and a one-hot group stays one-hot. Nothing depends on a feature's units.

    Args:
        labels: The classes to add to: "own" for all that the client has, or a class, or a list.
        count: "balance", a number of rows (20), or a fraction of the client's real rows (0.5).
        neighbors: How many of a row's nearest neighbours to choose from.
        discrete: The positions of the features that must not be blended. By default, those with at most 20
            values that repeat or are evenly spaced. One with more is blended, and rounded to a value of its class,
            as all are where none would be blended otherwise.
        column: The column of features. By default, the model's first input, and any others that are floats.
    """

    neighbors: int = 5
    discrete: Sequence[int] | None = None
    column: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        whole_number("neighbors", self.neighbors)
        if self.discrete is not None:
            listed = self.discrete if isinstance(self.discrete, Iterable) else [self.discrete]
            positions = tuple(whole_number("Each position in discrete", value, 0) for value in listed)
            object.__setattr__(self, "discrete", positions)

    def _rows(self, examples: Examples, context: Context) -> Examples:
        name = self.column or context.inputs[0]
        held, starts = self._draw(examples, context)
        if not len(starts):
            return take(examples, starts)
        _check_size(held, starts)
        inputs, targets = self._columns(examples, name, context)
        columns = [examples[key].reshape(len(held), -1) for key in inputs + targets]
        table = np.hstack(columns, dtype=np.float64)
        bounds = np.cumsum([0, *(column.shape[1] for column in columns)])
        precisions = [float(np.finfo(c.dtype).eps) if c.dtype.kind == "f" else 0.0 for c in columns]
        points, counts = _measure(table, np.repeat(precisions, np.diff(bounds)))
        copied, snapped = (counts > 0) & (counts <= _MOST_CODES), counts > _MOST_CODES
        measured = slice(bounds[len(inputs)])
        if self.discrete is not None:
            if max(self.discrete, default=0) >= bounds[1]:
                raise SettingError(
                    f"discrete= has position {max(self.discrete)}, but {quoted(name)} has {bounds[1]} features."
                )
            copied[: bounds[1]], snapped[: bounds[1]] = np.isin(np.arange(bounds[1]), self.discrete), False
        elif copied[measured].all():
            # Copying every feature would only repeat rows.
            snapped[measured], copied[measured] = True, False

        ends, classes = np.empty_like(starts), []
        for value in np.unique(held[starts]):
            members, places = np.flatnonzero(held == value), np.flatnonzero(held[starts] == value)
            origins, near = np.searchsorted(members, starts[places]), points[members, measured]
            ends[places] = members[_draw_neighbors(near, origins, self.neighbors, context.rng)]
            classes.append((members, places))
        gap = context.rng.random((len(starts), 1))
        blend = table[starts] + gap * (table[ends] - table[starts])
        blended = np.isfinite(blend) & ~copied
        for members, places in classes:
            for feature in np.flatnonzero(snapped):
                blend[places, feature] = _closest(table[members, feature], blend[places, feature])

        made = take(examples, np.where(gap[:, 0] < 0.5, starts, ends))
        for key, start, stop in zip(inputs + targets, bounds, bounds[1:], strict=False):
            values, where = (each[:, start:stop].reshape(made[key].shape) for each in (blend, blended))
            values = values if made[key].dtype.kind == "f" else np.rint(values)
            np.copyto(made[key], values, casting="unsafe", where=where)
        return made

    def _columns(self, examples: Examples, name: str, context: Context) -> tuple[list[str], list[str]]:
        """The inputs that distance is measured in, and the further targets that are blended with them."""
        features_of(examples, name)
        # Other whole numbers may be tokens or class ids.
        floats = [k for k, c in examples.items() if c.dtype.kind == "f" and k not in (name, context.label)]
        inputs = [key for key in floats if key in context.inputs and self.column is None]
        targets = [key for key in floats if key in context.other_targets and key not in inputs]
        return [name, *inputs], [key for key in targets if not context._classes.get(key)]


def _check_size(held: Array, starts: Array) -> None:
    """Each row that a new one starts from is measured against its whole class."""
    _, places, sizes = np.unique(held, return_inverse=True, return_counts=True)
    if (distances := sizes[places[np.unique(starts)]].sum()) > _MOST_DISTANCES:
        raise DataError(
            f"finding neighbours would take {distances:,} distances, and the limit is {_MOST_DISTANCES:,}. "
            "Add fewer rows with count=, or use Oversample."
        )


def _measure(table: Array, precisions: Array) -> tuple[Array, Array]:
    """The table in standard deviations, and how many values each feature takes, or 0 if it is continuous."""
    # Rows that an earlier adder copied would make every feature repeat.
    distinct = len({row.tobytes() for row in table})
    points, counts = np.where(np.isfinite(table), table, np.nan), np.zeros(table.shape[1], int)
    for feature, values in enumerate(points.T):
        if (found := levels_of(values, distinct, precisions[feature])) is not None:
            levels, places = found
            known = ~np.isnan(values)
            values[known] = places[np.searchsorted(levels, values[known])]
            counts[feature] = max(1, len(levels))
    points = _centred(points)
    deviations = np.sqrt(np.square(points).sum(axis=0) / np.maximum(np.isfinite(table).sum(axis=0), 1))
    return np.where(np.isfinite(table), points / np.where(deviations > 0, deviations, 1), np.nan), counts


def _centred(points: Array) -> Array:
    """A missing value lies at the mean."""
    known = np.isfinite(points)
    mean = points.sum(axis=0, where=known) / np.maximum(known.sum(axis=0), 1)
    return np.where(known, points - mean, 0)


def _closest(values: Array, wanted: Array) -> Array:
    levels = np.unique(values[np.isfinite(values)])
    return levels[np.searchsorted((levels[1:] + levels[:-1]) / 2, wanted)] if len(levels) else wanted


def _draw_neighbors(points: Array, origins: Array, neighbors: int, rng: np.random.Generator) -> Array:
    """For each origin, one of its nearest other points; itself where it is alone."""
    neighbors = min(neighbors, len(points) - 1)
    if not neighbors:
        return origins
    points = _centred(points)  # This keeps the expanded square below accurate.
    norms = np.square(points).sum(axis=1)
    # Rounding, which differs with the units, would otherwise choose among points that are equally far.
    tie_breakers = 1 + _TIES * np.linspace(0, 1, len(points))

    ranks, chosen = rng.integers(neighbors, size=len(origins)), np.empty_like(origins)
    distinct, places = np.unique(origins, return_inverse=True)
    order, size = np.argsort(places), max(1, _DISTANCES_AT_ONCE // len(points))
    groups = np.split(order, np.searchsorted(places[order], np.arange(size, len(distinct), size)))
    for start, group in zip(range(0, len(distinct), size), groups, strict=True):
        block = distinct[start : start + size]
        distances = -2 * points[block] @ points.T
        distances += norms + _TIES**2
        distances += norms[block, None]
        distances *= tie_breakers
        distances[np.arange(len(block)), block] = np.inf
        nearest = np.sort(np.argpartition(distances, neighbors - 1)[:, :neighbors])
        chosen[group] = nearest[places[group] - start, ranks[group]]
    return chosen


def levels_of(values: Array, rows: int, precision: float) -> tuple[Array, Array] | None:
    """A feature's distinct values and their places from 0 to 1, or None if it is continuous.

    It is not, if its values repeat, or lie on an even grid as whole numbers do however they are scaled.
    `rows` counts the table's distinct rows, and `precision` is that of the type that it was stored in.
    """
    levels = np.unique(values[np.isfinite(values)])
    if len(levels) < 2:
        return levels, np.zeros(len(levels))
    places = (levels - levels[0]) / (levels[-1] - levels[0])
    if len(levels) <= _TOO_FEW_TO_TELL:
        return levels, places
    if len(levels) <= _MOST_STEPS + 1:
        error = max(1e-6, 2 * precision * np.abs(levels).max() / (levels[-1] - levels[0]))
        # Rounding errors alone would fit a grid that is nearly as fine as they are.
        steps = _STEPS[(len(levels) - 1 <= _STEPS) & (_STEPS * error < 0.05)]
        for some in places[1:4], places:
            multiples = steps[:, None] * some
            steps = steps[(np.abs(multiples - np.rint(multiples)) <= steps[:, None] * error).all(axis=1)]
        if len(steps):
            return levels, np.rint(places * steps[0]) / steps[0]
    return (levels, places) if 2 * len(levels) <= rows else None
