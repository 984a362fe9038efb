"""Simulated time: how fast each client is, and when it is available."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import lru_cache
from os import PathLike
from typing import Any, TypeAlias

import numpy as np

from fedloom import seeds
from fedloom.data.examples import Array
from fedloom.errors import DataError, SettingError, quoted, real_number
from fedloom.training.schedule import ByClient, lookup, varies

_COLUMNS = ("speed", "bandwidth", "start", "end")


@dataclass(frozen=True)
class LogNormal:
    """A value that each client draws once: `median * exp(sigma * N(0, 1))`."""

    median: float
    sigma: float = 1.0

    def __post_init__(self) -> None:
        real_number("median", self.median, ends="()")
        real_number("sigma", self.sigma, 0, 20)

    def rvs(self, random_state: np.random.Generator) -> float:
        """One draw. SciPy's distributions have the same method, and can stand in for this one."""
        return self.median * math.exp(self.sigma * random_state.standard_normal())


Amount: TypeAlias = float | LogNormal | ByClient


@dataclass(frozen=True)
class Clock:
    """Gives a simulation a time, in seconds. A client needs `rows / speed + bytes / bandwidth` for a round.

    `speed`, `bandwidth` and `available` may each be one value for all, a distribution such as
    `fl.conditions.LogNormal` or one of SciPy's, a mapping from client id to value, or a function of the id.
    The metrics gain `time`, and `late`, the number of clients whose work was lost.

    Added rows, a method's second training and the server take no time. A late client's download counts in
    `bytes_down`, but it is not trained. If no client is available, the server waits. With `over_select` or
    `available`, who counts depends on the others, so client-level privacy and any sampler but `Uniform` are refused.

    Args:
        speed: The rows that a client trains on in a second.
        bandwidth: The bytes that it sends or receives in a second.
        available: The share of each `period` in which it can be reached, from a start of its own; or a list of
            `(start, end)` within the period. Only such clients are drawn, and one that leaves too soon is late.
        period: After how long the availability repeats.
        deadline: How long the server waits for a client.
        over_select: A round draws so many times `clients_per_round`, and ends when that many have come back.
        table: A file or a DataFrame with the column `client`, and any of `speed`, `bandwidth`, and `start` with
            `end`. A client has a row for each time that it is available.
    """

    speed: Amount = 100.0
    bandwidth: Amount = math.inf
    available: Amount | Sequence[Sequence[float]] = 1.0
    _: KW_ONLY
    period: float = 86_400.0
    deadline: float | None = None
    over_select: float = 1.0
    table: str | PathLike[str] | Any = field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        real_number("period", self.period, ends="()")
        real_number("over_select", self.over_select, 1)
        if self.deadline is not None:
            real_number("deadline", self.deadline, ends="()")
        if self.table is not None:
            vars(self).update(_read(self.table))
        Devices(self, 0)

    @property
    def is_always_available(self) -> bool:
        """Whether no client is ever away."""
        return isinstance(self.available, int | float) and self.available == 1


class Devices:
    """A clock's clients under one seed. Each is worked out when it is first needed."""

    def __init__(self, clock: Clock, seed: int) -> None:
        self._clock, self._seed = clock, seed
        self.speed, self.bandwidth = (self._each(name, _positive) for name in ("speed", "bandwidth"))
        self._given = self._each("available", self._checked_windows)
        self._windows = lru_cache(2**16)(self._placed)

    def leaves_at(self, client_id: str, time: float) -> float:
        """When it next stops being available, which is `time` itself if it is not."""
        if self._clock.is_always_available:
            return math.inf
        windows, base = self._around(client_id, time)
        inside = windows[(base + windows[:, 0] <= time) & (time < base + windows[:, 1])]
        return float(base + inside[0, 1]) if len(inside) else time

    def comes_at(self, client_id: str, time: float) -> float:
        """When it next becomes available, after `time`."""
        windows, base = self._around(client_id, time)
        starts = base + windows[:, 0]
        return float(starts[starts > time].min(initial=math.inf))

    def _around(self, client_id: str, time: float) -> tuple[Array, float]:
        return self._windows(client_id), time // self._clock.period * self._clock.period

    def _placed(self, client_id: str) -> Array:
        """Its windows from the period before to the second after, with those that touch made one."""
        given, period = self._given(client_id), self._clock.period
        if isinstance(given, float):
            start = period * seeds.rng(self._seed, "available from", client_id=client_id).random()
            given = [(start, start + given * period)] * bool(given) if given < 1 else [(0, period)]
        joined: list[list[float]] = []
        for start, end in sorted((a + n * period, b + n * period) for a, b in given for n in (-1, 0, 1, 2)):
            if joined and start <= joined[-1][1]:
                joined[-1][1] = max(joined[-1][1], end)
            else:
                joined.append([start, end])
        return np.array([[-math.inf, math.inf]] if len(joined) == 1 else joined).reshape(-1, 2)

    def _each(self, name: str, check: Callable[[str, Any], Any]) -> Callable[[str], Any]:
        setting = getattr(self._clock, name)
        if not hasattr(setting, "rvs"):
            return lookup(name, setting, check)

        def drawn(client_id: str) -> float:
            value = float(setting.rvs(random_state=seeds.rng(self._seed, name, client_id=client_id)))
            return min(value, 1.0) if name == "available" else value

        return lookup(name, drawn, check)

    def _checked_windows(self, name: str, given: Any) -> float | list[tuple[float, float]]:
        period = self._clock.period
        if not isinstance(given, Sequence | np.ndarray) or isinstance(given, str):
            return real_number(f"{name}, as a share of the period,", given, 0, 1, ends="[]")
        if any(np.shape(window) != (2,) for window in given):
            raise SettingError(
                f"{name} must be a share of the period, or a list of (start, end), not {given!r}."
            )
        ends = [
            [real_number(f"Each time in {name}", x, 0, period, ends="[]") for x in window] for window in given
        ]
        # One that ends before it starts runs over midnight.
        return [(start, end + period * (end < start)) for start, end in ends if start != end]

    def check(self, ids: Sequence[str]) -> None:
        """Fail now, and not in the round that first draws a client that a table lacks."""
        clock = self._clock
        for setting, read in (
            (clock.speed, self.speed),
            (clock.bandwidth, self.bandwidth),
            (clock.available, self._given),
        ):
            for client_id in ids if varies(setting) and isinstance(setting, Mapping) else ():
                read(client_id)


def _positive(name: str, value: object) -> float:
    return real_number(name, value, ends="(]")


def _read(source: Any) -> dict[str, dict[str, Any]]:
    from fedloom.readers.table import from_table

    table = from_table(source, label=None, client="client", fill=math.nan)
    assert table.encoding is not None
    features = table.encoding["features"]
    names = [feature["name"].lower() for feature in features]
    if (
        any("categories" in each for each in features)
        or {*names} - {*_COLUMNS}
        or ("start" in names) != ("end" in names)
    ):
        raise DataError(
            f"The clock's table has {', '.join(map(quoted, names))}. Beside client, it takes numbers in speed, "
            "bandwidth, and start with end."
        )
    found: dict[str, dict[str, Any]] = {}
    for client_id, rows in table.items():
        columns = dict(zip(names, rows["x"].T, strict=True))
        for name in columns.keys() & {"speed", "bandwidth"}:
            if len(values := np.unique(columns[name][~np.isnan(columns[name])])) != 1:
                raise DataError(
                    f"client {quoted(client_id)} needs one {name} in the clock's table, and has {len(values)}."
                )
            found.setdefault(name, {})[client_id] = float(values[0])
        if "start" in columns:
            windows = np.stack([columns["start"], columns["end"]], 1)
            found.setdefault("available", {})[client_id] = windows[~np.isnan(windows).all(1)].tolist() or 1.0
    return found
