"""An arm against the baseline, seed by seed."""

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from fedloom.results.outcome import Outcome, has_begun

_CONFIDENCE = 0.95
_SHARES = {"accuracy", "acc", "precision", "recall", "f1", "auc", "dice", "iou"}
_ERRORS = {"loss", "objective", "error", "mae", "mse", "rmse", "perplexity", "crossentropy"}


@dataclass(frozen=True)
class Gain:
    """One arm under one condition, by the final test metric. What cannot be known is None."""

    condition: str
    arm: str
    skew: float | None
    """The clients' label skew, as `Federation.describe` measures it, averaged over the seeds."""
    runs: int
    """The runs that finished with a finite metric."""
    mean: float | None
    pairs: int
    """The seeds for which both the arm and the baseline did."""
    gain: float | None
    """The mean of arm minus baseline over those seeds."""
    low: float | None
    high: float | None
    """The ends of its 95% Student t interval, which needs two pairs."""
    differs: tuple[str, ...]
    """What else the arm does not share with the baseline, such as "local steps"."""
    sd: float | None = None
    """The sample standard deviation of what `mean` averages. `last_sd` and `worst_sd` are likewise."""
    last_mean: float | None = None
    """The metric's mean over the evaluations in a run's last rounds, averaged over the seeds."""
    last_sd: float | None = None
    last_evaluations: int | None = None
    """How many of those rounds were evaluated, in the run with the fewest."""
    rounds_to_target: int | None = None
    """The first evaluated round by which more than half of the seeds had reached the target."""
    reached: int | None = None
    """The seeds that ever did."""
    worst_tenth: float | None = None
    """The mean over a run's worst tenth of clients, rounded up, averaged over the seeds."""
    worst_sd: float | None = None
    bytes: float | None = None
    """All that a run sends up and down, averaged over the seeds."""
    calibrated: bool = False
    """Whether the final model is not the last round's. The rounds then say nothing of the arm."""
    time_to_target: float | None = None
    """With a clock, the simulated seconds by which more than half of the seeds had reached the target."""


class Measures(NamedTuple):
    """One run's, as `Gain` describes them. `rounds_to_target` is infinite if it never got there."""

    last_mean: float | None
    last_evaluations: int | None
    rounds_to_target: float | None
    worst_tenth: float | None
    bytes: int | None
    time_to_target: float | None


def measures_of(run: Outcome, metric: str, sign: int, last_rounds: int, target: float | None) -> Measures:
    """`sign` is as `direction` gives it."""
    history, key = [] if run.calibration else history_of(run), f"test_{metric}"
    curve = {each["round"]: each[key] for each in history if key in each}
    last = [value for round, value in curve.items() if round > len(history) - last_rounds]
    first = None
    if target is not None and curve:
        first = next((round for round, value in curve.items() if sign * (value - target) >= 0), math.inf)
    seconds = None
    if first is not None and "time" in history[-1]:
        seconds = next((each["time"] for each in history if each["round"] == first), math.inf)
    ranked = sorted(_known(row.get(metric) for row in run.clients()["results"].values()), reverse=sign < 0)
    sent = sum(count for name, count in run.costs.items() if name.endswith(("bytes_up", "bytes_down")))
    return Measures(
        mean_of(last) if all(map(math.isfinite, last)) else None,
        len(last) or None,
        first,
        mean_of(ranked[: math.ceil(len(ranked) / 10)]) if sign else None,
        sent if "bytes_up" in run.costs else None,
        seconds,
    )


def with_measures(gain: Gain, runs: Sequence[Measures]) -> Gain:
    """A seed that never reached the target is the slowest, and is not left out."""
    last, counts, rounds, worst, sent, times = (
        _known(getattr(r, key) for r in runs) for key in Measures._fields
    )
    median = statistics.median_high(rounds) if rounds else math.inf
    seconds = statistics.median_high(times) if times else math.inf
    return replace(
        gain,
        last_mean=mean_of(last),
        last_sd=_sd(last),
        last_evaluations=min(counts, default=None),
        rounds_to_target=int(median) if math.isfinite(median) else None,
        reached=sum(map(math.isfinite, rounds)) if rounds else None,
        worst_tenth=mean_of(worst),
        worst_sd=_sd(worst),
        bytes=mean_of(sent),
        time_to_target=seconds if math.isfinite(seconds) else None,
    )


def history_of(run: Outcome) -> list[dict[str, Any]]:
    """Empty if its training folder was deleted to make room."""
    return run.training().history() if has_begun(run.folder) else []


def gain_of(
    condition: str, arm: str, metric: str, own: Mapping[int, Outcome], baseline: Mapping[int, Outcome]
) -> Gain:
    """`own` and `baseline` are finished runs by seed. For the baseline itself, `baseline` is empty."""
    values, bases = _values(own, metric), _values(baseline, metric)
    differences = [value - bases[seed] for seed, value in values.items() if seed in bases]
    pairs = [(run.pairing, baseline[seed].pairing) for seed, run in own.items() if seed in baseline]
    differs = dict.fromkeys(part for ours, theirs in pairs for part in ours if ours[part] != theirs.get(part))
    skew = mean_of(run.data["skew"] for run in own.values())
    mean, gain, (low, high) = mean_of(values.values()), mean_of(differences), interval(differences)
    found = Gain(condition, arm, skew, len(values), mean, len(differences), gain, low, high, tuple(differs))
    return replace(
        found, sd=_sd(list(values.values())), calibrated=any(run.calibration for run in own.values())
    )


def interval(differences: Sequence[float]) -> tuple[float, float] | tuple[None, None]:
    from scipy.special import stdtrit

    if (count := len(differences)) < 2:
        return None, None
    t = float(stdtrit(count - 1, (1 + _CONFIDENCE) / 2))
    mean, reach = statistics.fmean(differences), t * statistics.stdev(differences) / math.sqrt(count)
    return mean - reach, mean + reach


def mean_of(values: Iterable[float | None]) -> float | None:
    """Of those that are known."""
    return statistics.fmean(known) if (known := _known(values)) else None


def is_share(metric: str) -> bool:
    """Whether a metric runs from 0 to 1, and so is spoken of in percent and points."""
    words = set(metric.lower().split("_"))
    return bool(words & _SHARES) and not words & _ERRORS


def direction(metric: str) -> int:
    """1 if more is better, -1 if less is, and 0 if the name does not tell."""
    words = set(metric.lower().split("_"))
    return -1 if words & _ERRORS else int(bool(words & {*_SHARES, "r2"}))


def _values(runs: Mapping[int, Outcome], metric: str) -> dict[int, float]:
    return {seed: run.test[metric] for seed, run in runs.items() if run.test.get(metric) is not None}


def _sd(values: Sequence[float]) -> float | None:
    return statistics.stdev(values) if len(values) > 1 else None


def _known(values: Iterable[Any]) -> list[Any]:
    return [value for value in values if value is not None]
