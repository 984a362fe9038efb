"""Which of a client's rows go into which of its steps."""

from dataclasses import dataclass

import numpy as np

from fedloom.data.examples import Array
from fedloom.errors import SettingError, whole_number


@dataclass(frozen=True)
class Schedule:
    """How much a client trains. Each epoch ends with its own short batch."""

    batch_size: int | None
    epochs: int | None
    steps: int | None
    match_steps: bool
    shuffle: bool

    def __post_init__(self) -> None:
        for name in ("batch_size", "epochs", "steps"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, whole_number(name, getattr(self, name)))
        if self.epochs is not None and self.steps is not None:
            raise SettingError(
                "A client trains for a number of epochs or of steps. Give one of them, not both."
            )

    def lengths(self, real: int, rows: int) -> Array:
        """The rows in each step, for a client with `real` rows of its own among `rows`."""
        rows = real if self.match_steps else rows
        if not rows:
            return np.zeros(0, np.int64)
        size = self.batch_size or rows
        full, rest = divmod(rows, size)
        epoch = np.array([size] * full + [rest] * bool(rest))
        return np.resize(epoch, self.steps or len(epoch) * (self.epochs or 1))

    def order(self, added: Array, count: int, rng: np.random.Generator) -> Array:
        """`count` row numbers. No row comes again before all have come; `added` marks the synthetic ones."""
        passes = -(-count // len(added))
        if self.shuffle:
            return np.concatenate([rng.permutation(len(added)) for _ in range(passes)])[:count]
        # Added rows are spread evenly among the real ones, or matched steps would never reach them.
        place = np.empty(len(added))
        for kind in (added, ~added):
            place[kind] = (np.arange(kind.sum()) + 0.5) / max(kind.sum(), 1)
        return np.tile(np.argsort(place, kind="stable"), passes)[:count]
