"""Which of a client's rows go into which of its steps."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias, TypeVar

import numpy as np

from fedloom.data.examples import Array
from fedloom.data.source import as_id
from fedloom.errors import SettingError, quoted, real_number, user_code, whole_number

T = TypeVar("T")

ByClient: TypeAlias = Mapping[Any, Any] | Callable[[str], Any]
"""A mapping from each client's id to its value, or a function of the id."""

_LIMITS = {"epochs": 100_000, "steps": 10_000_000}
_MOST_ROWS = 200_000_000


@dataclass(frozen=True)
class Schedule:
    """How much a client trains. Each epoch ends with its own short batch."""

    batch_size: int | None
    epochs: int | None
    steps: int | None
    match_steps: bool
    shuffle: bool
    rate_scale: float = 1.0
    share: float = 1.0
    """How much of its steps the client gets done."""
    usual_size: int | None = None
    """The batch size, if all clients have the same. Otherwise engines round widths up, to compile only a few."""

    def __post_init__(self) -> None:
        _one_length(_optional("epochs", self.epochs), _optional("steps", self.steps))

    def lasting(self, epochs: int | None, steps: int | None) -> "Schedule":
        """This one, for another length if either is given."""
        return self if epochs is None and steps is None else replace(self, epochs=epochs, steps=steps)

    def done_in_part(self, share: float) -> "Schedule":
        return self if share >= 1 else replace(self, share=share)

    def count_steps(self, in_an_epoch: int) -> int:
        steps = self.steps or in_an_epoch * (self.epochs or 1)
        return max(1, math.ceil(round(self.share * steps, 6)))

    def lengths(self, real: int, rows: int) -> Array:
        """The rows in each step, for a client with `real` rows of its own among `rows`."""
        rows = real if self.match_steps else rows
        if not rows:
            return np.zeros(0, np.int64)
        size = self.batch_size or rows
        full, rest = divmod(rows, size)
        epoch = [size] * full + [rest] * bool(rest)
        steps = self.count_steps(len(epoch))
        if steps * min(size, rows) > _MOST_ROWS + size:
            raise SettingError(
                f"A client of {rows:,} rows would take {steps:,} steps of {min(size, rows):,} in a round, and the "
                f"limit is {_MOST_ROWS:,} rows in all. Lower epochs or steps."
            )
        return np.array((epoch * -(-steps // len(epoch)))[:steps], np.int64)

    def order(self, added: Array, count: int, rng: np.random.Generator) -> Array:
        """`count` row numbers. No row comes again before all have come; `added` marks the synthetic ones."""
        passes = -(-count // len(added))
        if self.shuffle:
            order = np.arange(len(added))[None].repeat(passes, 0)
            return rng.permuted(order, axis=1, out=order).ravel()[:count]
        # Added rows are spread evenly among the real ones, or matched steps would never reach them.
        place = np.empty(len(added))
        for kind in (added, ~added):
            place[kind] = (np.arange(kind.sum()) + 0.5) / max(kind.sum(), 1)
        return np.tile(np.argsort(place, kind="stable"), passes)[:count]


class Schedules:
    """Each client's schedule, from settings that may vary by client."""

    def __init__(
        self,
        batch_size: Any,
        epochs: Any,
        steps: Any,
        rate_scale: Any,
        match_steps: bool,
        shuffle: bool,
        full_batch: bool,
    ) -> None:
        _one_length(epochs, steps)
        if full_batch and not (epochs in (None, 1) and steps in (None, 1)):
            raise SettingError(
                "In this algorithm a client takes one step, on all its rows. Leave out epochs and steps."
            )
        if full_batch:
            batch_size = epochs = steps = None
        self.full_batch, self._order = full_batch, (match_steps, shuffle)
        self._sizes = [
            lookup(name, value, _optional)
            for name, value in (("batch_size", batch_size), ("epochs", epochs), ("steps", steps))
        ]
        self._rate_scale = lookup("rate_scale", rate_scale, real_number)
        self._usual_size = None if varies(batch_size) else _optional("batch_size", batch_size)
        settings = batch_size, epochs, steps, rate_scale
        self._has_tables = any(isinstance(setting, Mapping) for setting in settings)
        self._same = None if any(map(varies, settings)) else self._make("")

    def of(self, client_id: str) -> Schedule:
        return self._same or self._make(client_id)

    def check_clients(self, ids: Iterable[str]) -> None:
        """Fail now, and not in the round that first draws a client that a mapping lacks."""
        for client_id in ids if self._has_tables else ():
            self._make(client_id)

    def _make(self, client_id: str) -> Schedule:
        size, epochs, steps = (value_of(client_id) for value_of in self._sizes)
        return Schedule(
            size, epochs, steps, *self._order, self._rate_scale(client_id), usual_size=self._usual_size
        )


def varies(setting: object) -> bool:
    return isinstance(setting, Mapping) or callable(setting)


def lookup(name: str, setting: Any, check: Callable[[str, Any], T]) -> Callable[[str], T]:
    """The function from a client's id to its checked value. A setting that does not vary is checked now."""
    if not varies(setting):
        value = check(name, setting)
        return lambda client_id: value
    table = {as_id(key): value for key, value in setting.items()} if isinstance(setting, Mapping) else None

    def value_of(client_id: str) -> T:
        if table is None:
            with user_code(f"client {quoted(client_id)}: the function given as {name}"):
                value = setting(client_id)
        elif client_id in table:
            value = table[client_id]
        else:
            raise SettingError(
                f"client {quoted(client_id)}: {name} has no entry for it. Give every client one."
            )
        try:
            return check(name, value)
        except SettingError as error:
            raise SettingError(f"client {quoted(client_id)}: {error}") from None

    return value_of


def _optional(name: str, value: object) -> int | None:
    return None if value is None else whole_number(name, value, 1, _LIMITS.get(name))


def _one_length(epochs: object, steps: object) -> None:
    if epochs is not None and steps is not None:
        raise SettingError("A client trains for a number of epochs or of steps. Give one of them, not both.")


ONE_STEP = Schedule(None, None, 1, match_steps=False, shuffle=False)
