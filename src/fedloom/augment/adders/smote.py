"""New table rows between a client's own."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from fedloom.augment.adders.columns import features_of, no_rows
from fedloom.augment.adders.oversample import FromOwnRows
from fedloom.augment.steps import Context
from fedloom.data.examples import Array, Examples, count_rows, take
from fedloom.errors import SettingError, quoted, warn, whole_number

_DISTANCES_AT_ONCE = 2**22
_ROWS_TO_TELL_A_FLAG = 10


@dataclass(frozen=True, kw_only=True)
class Smote(FromOwnRows):
    """Add rows on the line from a row to one of its nearest neighbours of the same class.

    This is SMOTE (Chawla et al. 2002). Distance is Euclidean, and adders run before the model's
    `preprocess`, so scale the features in the clients themselves: `clients.map(scale)`. A class of one row
    is repeated. Discrete features and the other columns all come from the nearer end of the line, so a code
    stays a code and a one-hot group stays one-hot.

    Args:
        labels: The classes to add to: "own" for all that the client has, or a class, or a list.
        count: "balance", a number of rows (20), or a fraction of the client's real rows (0.5).
        neighbors: How many of a row's nearest neighbours to choose from.
        discrete: The positions of the features that must not be blended. By default, those that hold only
            whole numbers, or only two values, in the client.
        column: The column of features, where it is not the model's first input.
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

    def __call__(self, examples: Examples, context: Context) -> Examples:
        if not count_rows(examples):
            return no_rows(examples)
        name = self.column or context.inputs[0]
        held, starts = self._draw(examples, context)
        if not len(starts):
            return no_rows(examples)
        column = features_of(examples, name, "its rows")
        table = column.reshape(len(column), -1).astype(np.float64)
        ends = np.empty_like(starts)
        for value in np.unique(held[starts]):
            members, places = np.flatnonzero(held == value), held[starts] == value
            origins = np.searchsorted(members, starts[places])
            ends[places] = members[_draw_neighbors(table[members], origins, self.neighbors, context.rng)]

        gap = context.rng.random((len(starts), 1))
        nearer = np.where(gap[:, 0] < 0.5, starts, ends)
        blend = table[starts] + gap * (table[ends] - table[starts])
        blended = np.isfinite(blend) & ~self._discrete_features(table, name)
        made = take(examples, nearer)
        if column.dtype.kind != "f":
            blend = np.rint(blend)
        shape = made[name].shape
        np.copyto(made[name], blend.reshape(shape), casting="unsafe", where=blended.reshape(shape))
        return made

    def _discrete_features(self, table: Array, name: str) -> Array:
        width = table.shape[1]
        if self.discrete is not None:
            if max(self.discrete, default=0) >= width:
                raise SettingError(
                    f"discrete= has position {max(self.discrete)}, but {quoted(name)} has {width} features."
                )
            return np.isin(np.arange(width), self.discrete)
        missing = np.isnan(table)
        found: Array = (missing | (table == np.rint(table))).all(axis=0)
        if len(table) >= _ROWS_TO_TELL_A_FLAG:  # A flag that has been standardised is no longer whole.
            at_an_end = (table == np.fmin.reduce(table)) | (table == np.fmax.reduce(table))
            found |= (missing | at_an_end).all(axis=0)
        if found.all():
            warn(
                f"Every feature of {quoted(name)} looks like a code or a flag, so Smote only repeats rows. "
                "List the features that really are with discrete=[...], or pass discrete=[] to blend all."
            )
        return found


def _draw_neighbors(points: Array, origins: Array, neighbors: int, rng: np.random.Generator) -> Array:
    """For each origin, one of its nearest other points; itself where it is alone."""
    neighbors = min(neighbors, len(points) - 1)
    if not neighbors:
        return origins
    # Centring keeps the expanded square below accurate, and puts a missing value at the class's mean.
    known = np.isfinite(points)
    mean = points.sum(axis=0, where=known) / np.maximum(known.sum(axis=0), 1)
    points = np.where(known, points - mean, 0)
    norms = np.square(points).sum(axis=1)

    distinct, places = np.unique(origins, return_inverse=True)
    nearest = []
    for block in np.array_split(distinct, 1 + len(distinct) * len(points) // _DISTANCES_AT_ONCE):
        distances = norms - 2 * points[block] @ points.T
        distances[np.arange(len(block)), block] = np.inf
        nearest.append(np.sort(np.argpartition(distances, neighbors - 1)[:, :neighbors]))
    return np.asarray(np.concatenate(nearest)[places, rng.integers(neighbors, size=len(origins))])
