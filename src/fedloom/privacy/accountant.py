"""Privacy spent, by dp-accounting's Rényi accountant, for adding or removing one client or one row."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import numpy as np

from fedloom.errors import SettingError, real_number, whole_number
from fedloom.extras import require


def library() -> Any:
    return require("dp_accounting", "privacy")


def check_noise(settings: Any, *, takes_rounds: bool) -> None:
    """A mechanism has a `noise_multiplier`, or an `epsilon` and its `rounds`."""
    noise, epsilon, rounds = settings.noise_multiplier, settings.epsilon, settings.rounds
    has_noise = noise is not None and epsilon is None and (rounds is None or takes_rounds)
    if not (has_noise or (noise is None and None not in (epsilon, rounds))):
        raise SettingError(f"{type(settings).__name__} needs either noise_multiplier, or epsilon and rounds.")
    real_number("noise_multiplier", noise) if epsilon is None else real_number("epsilon", epsilon, ends="()")
    if rounds is not None:
        whole_number("rounds", rounds)
    if settings.noise_seed is not None:
        whole_number("noise_seed", settings.noise_seed, 0)
    if settings.prior_noise is not None:
        real_number("prior_noise", settings.prior_noise, ends="()")


def worth(epsilon: float, is_secret: bool) -> str:
    """What a guarantee is worth."""
    return "none" if epsilon == float("inf") else "real" if is_secret else "simulated"


def recorded(ledger: np.ndarray, chance: float, noise: float, rounds: int, *, secret: bool) -> np.ndarray:
    """The ledger after some more rounds.

    It has a row (chance, noise multiplier, rounds, whether the noise was secret) for each kind of round.
    One without the last column had its noise from the run's seed.
    """
    ledger = np.pad(ledger, ((0, 0), (0, 4 - ledger.shape[1])))
    same = (ledger[:, [0, 1, 3]] == [chance, noise, secret]).all(axis=1)
    if same.any():
        return np.asarray(ledger + np.outer(same, [0, 0, rounds, 0]))
    return np.vstack([ledger, [chance, noise, rounds, secret]])


def epsilon_of(releases: Sequence[Sequence[float]], delta: float) -> float:
    """What these kinds of release, each a (chance, noise multiplier, count), come to together."""
    if not releases:
        return 0.0
    if not all(noise for _, noise, _ in releases):
        return float("inf")
    spent = [(_one_round(chance, noise), rounds) for chance, noise, rounds in releases]
    divergences = sum(rounds * accountant.rdp for accountant, rounds in spent)
    return float(library().rdp.compute_epsilon(spent[0][0].orders, divergences, delta)[0])


@contextmanager
def _quietly() -> Iterator[None]:
    """The accountant logs each order that it has to leave out, hundreds in a calibration. Its bound still holds."""

    def matters(record: logging.LogRecord) -> bool:
        return "failed to converge" not in str(record.msg)

    library()  # It has to make its own logger first.
    logger = logging.getLogger("absl")
    logger.addFilter(matters)
    try:
        yield
    finally:
        logger.removeFilter(matters)


@lru_cache(maxsize=4096)
@_quietly()
def noise_for(
    epsilon: float, delta: float, chance: float, rounds: int, prior: tuple[tuple[float, ...], ...] = ()
) -> float:
    """The least noise multiplier that keeps so many rounds within `epsilon`, after the `prior` releases."""
    dp = library()
    before = [dp.SelfComposedDpEvent(_event(rate, noise), int(count)) for rate, noise, count in prior]
    try:
        return float(
            dp.calibrate_dp_mechanism(
                dp.rdp.RdpAccountant,
                lambda noise: dp.ComposedDpEvent(
                    [*before, dp.SelfComposedDpEvent(_event(chance, noise), rounds)]
                ),
                epsilon,
                delta,
                dp.LowerEndpointAndGuess(0, 1),
                tol=1e-4,
            )
        )
    except dp.mechanism_calibration.NoBracketIntervalFoundError as error:
        raise SettingError(
            f"No noise gives epsilon {epsilon:g} at delta {delta:g}. Raise epsilon."
        ) from error


@lru_cache(maxsize=4096)
@_quietly()
def _one_round(chance: float, noise: float) -> Any:
    # This is the slow part. Rényi divergences add up over rounds, so it is done once.
    return library().rdp.RdpAccountant().compose(_event(chance, noise))


def _event(chance: float, noise: float) -> Any:
    return library().PoissonSampledDpEvent(chance, library().GaussianDpEvent(noise))
