"""The settings to try for an arm, and the runs that score them on validation data alone."""

import inspect
import json
import math
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields, is_dataclass, replace
from itertools import islice, product
from pathlib import Path
from typing import Any, TypeAlias

from fedloom.data.examples import count_rows
from fedloom.errors import FedloomWarning, SettingError, name_of, quoted
from fedloom.experiments.data import SplitCache, rows_by_client
from fedloom.experiments.experiment import TRAINING_KEYS, Experiment, Trial
from fedloom.experiments.findings import count_overlap
from fedloom.experiments.messages import at, call, unknown
from fedloom.optim.wrappers import Wrapper
from fedloom.results.gains import history_of
from fedloom.results.outcome import Outcome, read_outcome
from fedloom.runs.fingerprints import digest_of
from fedloom.runs.settings import describe

MOST_RUNS = 10_000
Arm: TypeAlias = Mapping[str, Any] | Callable[..., Mapping[str, Any]]
"""Changes to an experiment; or a function from tuned values to them."""

_OF_THE_PROBLEM = (
    "seed",
    "test_seed",
    "data",
    "train",
    "test",
    "validation",
    "pool",
    "partition",
    "group",
    "order",
    "gap",
)
_NEVER = 10**9
_MOST_SHARED = 0.05


@dataclass(frozen=True)
class Grid:
    """An arm's experiment at each point of its grid, by the point's settings as JSON."""

    points: Mapping[str, Experiment]

    @classmethod
    def of(
        cls, values: Mapping[str, list[Any]], make: Callable[[dict[str, Any]], Experiment]
    ) -> "Experiment | Grid":
        """With nothing to tune, the one experiment."""
        if not values:
            return make({})
        points = {}
        for point in product(*values.values()):
            settings = dict(zip(values, point, strict=True))
            name = json.dumps({key: describe(value) for key, value in settings.items()})
            with at(f"tuned to {name}"):
                points[name] = make(settings)
        return cls(points)

    def __getitem__(self, settings: Mapping[str, Any]) -> Experiment:
        """The experiment with a `Choice`'s settings."""
        return self.points[json.dumps(settings)]


def read_tune(tune: Any, arms: Iterable[str], conditions: int) -> tuple[Any, dict[str, dict[str, list[Any]]]]:
    """The tuning seeds as given, and for each arm, the values of its dotted keys."""
    if not isinstance(tune, Mapping) or not isinstance(own := tune.get("arms", {}), Mapping):
        raise SettingError("it must be a table from keys to lists of values, and its arms a table of those.")
    shared = _dotted({key: each for key, each in tune.items() if key not in ("seeds", "arms")})
    grids = dict.fromkeys(arms, shared)
    for arm in own:
        if arm not in grids:
            raise unknown("arm", arm, grids)
        if not isinstance(own[arm], Mapping):
            raise SettingError(f"arm {quoted(arm)} needs a table from keys to lists of values.")
        grids[arm] = shared | _dotted(own[arm])
    if tune and not any(grids.values()):
        raise SettingError("give a key and its values, as in training.epochs = [1, 2, 4].")
    check_size(conditions * sum(math.prod(map(len, each.values())) for each in grids.values()))
    return tune.get("seeds", 1), grids


def check_size(runs: int) -> None:
    if runs > MOST_RUNS:
        raise SettingError(
            f"A study has at most {MOST_RUNS:,} runs, tuning runs among them, and this has {runs:,} or more. "
            "Use fewer seeds, arms, conditions or values."
        )


def varied(base: Experiment, arm: Arm, settings: Mapping[str, Any]) -> Experiment:
    """An arm's function gets the settings that it names. Any other is a dotted path into the experiment."""
    named: dict[str, Any] = {}
    if callable(arm):
        named = {key: settings[key] for key in inspect.signature(arm).parameters if key in settings}
        arm = call(f"{name_of(arm)}({', '.join(named)})", arm, **named)
    if not isinstance(arm, Mapping):
        raise SettingError(f"an arm must be a dict of changes, or a function that gives one, not {arm!r}.")
    experiment = base.changed(**arm)
    for key in (key for key in settings if key not in named):
        path = ["training"] * (key in TRAINING_KEYS) + key.split(".")
        experiment = _replaced(experiment, path, settings[key])
    return experiment


def with_fixed_test(cell: Any) -> Any:
    """If each seed cut its own test rows, those that one seed tuned on would be another's test rows."""
    if isinstance(cell, Grid):
        return Grid({point: with_fixed_test(each) for point, each in cell.points.items()})
    if cell.test_seed is not None:
        return cell
    file = cell.file and {**cell.file, "tables": cell.file["tables"] | {"test_seed": 0}}
    return replace(cell, test_seed=0, file=file)


class TuningTrial(Trial):
    """Wherever a run would score the test rows, this one has the validation rows, or nothing."""

    def __init__(self, experiment: Experiment, seed: int, folder: Path, splits: SplitCache) -> None:
        if experiment.validation is None:
            raise SettingError(
                "tuning needs validation data, since test data never picks a setting. "
                "Hold some rows out, as in validation = 0.1."
            )
        if not any(map(experiment.training.get, ("patience", "minimize", "maximize", "callbacks"))):
            experiment = experiment.changed(evaluate_every=_NEVER)  # Only the last round's score is read.
        super().__init__(experiment, seed, folder, splits)
        assert self.split.validation is not None
        if not isinstance(experiment.validation, int | float) and self._validates_on_test():
            raise SettingError(
                "the validation rows are the test rows, or some of them. Tune on others, as in validation = 0.1."
            )
        self.split = replace(self.split, test=self.split.validation, overlap={})
        self.paired = self.paired[0], self.split.test
        del self._options["test"]

    def _validates_on_test(self) -> bool:
        """Rows of a few categories repeat by chance, but then as often in training as in the test rows."""
        split, inputs = self.split, self.simulation.model.input_columns
        assert split.validation is not None
        if digest_of(split.validation) == digest_of(split.test):
            return True
        in_test, in_training = (
            count_overlap(split.validation, [rows], inputs) for rows in (split.test, split.task.rows)
        )
        count = sum(map(count_rows, rows_by_client(split.validation, real=True)))
        return in_test - in_training > _MOST_SHARED * count

    def run(self, progress: bool | None) -> Outcome:
        with warnings.catch_warnings():
            # A grid is meant to reach rates that diverge, and the study says how many did.
            warnings.filterwarnings("ignore", r"Round \d+ .* non-finite update", FedloomWarning)
            return super().run(progress)


def score_of(folder: Path, metric: str) -> float | None:
    """None if the run diverged. Weights that are NaN, or that no client can train, still have an accuracy."""
    outcome = read_outcome(folder)
    scores, last = outcome.validation or {}, history_of(outcome)[-1:]
    is_stuck = any(0 < each["clients"] == len(each["rejected"]) for each in last)
    return None if is_stuck or scores.get("loss", 0) is None else scores.get(metric)


def _dotted(table: Mapping[str, Any], within: str = "") -> dict[str, list[Any]]:
    found: dict[Any, Any] = {}
    for name, given in table.items():
        key = f"{within}{name}"
        if key.split(".")[0] in _OF_THE_PROBLEM:
            raise SettingError(
                f"{quoted(key)} changes the data and not the method, so it cannot be tuned. Make it a condition."
            )
        if isinstance(given, Mapping):
            found |= _dotted(given, f"{key}.")
            continue
        is_list = isinstance(given, Iterable) and not isinstance(given, str | set)
        found[key] = values = list(islice(given, MOST_RUNS + 1)) if is_list else []
        if not values or len({json.dumps(describe(each)) for each in values}) < len(values):
            raise SettingError(
                f"{quoted(key)} needs a list of values to try, with none twice, not {given!r}."
            )
    return found


def _replaced(holder: Any, path: list[str], value: Any) -> Any:
    if not path:
        return value
    name, rest = path[0], path[1:]
    if isinstance(holder, Mapping):
        return {**holder, name: _replaced(holder.get(name), rest, value)}
    if isinstance(holder, list | tuple):
        known = list(map(str, range(len(holder))))
        if name in known:
            return [_replaced(each, rest, value) if i == int(name) else each for i, each in enumerate(holder)]
    else:
        known = [each.name for each in fields(holder) if each.init] if is_dataclass(holder) else []
        if name in known:
            return replace(holder, **{name: _replaced(getattr(holder, name), rest, value)})
        if isinstance(holder, Wrapper):  # FedProx and others wrap the optimizer that they were given.
            return _replaced(holder, ["optimizer", *path], value)
    wrong = unknown("setting", name, known) if known else f"{quoted(name)} cannot be set."
    raise SettingError(
        f"in {name_of(holder)}, {wrong} To tune an argument of a call, make the arm a function of it, "
        "as in lambda mu: {...}."
    )
