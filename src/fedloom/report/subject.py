"""What a report is about: a study, an experiment or a bare run, in one shape."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any

from fedloom.errors import DataError, quoted
from fedloom.results.gains import direction
from fedloom.results.outcome import RESULT, TRAINING, Outcome, has_begun, read_outcome
from fedloom.results.study import INDEX, StudyResult, read_study
from fedloom.runs import RunFolder, manifest

PARTS = {"test": "test_", "validation": "validation_", "training": ""}
"""The data that a round is measured on, the most telling first, with the prefix of its keys."""


@dataclass(frozen=True, eq=False)
class Record:
    """One run. Its `outcome` comes with a finished experiment, and its `training` may have been deleted."""

    outcome: Outcome | None
    training: RunFolder | None

    @cached_property
    def history(self) -> list[dict[str, Any]]:
        """The rounds' single numbers. A matrix for each round of each run would not fit in memory."""
        rounds = self.training.history() if self.training else []
        return [
            {key: value for key, value in each.items() if isinstance(value, int | float)}
            | {"rejected": len(each.get("rejected", ()))}
            for each in rounds
        ]

    @cached_property
    def _last(self) -> dict[str, Any]:
        if self.training and self.history:
            return self.training.history()[-1]
        return self.outcome.costs if self.outcome else {}

    def spent(self, prefix: str = "") -> dict[str, Any]:
        """The last `epsilon`, `delta` and `guarantee` under this prefix, if any. An infinite epsilon is None."""
        if f"{prefix}epsilon" not in self._last:
            return {}
        found = {key: self._last.get(prefix + key) for key in ("epsilon", "delta", "guarantee")}
        return found | ({"epsilon": None} if found["epsilon"] == math.inf else {})

    @property
    def is_private(self) -> bool:
        if self.training and not self.history:
            settings = str(self.training.manifest["settings"])
            return any(name in settings for name in ("DifferentialPrivacy", "DPFTRL", "DPSGD"))
        costs = self.outcome.costs if self.outcome else {}
        return any(
            costs.get(f"{prefix}epsilon") or any(self.curve(f"{prefix}noise_multiplier").values())
            for prefix in ("", "row_")
        )

    def curve(self, key: str) -> dict[int, float]:
        return {each["round"]: each[key] for each in self.history if key in each}

    def latest(self, part: str) -> dict[str, float]:
        """The metrics on one of `PARTS`, as last measured, with the losses and the objective at the end."""
        prefix = PARTS[part]
        marks = {f"{prefix}loss", f"{prefix}objective"}
        found: dict[str, Any] = next((each for each in reversed(self.history) if marks & each.keys()), {})
        if part == "training":
            # What follows the round's counts is the aggregator's, or held-out.
            found = dict(takewhile(lambda item: item[0] != "processed", found.items()))
        elif self.outcome:
            stored = getattr(self.outcome, part) or {}
            found = {prefix + key: math.nan if value is None else value for key, value in stored.items()}
        metrics = {
            key.removeprefix(prefix): value
            for key, value in found.items()
            if key.startswith(prefix) and isinstance(value, float)
        }
        return dict(
            sorted(metrics.items(), key=lambda item: (item[0] == "objective", item[0].endswith("loss")))
        )


@dataclass(frozen=True, eq=False)
class Cell:
    """One arm under one condition. Outside a study, both names are empty."""

    condition: str
    arm: str
    records: list[Record]
    """Its finished runs; or, if there are none, those that have begun."""

    @property
    def outcomes(self) -> list[Outcome]:
        return [record.outcome for record in self.records if record.outcome]


@dataclass(frozen=True, eq=False)
class Subject:
    name: str
    metric: str
    cells: list[Cell]
    study: StudyResult | None

    @property
    def sign(self) -> int:
        """1 if more of the metric is better, -1 if less is, and 0 if that is not known."""
        return self.study.sign if self.study else direction(self.metric)

    @property
    def records(self) -> list[Record]:
        return [record for cell in self.cells for record in cell.records]

    @property
    def outcomes(self) -> list[Outcome]:
        return [record.outcome for record in self.records if record.outcome]

    @property
    def manifests(self) -> list[dict[str, Any]]:
        return [record.training.manifest for record in self.records if record.training]

    @property
    def conditions(self) -> dict[str, list[Cell]]:
        """The cells that have a run, by condition."""
        found: dict[str, list[Cell]] = {}
        for cell in self.cells:
            if cell.records:
                found.setdefault(cell.condition, []).append(cell)
        return found

    @cached_property
    def is_private(self) -> bool:
        """Arms share their clients, so one private run keeps them all off the page."""
        return any(record.is_private for record in self.records)

    @cached_property
    def focus(self) -> str:
        """The condition to show where one must do: the most skewed. It is chosen blind to the results."""
        skews = {
            cell.condition: round(cell.outcomes[0].data["skew"] or 0, 2)
            for cell in self.cells
            if cell.outcomes and not self.is_private
        }
        return max(skews, key=skews.__getitem__, default=self.cells[0].condition)

    def under(self, condition: str) -> str:
        """What to call a condition in a title: nothing, if it is the only one."""
        return condition if self.study and len(self.study.conditions) > 1 else ""

    def names_of(self, cell: Cell) -> dict[str, str]:
        """The columns that tell a cell's row of a table from the others."""
        if self.study is None:
            return {}
        return ({"Condition": cell.condition} if len(self.study.conditions) > 1 else {}) | {"Arm": cell.arm}


def read_subject(folder: Path) -> Subject:
    name = folder.resolve().name
    if (folder / INDEX).is_file():
        study = read_study(folder)
        cells = [_cell(study, condition, arm) for condition in study.conditions for arm in study.arms]
        return Subject(name, study.metric, cells, study)
    if (folder / manifest.NAME).is_file():
        record = Record(None, RunFolder(folder))
    else:
        record = Record(read_outcome(folder) if (folder / RESULT).is_file() else None, _training(folder))
    if not (record.outcome or record.training):
        raise DataError(
            f"{quoted(folder)} {'holds no study, experiment or run' if folder.is_dir() else 'is not a folder'}. "
            "Give the folder that fedloom study or fedloom run wrote, or that was a run's out=."
        )
    metric = next((name for part in PARTS for name in record.latest(part)), "loss")
    return Subject(name, metric, [Cell("", "", [record])], None)


def _cell(study: StudyResult, condition: str, arm: str) -> Cell:
    if finished := study.outcomes[condition, arm].values():
        return Cell(condition, arm, [Record(outcome, _training(outcome.folder)) for outcome in finished])
    own = [study.folder / run.folder for run in study.runs if (run.condition, run.arm) == (condition, arm)]
    begun = [Record(None, _training(folder)) for folder in own]
    return Cell(condition, arm, [record for record in begun if record.history])


def _training(folder: Path) -> RunFolder | None:
    return RunFolder(folder / TRAINING) if has_begun(folder) else None
