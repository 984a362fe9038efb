"""A study's tables as text, for the terminal, the page and LaTeX. Each row begins with its condition and arm."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from rich import filesize

from fedloom.data.describe import short_name
from fedloom.results.gains import Gain, is_share
from fedloom.results.tuning import Choice, written

MISSING = "-"


class Listing(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]
    caption: str
    words: int = 2
    """How many columns at the left hold words."""


def number(value: float | None, metric: str, sign: str = "") -> str:
    """A share is in percent, or in points."""
    if value is None:
        return MISSING
    return f"{100 * value:{sign}.2f}" if is_share(metric) else f"{value:{sign}.4g}"


def mean_and_sd(mean: float | None, sd: float | None, metric: str) -> str:
    if sd is None:
        return number(mean, metric)
    return f"{number(mean, metric)} ± {number(sd, metric) if is_share(metric) else format(sd, '.2g')}"


def comparison(gain: Gain, metric: str, baseline: str, seeds: int) -> list[str]:
    """The gain, its interval, and the seeds that count."""
    if gain.arm == baseline:
        return ["baseline", "", f"{gain.runs}/{seeds}"]
    low, mean, high = (number(value, metric, "+") for value in (gain.low, gain.gain, gain.high))
    return [mean, MISSING if gain.low is None else f"{low} to {high}", f"{gain.pairs}/{seeds}"]


def other_measures(
    gains: Sequence[Gain], metric: str, last_rounds: int, target: float | None, *, of_clients: bool = True
) -> Listing | None:
    """Those that some arm has. Without `of_clients`, none that tells of a client or of a cohort's size."""
    unit = " in percent" * is_share(metric)
    columns, words = {}, []
    if any(gain.last_mean is not None for gain in gains):
        name = f"last {last_rounds} round{'s' * (last_rounds > 1)}"
        columns[name] = [mean_and_sd(gain.last_mean, gain.last_sd, metric) for gain in gains]
        fewest = min(gain.last_evaluations or last_rounds for gain in gains)
        few = f", with as few as {fewest} of them evaluated" * (fewest < last_rounds)
        words.append(f"{name.capitalize()}: the mean of their test {metric}{unit}{few}.")
    if target is not None:
        columns[f"rounds to {100 * target:g}%" if is_share(metric) else f"rounds to {target:g}"] = [
            MISSING
            if gain.reached is None
            else f"{gain.rounds_to_target or MISSING} ({gain.reached}/{gain.runs})"
            for gain in gains
        ]
        words.append(
            "Rounds to the target: the first evaluated round by which more than half of the seeds had reached "
            "it, and how many ever did."
        )
    if any(gain.time_to_target is not None for gain in gains):
        columns["seconds to it"] = [
            MISSING if g.time_to_target is None else f"{g.time_to_target:,.6g}" for g in gains
        ]
        words.append("Seconds to it: the same, by the simulated clock.")
    if columns and any(gain.calibrated for gain in gains):
        words.append("A calibrated arm has no figures by round, since calibration follows the last one.")
    if of_clients and any(gain.worst_tenth is not None for gain in gains):
        columns["worst tenth"] = [mean_and_sd(gain.worst_tenth, gain.worst_sd, metric) for gain in gains]
        words.append(f"Worst tenth: the final test {metric}{unit}, averaged over the worst tenth of clients.")
    if of_clients and any(gain.bytes is not None for gain in gains):
        columns["bytes"] = [MISSING if g.bytes is None else filesize.decimal(round(g.bytes)) for g in gains]
        words.append("Bytes: up and down in one run, with those of a federated generator and of calibration.")
    if any(gain.sd is not None for gain in gains):
        words.append("After ± is the standard deviation over seeds.")
    rows = [[gain.condition, gain.arm, *cells] for gain, *cells in zip(gains, *columns.values(), strict=True)]
    return (
        Listing("Other measures", ["condition", "arm", *columns], rows, " ".join(words)) if columns else None
    )


def tuned_settings(choices: Collection[Choice], metric: str, seeds: int) -> Listing | None:
    rows = [
        [choice.condition, choice.arm, name, ", ".join(map(written, choice.grid[key])), _value(choice, key)]
        for choice in choices
        for key, name in _names(choice).items()
    ]
    header = ["condition", "arm", "setting", "tried", "chosen"]
    caption = (
        f"Settings chosen for each arm and condition by the final validation {metric}, over {seeds} tuning "
        f"seed{'s' * (seeds > 1)}. A choice at the edge is the least or the greatest value tried."
    )
    return Listing("Tuned settings", header, rows, caption, len(header)) if rows else None


def chosen(choice: Choice) -> str:
    return ", ".join(f"{name} {_value(choice, key)}" for key, name in _names(choice).items())


def as_text(header: Sequence[str], rows: Sequence[Sequence[str]], sides: str) -> str:
    """`sides` has a "<" or a ">" for each column."""
    lines = [header, *([short_name(condition), short_name(arm), *rest] for condition, arm, *rest in rows)]
    widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    layout = "  ".join(f"{{:{side}{width}}}" for side, width in zip(sides, widths, strict=False))
    return "\n".join(layout.format(*line).rstrip() for line in lines)


def _value(choice: Choice, key: str) -> str:
    if choice.settings is None:
        return MISSING
    return written(choice.settings[key]) + " (edge)" * (key in choice.edges)


def _names(choice: Choice) -> dict[str, str]:
    """Each key by its last word, unless another has that too."""
    words = {key: key.rpartition(".")[2] for key in choice.grid}
    last = list(words.values())
    return {
        key: word if last.count(word) == 1 and word.isidentifier() else key for key, word in words.items()
    }
