"""Scaling features to mean 0 and standard deviation 1, by statistics of the training clients alone."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from fedloom.data.examples import Array, Examples, as_examples, column_of, count_real_rows, real_rows
from fedloom.data.federation import Federation
from fedloom.errors import DataError, SettingError, quoted
from fedloom.storage.versioned import VERSION, check_version

_MOST_CHANNELS = 4
_MOST_STDS_IN_FLOAT32 = 1000
_VALUES_AT_ONCE = 1 << 20


@dataclass(frozen=True, repr=False)
class Standardize:
    """A `batch -> batch` function that gives `(x - mean) / std` as float32. A NaN becomes 0: the mean.

    `mean` and `std` have one value for each position along `axis`, or a single value if `axis` is None.
    Make one with `Standardize.fit(clients)`, and give it to `Model` as `preprocess`; or one of the
    labels' column, as `target_scale`. `Simulation.save_model` keeps both, and a bare network holds neither.
    """

    mean: tuple[float, ...]
    std: tuple[float, ...]
    column: str = "x"
    axis: int | None = -1

    def __post_init__(self) -> None:
        mean, std = np.ravel(self.mean).astype(float), np.ravel(self.std).astype(float)
        if len(mean) != len(std) or not (np.isfinite([mean, std]).all() and (std > 0).all()):
            raise SettingError("Standardize needs one finite mean and one std above 0 for each feature.")
        object.__setattr__(self, "mean", tuple(mean.tolist()))
        object.__setattr__(self, "std", tuple(std.tolist()))

    @classmethod
    def fit(
        cls, clients: Federation | Examples, column: str = "x", *, axis: int | Literal["auto"] | None = "auto"
    ) -> "Standardize":
        """Measure the real rows of `clients`, one client at a time. Values that are not finite are left out.

        Each position along `axis` of a batch is measured by itself; None measures all values together.
        "auto" means each feature of a table or a sequence, and each channel of images. A feature that never
        varies gets a `std` of 1.
        """
        moments = None
        for where, values in _real_values(clients, column):
            if moments is None:
                along = _feature_axis(values) if axis == "auto" else axis
                moments = _Moments(_width(values, along, where))
            _check_width(values, along, len(moments.count), where)
            block = max(1, _VALUES_AT_ONCE // max(values[0].size, 1))
            for start in range(0, len(values), block):
                part = values[start : start + block]
                moments.add(part if along is None else np.moveaxis(part, along, -1))
        if moments is None:
            raise DataError("Standardize.fit: the clients have no real rows to measure.")
        return cls(*moments.mean_and_std(), column, along)

    def __call__(self, batch: Examples) -> Examples:
        if isinstance(batch, Federation) or not isinstance(batch, Mapping):
            raise DataError(
                f"Standardize takes a dict of columns, not {type(batch).__name__}. For an array, pass "
                f"{{{quoted(self.column)}: array}}; for a federation, use clients.map(scale)."
            )
        values = _numbers(batch, self.column, "Standardize")
        if len(values) == 0:
            return {**batch, self.column: values.astype(np.float32)}
        _check_width(values, self.axis, len(self.mean), f"Standardize: {quoted(self.column)}")
        # A wide input is centred before it is narrowed, or a large offset would swallow its detail.
        mean, std = self._beside(values)
        is_far = (np.abs(mean) > _MOST_STDS_IN_FLOAT32 * std).any()
        dtype = np.result_type(values.dtype, np.float64 if is_far else np.float32)
        scaled = values - mean.astype(dtype)
        scaled /= std.astype(dtype)
        if values.dtype.kind == "f" and not np.isfinite(values).all():
            if (is_infinite := np.isinf(values)).any():
                raise DataError(
                    f"Standardize: {quoted(self.column)} is infinite at {np.argwhere(is_infinite)[0].tolist()} "
                    "of the batch. Make such values NaN, which becomes the mean, or clip them."
                )
            scaled[np.isnan(values)] = 0
        return {**batch, self.column: scaled.astype(np.float32, copy=False)}

    def is_fitted_to(self, clients: Federation | Examples) -> bool:
        """Whether it holds these rows' own statistics, which privacy's noise does not cover."""
        fitted = Standardize.fit(clients, self.column, axis=self.axis)
        given, exact = np.array([self.mean, self.std]), np.array([fitted.mean, fitted.std])
        return exact.shape == given.shape and bool((np.abs(exact - given) <= 1e-6 * exact[1]).all())

    def scaled(self, values: Array) -> Array:
        """`(values - mean) / std` in float64, for labels. A NaN stays one."""
        mean, std = self._beside(values)
        return np.asarray((values - mean) / std)

    def restored(self, values: Array) -> Array:
        """The inverse of `scaled`: a network's outputs in the labels' own units."""
        mean, std = self._beside(values)
        return np.asarray(values * std + mean)

    def _beside(self, values: Array) -> tuple[Array, Array]:
        """The means and deviations, in a shape that lines up with the values."""
        shape = [1] * values.ndim
        if len(self.mean) > 1:
            _check_width(values, self.axis, len(self.mean), f"Standardize: {quoted(self.column)}")
            shape[self.axis or 0] = -1
        return np.reshape(self.mean, shape), np.reshape(self.std, shape)

    def __repr__(self) -> str:
        mean, std = (
            ", ".join(f"{value:.4g}" for value in values[:4]) + ", ..." * (len(values) > 4)
            for values in (self.mean, self.std)
        )
        return f"Standardize(mean=[{mean}], std=[{std}], column={self.column!r}, axis={self.axis})"

    def to_dict(self) -> dict[str, Any]:
        """The settings as JSON values, from which `from_dict` makes an equal function."""
        statistics = {"mean": list(self.mean), "std": list(self.std)}
        return {"version": VERSION, **statistics, "column": self.column, "axis": self.axis}

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "Standardize":
        """The function that gave these values from `to_dict`, in this version of fedloom or an earlier one."""
        if not isinstance(values, Mapping):
            raise SettingError(f"Standardize.from_dict takes a dict, not {type(values).__name__}.")
        check_version(values.get("version", 1), "This Standardize")
        try:
            return cls(**{name: value for name, value in values.items() if name != "version"})
        except (TypeError, ValueError) as error:
            raise SettingError(f"These are not the values of Standardize.to_dict(): {error}") from error


class _Moments:
    """Running statistics of each feature, merged a block at a time (Chan, Golub and LeVeque)."""

    def __init__(self, width: int) -> None:
        self.count, self._mean, self._squares = np.zeros((3, width))
        self._low, self._high = np.full(width, np.inf), np.full(width, -np.inf)

    def add(self, values: Array) -> None:
        values = values.astype(np.float64).reshape(-1, len(self.count))
        seen = np.isfinite(values)
        count = seen.sum(axis=0)
        mean = values.sum(axis=0, where=seen) / np.maximum(count, 1)
        shift, share = mean - self._mean, count / np.maximum(self.count + count, 1)
        self._squares += np.square(values - mean).sum(axis=0, where=seen) + shift**2 * self.count * share
        self._mean += shift * share
        self.count += count
        self._low = np.minimum(self._low, values.min(axis=0, where=seen, initial=np.inf))
        self._high = np.maximum(self._high, values.max(axis=0, where=seen, initial=-np.inf))

    def mean_and_std(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        # Rounding gives a constant feature a tiny variance, so it is known by its range instead.
        std = np.sqrt(self._squares / np.maximum(self.count, 1))
        mean = np.where(self._low == self._high, self._low, self._mean)
        varies = self._high - self._low > 4 * np.spacing(np.abs(mean))  # 0.1 + 0.2 is 0.3.
        return tuple(mean), tuple(np.where(varies & (std > 0), std, 1.0))


def _real_values(clients: Federation | Examples, column: str) -> Iterator[tuple[str, Array]]:
    parts: Iterable[tuple[str, Examples]]
    if isinstance(clients, Federation):
        parts = ((f"client {quoted(client_id)}", clients.peek(client_id)) for client_id in clients)
    else:
        parts = [("Standardize.fit", as_examples(clients, "Standardize.fit"))]
    for where, examples in parts:
        if count_real_rows(examples):
            yield f"{where}: {quoted(column)}", _numbers(real_rows(examples), column, where)


def _numbers(examples: Examples, column: str, where: str) -> Array:
    values = np.asarray(column_of(examples, column, where, "Standardize's column"))
    if values.dtype.kind not in "biuf":
        raise DataError(
            f"{where}: {quoted(column)} has dtype {values.dtype}. "
            "Standardize needs numbers, in rows of one shape."
        )
    return values


def _feature_axis(values: Array) -> int | None:
    row = values.shape[1:]
    grey_images = len(row) == 2 and row[1] > _MOST_CHANNELS and (row[0] == row[1] or values.dtype == np.uint8)
    if not row or grey_images:
        return None
    return 1 if len(row) > 2 and row[0] <= _MOST_CHANNELS < row[-1] else -1


def _width(values: Array, axis: int | None, where: str) -> int:
    if axis is None:
        return 1
    if not isinstance(axis, int) or not 0 < abs(axis) < values.ndim:
        raise DataError(
            f"{where} has shape {values.shape}, so axis={axis!r} is not one of its features' axes. "
            "Axis 0 counts the rows; use axis=None to treat all values alike."
        )
    return int(values.shape[axis])


def _check_width(values: Array, axis: int | None, width: int, where: str) -> None:
    if _width(values, axis, where) != width:
        raise DataError(
            f"{where} has shape {values.shape}, but the statistics are for {width} features "
            f"along axis {axis}. Fit Standardize on data that is shaped like this."
        )
