"""The arithmetic of a secure sum (Bonawitz et al., 2017). Its masks cancel exactly, so they are left out."""

import math
from collections import Counter
from dataclasses import KW_ONLY, dataclass
from functools import partial
from operator import mul
from typing import Any, NamedTuple

import numpy as np

from fedloom import seeds
from fedloom.aggregate.aggregator import (
    COUNTS,
    Aggregate,
    Aggregator,
    Channel,
    Cohort,
    Reply,
    Turn,
    arrays_of,
)
from fedloom.aggregate.mean import MEAN
from fedloom.errors import SettingError, name_of, real_number, warn, whole_number
from fedloom.trees import Nest, each

_MOST_BITS = 63


class _Total(NamedTuple):
    sums: Reply
    """Whole numbers, each times its client's weight rounded up; beside the weights themselves."""
    multiples: Counter[str]
    """By channel, the sum of those rounded weights."""
    counts: Counter[str]


def in_levels(values: Any, low: float, high: float, levels: int, offset: Any) -> Any:
    """Whole numbers from 0 to `levels`. An offset of 1/2 rounds to the nearest, and a uniform one without bias."""
    places = (np.asarray(values, np.float64) - low) * (levels / ((high - low) or 1))
    return np.clip(np.floor(places + offset), 0, levels)


def from_levels(count: int, low: float, high: float, levels: int, total: Any) -> Any:
    """The sum of `count` values, from the sum of their whole numbers."""
    return (total - count * levels / 2) * ((high - low) / levels) + count * (low + high) / 2


@dataclass(frozen=True)
class SecureSum(Aggregator):
    """The weighted mean, as a server finds it that sees only the sum of whole numbers. There is no cryptography.

    A client clips each value to `bound` either way, maps it to 0..`levels`, rounds it at random without bias, and
    multiplies it by its weight. So the mean is off by less than `2 * bound / levels`, where nothing is clipped.
    The metrics gain `secure_clipped`, a number of clients, `secure_bits`, `bytes_sent` and `bytes_uncompressed`.

    Args:
        bits: The modulus is `2**bits`, and a round whose sum could wrap is an error. By default, the least that do.
        threshold: The fewest clients that must come through: a count, or a share of those drawn. With fewer, the
            round yields nothing. By default more than half of them, and two at least.
        inner: Only `Mean()`, since nothing beneath a secure sum sees a single update.
    """

    bound: float
    _: KW_ONLY
    levels: int = 2**22
    bits: int | None = None
    threshold: float | None = None
    inner: Aggregator = MEAN

    def __post_init__(self) -> None:
        object.__setattr__(self, "bound", real_number("bound", self.bound, ends="()"))
        whole_number("levels", self.levels, 1, 2**40)
        if self.bits is not None:
            whole_number("bits", self.bits, 1, _MOST_BITS)
        if isinstance(self.threshold, float):
            real_number("threshold, as a share,", self.threshold, 0, 1, ends="(]")
        elif self.threshold is not None:
            whole_number("threshold", self.threshold)
        if self.inner != MEAN:
            raise SettingError(
                f"{name_of(self.inner)} cannot go inside SecureSum: it needs single updates, and the server sees only "
                "their sum. What clients do to their own goes around it, as in Clip(1.0, inner=SecureSum(...)), and "
                "so does DifferentialPrivacy."
            )

    @property
    def step(self) -> float:
        """The distance between two values that can be sent."""
        return 2 * self.bound / self.levels

    def upload_share(self, cohort: Cohort) -> float:
        return (self.bits or (self.levels * (cohort.expected or 1)).bit_length()) / 32

    def check(self, cohort: Cohort) -> None:
        if cohort.size is not None:
            self._bits_for(cohort.size)
            if (needed := self._needed(cohort)) > cohort.size:
                raise SettingError(
                    f"SecureSum needs {needed} clients to come through, and a round has {cohort.size}. Lower threshold."
                )

    def encode(self, reply: Reply, memory: Nest, client_id: str, turn: Turn) -> tuple[_Total, Nest]:
        rng, sums, multiples = seeds.rng(turn.seed, "secure sum", turn.round, client_id), {}, Counter[str]()

        def rounded(weight: float, array: Any) -> Any:
            held = np.clip(array, -self.bound, self.bound, dtype=np.float64) * (
                weight / (math.ceil(weight) or 1)
            )
            places = in_levels(held, -self.bound, self.bound, self.levels, rng.random(held.shape))
            return places.astype(np.int64) * math.ceil(weight)

        for name, (value, weight) in reply.items():
            multiples[name] = math.ceil(weight)
            self._bits_for(multiples[name])
            # Counters are whole numbers already.
            sums[name] = Channel(each(partial(mul if name == COUNTS else rounded, weight), value), weight)
        arrays = arrays_of(reply)
        counts = Counter(clients=1, clipped=int(any((np.abs(array) > self.bound).any() for array in arrays)))
        counts.update(values=sum(array.size for array in arrays), whole=sum(array.nbytes for array in arrays))
        return _Total(sums, multiples, counts), memory

    def reduce(self, total: _Total | None, message: _Total) -> _Total:
        return message if total is None else self.merge(total, message)

    def merge(self, total: _Total, other: _Total) -> _Total:
        return _Total(
            MEAN.merge(total.sums, other.sums), total.multiples + other.multiples, total.counts + other.counts
        )

    def decoded(self, total: _Total) -> tuple[Reply, dict[str, Any]]:
        """Each channel's weighted sum in float64, and the metrics."""
        bits = self._bits_for(max(total.multiples.values(), default=1))
        counts, sums = total.counts, dict(total.sums)
        for name in sums.keys() - {COUNTS}:
            decode = partial(from_levels, total.multiples[name], -self.bound, self.bound, self.levels)
            sums[name] = Channel(each(decode, sums[name].value), sums[name].weight)
        sent = {"bytes_sent": math.ceil(counts["values"] * bits / 8), "bytes_uncompressed": counts["whole"]}
        return sums, {"secure_clipped": counts["clipped"], "secure_bits": bits} | sent

    def finish(self, total: _Total, turn: Turn) -> Aggregate | None:
        if (came := total.counts["clients"]) < (needed := self._needed(turn.cohort)):
            warn(
                f"Round {turn.round} left the model as it was: a secure sum needs {needed} clients, and {came} came."
            )
            return None
        sums, metrics = self.decoded(total)
        return Aggregate(MEAN.finish(sums, turn).channels, turn.state, metrics)

    def _needed(self, cohort: Cohort) -> int:
        if self.threshold is None:
            return max(2, (cohort.size or 0) // 2 + 1)
        is_share = isinstance(self.threshold, float)
        return math.ceil(round(self.threshold * (cohort.size or 0), 9)) if is_share else int(self.threshold)

    def _bits_for(self, weight: int) -> int:
        """Of a modulus above the largest sum of clients of this much weight."""
        needed = int(weight * self.levels).bit_length()
        if needed > (self.bits or _MOST_BITS):
            raise SettingError(
                f"A secure sum of weight {weight:,} in {self.levels:,} levels needs {needed} bits, and would wrap at "
                f'{self.bits or _MOST_BITS}. Raise bits, lower levels, or use weighting="uniform".'
            )
        return self.bits or needed
