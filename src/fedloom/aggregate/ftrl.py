"""DP-FTRL with the BLT mechanism (Kairouz et al., 2021; McMahan, Xu and Zhang, 2024)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import ClassVar

import numpy as np

from fedloom.aggregate.aggregator import Cohort, Reply
from fedloom.aggregate.clipping import Adaptive
from fedloom.aggregate.privacy import DifferentialPrivacy
from fedloom.errors import SettingError, real_number, whole_number
from fedloom.privacy import accountant
from fedloom.secret import Gaussian
from fedloom.trees import Nest, Tree

# The paper's, which it found to suit a wide range of rounds and separations.
_DECAY = (0.9999999999921251, 0.9944453083640997, 0.8985923474607591, 0.4912001418098778)
_SCALE = (0.0070314825502323835, 0.10613806907600574, 0.1898159060327625, 0.1966594748073734)


@dataclass(frozen=True)
class DPFTRL(DifferentialPrivacy):
    """As `DifferentialPrivacy`, but each round's noise cancels part of the earlier rounds', and no sampling is assumed.

    With a fresh draw `Z` of deviation `z * clip_norm`, a sum gets the noise `N = Z - sum(scale * buffers)`, and
    then `buffers = decay * buffers + N`. The guarantee is for replacing all of one client's updates by zeros. It
    rests on how often a client takes part, so clients come by `fl.sampling.Cyclic()`.

    A state that goes on with other settings, clients or seed starts its noise afresh, and is charged for both parts.

    Args:
        rounds: With `epsilon`, those that the noise is for.
        min_separation: The fewest rounds from a client's part to its next. By default, as many as the sampler gives.
        max_participations: The most parts that a client has. A run that would need more is refused.
        decay: Each buffer's. They hold float64, so each takes twice the memory of the model.
        scale: Each buffer's.
    """

    min_separation: int | None = field(default=None, kw_only=True)
    max_participations: int | None = field(default=None, kw_only=True)
    decay: Sequence[float] = field(default=_DECAY, kw_only=True, repr=False)
    scale: Sequence[float] = field(default=_SCALE, kw_only=True, repr=False)
    takes_turns: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.clip_norm, Adaptive):
            raise SettingError(
                "DPFTRL needs a fixed clip_norm, since its noise carries over from round to round."
            )
        for name in "min_separation", "max_participations":
            if getattr(self, name) is not None:
                whole_number(name, getattr(self, name))
        for name in "decay", "scale":
            values = tuple(
                real_number(f"Each of {name}", each, 0, 1, ends="[]") for each in getattr(self, name)
            )
            object.__setattr__(self, name, values)
        # Only then is it the worst case to take part as early and as often as is allowed.
        if len(self.decay) != len(self.scale) or sum(self.scale) > 1:
            raise SettingError(
                "decay and scale need one number for each buffer, and scale a sum of at most 1."
            )

    def _check_sampling(self, cohort: Cohort) -> None:
        if cohort.separation is None:
            raise SettingError(
                "DPFTRL's guarantee rests on how often a client takes part, which only its own sampler holds to. "
                "Leave out sampler=, and give step no clients."
            )
        if (self.min_separation or 0) > cohort.separation:
            raise SettingError(
                f"{cohort.population:,} clients, at {cohort.expected:,} a round, have to come back after "
                f"{cohort.separation:,} rounds, and min_separation is {self.min_separation:,}. Lower it, or "
                "clients_per_round."
            )

    def sensitivity(self, rounds: int, cohort: Cohort) -> float:
        """How far one client can move all that so many rounds release, in units of `clip_norm`."""
        assert cohort.separation and cohort.expected and cohort.population
        needed = math.ceil(rounds * cohort.expected / cohort.population)
        if needed > (self.max_participations or needed):
            raise SettingError(
                f"In {rounds:,} rounds of {cohort.expected:,}, some of the {cohort.population:,} clients would take "
                f"part {needed:,} times, and max_participations is {self.max_participations:,}. Raise it, or ask for "
                "fewer rounds."
            )
        limits = self.min_separation or cohort.separation, self.max_participations or needed
        return _sensitivity(rounds, *limits, self.decay, self.scale)

    def _calibrated(self, delta: float, cohort: Cohort, prior: tuple[tuple[float, ...], ...]) -> float:
        assert self.epsilon is not None and self.rounds is not None
        return self.sensitivity(self.rounds, cohort) * accountant.noise_for(
            self.epsilon, delta, 1.0, 1, prior
        )

    def _releases(self, cohort: Cohort, noise: float, rounds: int) -> tuple[float, float, int]:
        # All rounds are one Gaussian release. As so many equal ones, they count the rounds too.
        return 1.0, noise and noise * math.sqrt(rounds) / self.sensitivity(rounds, cohort), rounds

    def _recorded(self, state: Nest, ledger: np.ndarray, cohort: Cohort, noise: float, more: int) -> Nest:
        """Rounds under other settings, or with clients in another order, stay in the ledger as they were counted."""
        if not self.is_private:
            return super()._recorded(state, ledger, cohort, noise, more)
        limits = self.min_separation or 0, self.max_participations or 0, self.noise_seed is None
        settings = np.array(
            [noise, self.clip_norm, cohort.order, *limits, *self.decay, *self.scale], np.float64
        )
        since = state.get("since", {})
        if not (
            np.array_equal(since.get("settings", ()), settings)
            and np.array_equal(ledger, state.get("ledger", ()))
        ):
            since = {"settings": settings, "ledger": ledger, "rounds": 0}
        since = since | {"rounds": since["rounds"] + more}
        release = self._releases(cohort, noise, since["rounds"])
        return {
            "ledger": accountant.recorded(since["ledger"], *release, secret=self.noise_seed is None),
            "since": since,
        }

    def first_buffers(self, channels: dict[str, Tree]) -> Tree:
        """The state's `buffers` before any round, for replies of this form."""
        return {
            f"{channel}/{name}": np.zeros((len(self.decay), *np.shape(array)))
            for channel, arrays in channels.items()
            for name, array in arrays.items()
        }

    def _noised(
        self, sums: Reply, deviation: float, gaussian: Gaussian, before: Nest, after: Nest
    ) -> dict[str, Tree]:
        # With no guarantee to keep, nothing is gained by starting afresh.
        kept = before.get("buffers", {}) if not self.is_private or after["since"]["rounds"] > 1 else {}
        kept = kept or self.first_buffers({name: channel.value for name, channel in sums.items()})
        channels, after["buffers"] = dict[str, Tree](), {}
        for channel, (arrays, _) in sums.items():
            channels[channel] = {}
            for name, total in arrays.items():
                buffers = kept[key := f"{channel}/{name}"]
                noise = deviation * gaussian(total.shape) - np.tensordot(self.scale, buffers, 1)
                after["buffers"][key] = np.reshape(self.decay, (-1, *[1] * total.ndim)) * buffers + noise
                channels[channel][name] = np.asarray(total + noise, total.dtype)
        return channels


@lru_cache(maxsize=64)
def _sensitivity(
    rounds: int, separation: int, parts: int, decay: Sequence[float], scale: Sequence[float]
) -> float:
    column = np.concatenate([[1.0], np.power(decay, np.arange(rounds - 1)[:, None]) @ scale])
    # The sum of `column`, shifted by each multiple of the separation: a running sum, less what is too old.
    total = np.resize(
        np.pad(column, (0, -rounds % separation)), (-(-rounds // separation), separation)
    ).cumsum(0)
    total[parts:] -= total[:-parts].copy()
    return float(np.linalg.norm(total.ravel()[:rounds]))
