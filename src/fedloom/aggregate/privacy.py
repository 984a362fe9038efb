"""Differential privacy for whole clients."""

import math
from collections import Counter
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from fedloom import seeds
from fedloom.aggregate import accountant
from fedloom.aggregate.aggregator import (
    COUNTS,
    Aggregate,
    Aggregator,
    Channel,
    Cohort,
    Reply,
    Turn,
    map_arrays,
)
from fedloom.aggregate.clipping import Adaptive, checked_bound, clipped, current, first_estimate
from fedloom.aggregate.mean import MEAN
from fedloom.errors import SettingError, name_of, real_number, warn, whole_number
from fedloom.trees import Nest


@dataclass(frozen=True)
class DifferentialPrivacy(Aggregator):
    """DP-FedAvg (McMahan et al., 2018): `(sum of clipped replies + N(0, (z * clip_norm)**2)) / clients_per_round`.

    A reply is clipped over all its channels together, and all of them get noise. The divisor is fixed,
    however many clients came. The metrics gain `epsilon` (spent so far), `delta`, `noise_multiplier`,
    `clip_norm` and `clipped`.

    Args:
        clip_norm: The bound on a reply's L2 norm. An `Adaptive` one learns from a noised count, which is paid
            for out of the same `noise_multiplier` (Andrew et al., 2021).
        noise_multiplier: `z`. Give either it, or `epsilon` and `rounds`.
        epsilon: Use the least noise that keeps `rounds` rounds within this.
        delta: The guarantee's delta. None adds the noise but claims and reports no guarantee.
        inner: Only `Mean()` keeps the guarantee. Put other aggregators around this one.
    """

    clip_norm: float | Adaptive
    noise_multiplier: float | None = None
    _: KW_ONLY
    epsilon: float | None = None
    rounds: int | None = None
    delta: float | None = 1e-5
    inner: Aggregator = MEAN

    def __post_init__(self) -> None:
        object.__setattr__(self, "clip_norm", checked_bound("clip_norm", self.clip_norm))
        if self.delta is not None:
            real_number("delta", self.delta, 0, 1, ends="()")
        if self.noise_multiplier is not None and self.epsilon is None and self.rounds is None:
            real_number("noise_multiplier", self.noise_multiplier)
        elif self.noise_multiplier is None and None not in (self.epsilon, self.rounds, self.delta):
            real_number("epsilon", self.epsilon, ends="()")
            whole_number("rounds", self.rounds)
        else:
            raise SettingError(
                "DifferentialPrivacy needs either noise_multiplier, or epsilon, rounds and delta."
            )
        if self.noise_multiplier != 0 and self.clip_norm == math.inf:
            raise SettingError("The noise is noise_multiplier * clip_norm, so clip_norm must be finite.")
        if self.inner != MEAN:
            raise SettingError(
                f"{name_of(self.inner)} cannot go inside DifferentialPrivacy: the noise covers a plain sum of "
                "clipped updates, which one client moves by at most clip_norm. Compression and fixed bounds can "
                "go around it, as in Quantize(8, inner=DifferentialPrivacy(...))."
            )
        if self.is_private and self.noise_multiplier != 0:
            accountant.library()

    @property
    def needs_equal_votes(self) -> bool:
        return True

    @property
    def is_private(self) -> bool:
        return self.delta is not None

    def check(self, cohort: Cohort) -> None:
        if cohort.expected is None:
            raise SettingError(
                "DifferentialPrivacy divides by a fixed number of clients, as the true one is private. "
                "Give Simulation clients_per_round."
            )
        if self.is_private and cohort.chance is None:
            raise SettingError(
                "The privacy accountant describes Poisson sampling, in which each client is drawn independently, "
                "and not this sampler. Leave out sampler=, and Poisson sampling is used."
            )

    def init(self) -> Nest:
        return {"ledger": np.zeros((0, 3))} | first_estimate(self.clip_norm)

    def encode(self, reply: Reply, memory: Nest, client_id: str, turn: Turn) -> tuple[Any, Nest]:
        # Counts are withheld: they give away a client's size, and would crowd its update out of the norm.
        released = {name: Channel(channel.value, 1.0) for name, channel in reply.items() if name != COUNTS}
        return clipped(released, self.clip_norm, turn.state), memory

    def reduce(self, total: Any, message: Any) -> tuple[Reply, Counter[str]]:
        sums, counts = total or (None, Counter())
        counts.update(message[1])
        return MEAN.reduce(sums, message[0]), counts

    def merge(self, total: Any, other: Any) -> tuple[Reply, Counter[str]]:
        return MEAN.merge(total[0], other[0]), total[1] + other[1]

    def idle(self, turn: Turn) -> Aggregate:
        # A model that stood still would tell that nobody came.
        zeros = {
            name: channel
            for name, channel in map_arrays(np.zeros_like, turn.blank()).items()
            if name != COUNTS
        }
        return self.finish((zeros, Counter()), turn)

    def finish(self, total: tuple[Reply, Counter[str]], turn: Turn) -> Aggregate:
        (sums, counts), expected, chance = total, turn.cohort.expected, turn.cohort.chance or 1.0
        assert expected is not None, "check() refuses it"
        rng = seeds.rng(turn.seed, "privacy", turn.round)
        noise = on_updates = self._noise(chance)
        state: Nest = {"ledger": accountant.recorded(turn.state["ledger"], chance, noise)}
        if isinstance(self.clip_norm, Adaptive):
            # Each client adds 1/2 or -1/2 to the count. The paper's deviation is too little for a small cohort.
            on_count = max(expected / 20, noise) if noise else 0.0
            on_updates = (noise**-2 - (2 * on_count) ** -2) ** -0.5 if noise else 0.0
            count = counts["below"] - counts["clients"] / 2 + on_count * rng.standard_normal()
            state["estimate"] = self.clip_norm.moved(turn.state["estimate"], count / expected + 0.5)
        norm = current(self.clip_norm, turn.state)
        deviation = on_updates * norm if noise else 0.0
        noised = map_arrays(
            lambda x: (x + deviation * rng.standard_normal(x.shape, x.dtype)) / expected, sums
        )
        metrics = self._spent(state["ledger"]) | {"noise_multiplier": noise, "clip_norm": norm}
        channels = {name: channel.value for name, channel in noised.items()}
        return Aggregate(channels, state, metrics | {"clipped": counts["over"]}, expected)

    def _noise(self, chance: float) -> float:
        if self.noise_multiplier is not None:
            return float(self.noise_multiplier)
        return accountant.noise_for(self.epsilon, self.delta, chance, self.rounds)

    def _spent(self, ledger: np.ndarray) -> dict[str, Any]:
        if self.delta is None:
            return {}
        spent = accountant.epsilon_of(ledger, self.delta)
        if self.epsilon is not None and spent > self.epsilon * (1 + 1e-9):
            message = (
                f"The privacy budget is spent: the noise was set for epsilon {self.epsilon:g} over {self.rounds} "
                "rounds. The metric epsilon has the true value."
            )
            warn(message)
        return {"epsilon": spent, "delta": self.delta}
