"""A study's folder: which runs it has, and what they come to."""

import textwrap
from dataclasses import asdict, dataclass, field
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedloom.errors import quoted
from fedloom.results import tables
from fedloom.results.gains import Gain, Measures, direction, gain_of, is_share, measures_of, with_measures
from fedloom.results.outcome import OVERLAPS, Outcome, read_outcome, scoring_notes
from fedloom.results.tuning import Choice, StudyRun, choices_of
from fedloom.runs.documents import write_json
from fedloom.storage import atomic
from fedloom.storage.versioned import damaged, read_document
from fedloom.tables import csv_bytes

if TYPE_CHECKING:
    from matplotlib.figure import Figure

INDEX = "study.json"
LAST_ROUNDS = 5


@dataclass(frozen=True)
class StudyResult:
    """A study as its folder has it. It prints as a table of gains."""

    folder: Path
    metric: str
    baseline: str
    arms: list[str]
    conditions: list[str]
    seeds: list[int]
    runs: list[StudyRun] = field(repr=False)
    tuning: list[StudyRun] = field(default_factory=list, repr=False)
    last_rounds: int = LAST_ROUNDS
    target: float | None = None
    higher_is_better: bool | None = None
    """What the metric says of itself."""

    @property
    def sign(self) -> int:
        """1 if more of the metric is better, -1 if less is, and 0 if that is not known."""
        return direction(self.metric) if self.higher_is_better is None else 2 * self.higher_is_better - 1

    @property
    def choices(self) -> dict[tuple[str, str], Choice]:
        """For each `(condition, arm)` that is tuned, its settings."""
        return choices_of(self.tuning, self.sign)

    @cached_property
    def outcomes(self) -> dict[tuple[str, str], dict[int, Outcome]]:
        """For each `(condition, arm)`, the finished runs by seed."""
        found: dict[tuple[str, str], dict[int, Outcome]] = {(r.condition, r.arm): {} for r in self.runs}
        for run in self.runs:
            if run.status == "finished":
                found[run.condition, run.arm][run.seed] = read_outcome(self.folder / run.folder)
        return found

    @cached_property
    def gains(self) -> list[Gain]:
        """Each arm under each condition, the baseline too."""
        gains = []
        for (condition, arm), own in self.outcomes.items():
            baseline = {} if arm == self.baseline else self.outcomes[condition, self.baseline]
            gain = gain_of(condition, arm, self.metric, own, baseline)
            counted = [seed for seed, run in own.items() if run.test.get(self.metric) is not None]
            gains.append(with_measures(gain, [self._measures[condition, arm, seed] for seed in counted]))
        return gains

    @cached_property
    def _measures(self) -> dict[tuple[str, str, int], Measures]:
        return {
            (*cell, seed): measures_of(run, self.metric, self.sign, self.last_rounds, self.target)
            for cell, by_seed in self.outcomes.items()
            for seed, run in by_seed.items()
        }

    @property
    def devices(self) -> list[str]:
        """Those that the finished runs trained on."""
        return sorted({run.device for by_seed in self.outcomes.values() for run in by_seed.values()})

    @property
    def failed(self) -> list[StudyRun]:
        """The runs that ended in an error. Running the study again retries them."""
        return [run for run in self.runs if run.status == "failed"]

    def notes(self) -> list[str]:
        """What a reader must know before trusting the gains."""
        notes = [f"Failed: {run}: {printable(run.error or '')}" for run in self.failed]
        if waiting := sum(run.status == "waiting" for run in self.runs):
            notes.append(
                f"{waiting} of {len(self.runs)} runs have not finished. Run the study again to go on."
            )
        for gain in self.gains:
            name = f"Arm {quoted(gain.arm)} under {quoted(gain.condition)}"
            if undefined := len(self.outcomes[gain.condition, gain.arm]) - gain.runs:
                notes.append(f"{name} has no finite {self.metric} in {undefined} of its runs.")
            if gain.differs:
                notes.append(f"{name} differs from the baseline in its {', '.join(gain.differs)}.")
        for (_, arm), own in self.outcomes.items():
            notes += [
                note for note in scoring_notes(own.values(), f"in arm {quoted(arm)} ") if note not in notes
            ]
        pairs = {gain.pairs for gain in self.gains if gain.arm != self.baseline}
        if pairs - {len(self.seeds)}:
            notes.append(
                "A seed counts only where the arm and the baseline both have a result, which may flatter."
            )
        if 1 in pairs:
            notes.append("One seed gives no interval, so such a gain may be chance.")
        finished = [run for by_seed in self.outcomes.values() for run in by_seed.values()]
        for place, words in OVERLAPS.items():
            if most := max((run.overlap[place] for run in finished), default=0):
                notes.append(f"Up to {most:,} of a run's test rows also appear {words}.")
        notes += _of_tuning(list(self.choices.values()))
        if self.tuning and any(run.costs[key] for run in finished for key in run.costs if "epsilon" in key):
            notes.append(
                "Epsilon is that of one run, and does not cover tuning: the settings were chosen by more runs on "
                "the same clients, and by exact validation scores."
            )
        return notes

    def plot(self) -> "Figure":
        """Each arm's gain against the clients' skew, with its interval."""
        from fedloom.results.figure import plot_gains

        return plot_gains(self.gains, self.metric, self.baseline)

    def __str__(self) -> str:
        metric, choices = self.metric, self.choices
        header = [
            "condition",
            "arm",
            f"test {metric}",
            "gain" + " in points" * is_share(metric),
            "95% interval",
            "seeds",
        ]
        rows = []
        for gain in self.gains:
            mean = tables.number(gain.mean, metric) + "%" * (is_share(metric) and gain.mean is not None)
            rows.append(
                [
                    gain.condition,
                    gain.arm,
                    mean,
                    *tables.comparison(gain, metric, self.baseline, len(self.seeds)),
                ]
            )
            if choices:
                choice = choices.get((gain.condition, gain.arm))
                rows[-1].append(printable(tables.chosen(choice)) if choice else "")
        parts = [tables.as_text(header + ["chosen on validation"] * bool(choices), rows, "<<>>>><")]
        if others := tables.other_measures(self.gains, metric, self.last_rounds, self.target):
            parts += [
                tables.as_text(others.header, others.rows, "<<>>>>"),
                textwrap.fill(others.caption, 100),
            ]
        return "\n\n".join(filter(None, [*parts, "\n".join(self.notes())]))


def _of_tuning(choices: list[Choice]) -> list[str]:
    notes = []
    if edges := sum(bool(choice.edges) for choice in choices):
        notes.append(
            f"In {edges} of {len(choices)} choices a setting lies at the edge of its grid, so a better one may lie "
            "beyond. Add values and run the study again."
        )
    if lost := sum(choice.lost for choice in choices):
        notes.append(f"In tuning, {lost} of the settings diverged or failed, and lost. tuning.csv has them.")
    return notes


def printable(text: str) -> str:
    """With control characters spelt out: they would hide, turn the text around, or not be UTF-8."""
    return "".join(c if c.isprintable() or c in "\n\N{NO-BREAK SPACE}" else ascii(c)[1:-1] for c in text)


def read_study(folder: str | PathLike[str]) -> StudyResult:
    """The study in this folder, finished or not."""
    folder = Path(folder).expanduser()
    found = read_document(folder / INDEX, "study")
    try:
        found |= {key: [StudyRun(**run) for run in found[key]] for key in found.keys() & {"runs", "tuning"}}
        return StudyResult(folder, **found)
    except (KeyError, TypeError) as error:
        raise damaged(folder / INDEX) from error


def write_index(result: StudyResult) -> None:
    contents = asdict(result)
    write_json(contents.pop("folder") / INDEX, "study", contents)


def write_summary(result: StudyResult) -> None:
    """The tables and the figure."""
    from fedloom.results.figure import rendered

    runs, gains, choices = list(map(_row, result.runs)), [], result.choices
    for run, row in zip(result.runs, runs, strict=True):
        if outcome := result.outcomes[run.condition, run.arm].get(run.seed):
            row["skew"] = outcome.data["skew"]
            row |= {f"test_{key}": value for key, value in outcome.test.items()}
            row |= result._measures[run.condition, run.arm, run.seed]._asdict()
    for gain in result.gains:
        gains.append({"metric": result.metric, **asdict(gain), "differs": ", ".join(gain.differs)})
        if choice := choices.get((gain.condition, gain.arm)):
            gains[-1] |= {
                "settings": choice.settings,
                "validation": choice.score,
                "edges": ", ".join(choice.edges),
            }
    atomic.save(result.folder / "runs.csv", csv_bytes(runs))
    atomic.save(result.folder / "gains.csv", csv_bytes(gains))
    (result.folder / "tuning.csv").unlink(missing_ok=True)
    if tried := [_row(run) | {f"validation_{result.metric}": run.score} for run in result.tuning]:
        atomic.save(result.folder / "tuning.csv", csv_bytes(tried))
    figure = result.plot()
    for suffix in "png", "svg":
        atomic.save(result.folder / f"gain.{suffix}", rendered(figure, suffix, 150))


def _row(run: StudyRun) -> dict[str, Any]:
    """With a column for each tuned key."""
    row = {key: value for key, value in asdict(run).items() if key not in ("settings", "score")}
    return row | {f"tuned_{key}": value for key, value in (run.settings or {}).items()}
