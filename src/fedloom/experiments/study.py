"""Arms by conditions by seeds, paired."""

import gc
import json
import math
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from itertools import islice, product
from os import PathLike
from pathlib import Path
from typing import Any

from fedloom.data.examples import take
from fedloom.errors import SettingError, UserCodeError, quoted, real_number, whole_number
from fedloom.experiments.data import SplitCache, rows_by_client
from fedloom.experiments.experiment import Experiment, Trial
from fedloom.experiments.jobs import PlannedRun, as_found
from fedloom.experiments.messages import at, unknown
from fedloom.experiments.parallel import Runner, check_workers, runner
from fedloom.experiments.tuning import (
    MOST_RUNS,
    Arm,
    Grid,
    TuningTrial,
    check_size,
    read_tune,
    varied,
    with_fixed_test,
)
from fedloom.progress import progress as progress_bar
from fedloom.results.gains import is_share
from fedloom.results.outcome import has_begun
from fedloom.results.study import INDEX, LAST_ROUNDS, StudyResult, write_index, write_summary
from fedloom.results.tuning import StudyRun
from fedloom.runs.documents import check_ours
from fedloom.runs.fingerprints import digest
from fedloom.storage.locks import locked
from fedloom.training.cluster import Ray

SOLE_CONDITION = "all"
_LOCK = ".fedloom-study.lock"


@dataclass(frozen=True, eq=False)
class Study:
    """Every arm under every condition and seed. `Study.vary` is the short way to make one.

    Args:
        experiments: For each condition, each arm's experiment, or its grid of them. The study sets their seeds.
        seeds: The seeds, or how many to count from 0.
        metric: The test metric to compare. By default, the model's first.
        baseline: The arm that the others are compared with. By default, the first.
        last_rounds: How many rounds at the end to average the metric over.
        target: A value of the metric, such as 0.8, to count the rounds to.
        tuning_seeds: The seeds to tune with, or how many to count from 10,000.
        workers: How many runs go side by side, each in a process of its own; or `fl.Ray(...)`, whose machines must
            all have the study's folder at one path. On one kind of CPU the results are the same. Callbacks run
            in those processes.
    """

    experiments: Mapping[str, Mapping[str, Experiment | Grid]]
    _: KW_ONLY
    seeds: int | Iterable[int] = 5
    metric: str | None = None
    baseline: str | None = None
    last_rounds: int = LAST_ROUNDS
    target: float | None = None
    tuning_seeds: int | Iterable[int] = 1
    workers: int | Ray = 1

    def __post_init__(self) -> None:
        seeds = _seeds("seeds", self.seeds, 0)
        # Not the study's own, or the luck that won a setting its place would count in its result.
        tuning_seeds = _seeds("tune.seeds", self.tuning_seeds, MOST_RUNS)
        cells = [cell for by_arm in self.experiments.values() for cell in by_arm.values()]
        points = sum(len(cell.points) for cell in cells if isinstance(cell, Grid))
        check_size(len(seeds) * max(1, len(cells)) + len(tuning_seeds) * points)
        if points:
            fixed = {
                condition: {arm: with_fixed_test(cell) for arm, cell in by_arm.items()}
                for condition, by_arm in self.experiments.items()
            }
            object.__setattr__(self, "experiments", fixed)
        object.__setattr__(self, "seeds", seeds)
        object.__setattr__(self, "tuning_seeds", tuning_seeds)
        object.__setattr__(self, "last_rounds", whole_number("last_rounds", self.last_rounds))
        if self.target is not None:
            object.__setattr__(self, "target", real_number("target", self.target, -math.inf, ends="()"))
        check_workers(self.workers, (each for cell in cells for each in _points(cell)))
        arms = [list(by_arm) for by_arm in self.experiments.values()]
        if not arms or len(arms[0]) < 2 or any(set(each) != set(arms[0]) for each in arms):
            raise SettingError(
                "A study needs a baseline and at least one other arm, the same in each condition."
            )
        if not all(isinstance(name, str) for name in [*self.experiments, *arms[0]]):
            raise SettingError('Name arms and conditions with text, such as "alpha 0.1".')
        if self.baseline is not None and self.baseline not in arms[0]:
            raise SettingError(f"baseline: {unknown('arm', self.baseline, arms[0])}")

    @classmethod
    def vary(
        cls,
        base: Experiment,
        arms: Mapping[str, Arm],
        conditions: Mapping[str, Mapping[str, Any]] | None = None,
        *,
        tune: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> "Study":
        """Each arm and condition is a name, and changes to `base` as `Experiment.changed` takes them.

        `tune` has values to choose among on validation data: `{key: values}` for all arms, `"arms": {arm: {key:
        values}}` for one, and `"seeds"`. An arm may be a function that gives its changes, and then gets the keys
        that it names. Any other key is a path, such as `"algorithm.client_optimizer.learning_rate"`.
        """
        conditions = conditions or {SOLE_CONDITION: {}}
        with at("tune"):
            tuning_seeds, grids = read_tune(tune or {}, arms, len(conditions))
        experiments: dict[str, dict[str, Experiment | Grid]] = {name: {} for name in conditions}
        for name, arm in product(conditions, arms):
            with at(f"Arm {quoted(arm)} under {quoted(name)}"):
                make = partial(varied, base.changed(**conditions[name]), arms[arm])
                experiments[name][arm] = Grid.of(grids[arm], make)
        return cls(experiments, **{"tuning_seeds": tuning_seeds} | settings)

    def run(self, out: str | PathLike[str], *, progress: bool | None = None) -> StudyResult:
        """Do the runs that the folder `out` lacks. One that fails is recorded, and the others go on."""
        folder = Path(out).expanduser()
        check_ours(folder, "a study", INDEX, "study")
        splits = SplitCache(folder / "generators")
        # Locking makes a file, so a new folder is locked only once the study is known to be sound.
        checked = None if (folder / _LOCK).exists() else self._checked(folder, splits)
        with locked(folder / _LOCK, "study"), runner(self.workers, splits) as do:
            result = checked or self._checked(folder, splits)
            if tuning := list(self._tuning_jobs()):
                result = replace(result, tuning=[as_found(job, result) for job in tuning])
                result = replace(result, runs=[as_found(job, result) for job in self._jobs(result)])
                _work("Tuning", do, tuning, result.tuning, result, progress)
                for job in self._jobs(result, _seeds_in(folder)):
                    if job.run.settings and has_begun(folder / job.run.folder):
                        _tried(job, folder, splits)
            jobs = list(self._jobs(result))
            result = replace(result, runs=[as_found(job, result) for job in jobs])
            _work("Runs", do, jobs, result.runs, result, progress)
            write_summary(result)
        return result

    def _cells(self, seeds: Any) -> Iterator[tuple[int, str, str, Experiment | Grid]]:
        """Seed by seed, so that a study cut short still has whole pairs, and a split is made once."""
        for seed, (condition, arms) in product(seeds, self.experiments.items()):
            yield from ((seed, condition, arm, cell) for arm, cell in arms.items())

    def _tuning_jobs(self) -> Iterator[PlannedRun]:
        for seed, condition, arm, cell in self._cells(self.tuning_seeds):
            for point, experiment in cell.points.items() if isinstance(cell, Grid) else ():
                yield PlannedRun(
                    _waiting("tuning", condition, arm, seed, point),
                    replace(experiment, baselines=()),
                    TuningTrial,
                )

    def _jobs(self, result: StudyResult, seeds: Iterable[int] | None = None) -> Iterator[PlannedRun]:
        """An arm with no choice yet has its first point, which is checked and never run."""
        choices = result.choices
        for seed, condition, arm, cell in self._cells(self.seeds if seeds is None else seeds):
            if isinstance(cell, Experiment):
                yield PlannedRun(_waiting("runs", condition, arm, seed), cell)
                continue
            choice = choices.get((condition, arm))
            point = json.dumps(choice and choice.settings)
            run = _waiting("runs", condition, arm, seed, point)
            if choice and choice.lost and choice.settings is None:
                errors = (
                    each.error for each in result.tuning if (each.condition, each.arm) == (condition, arm)
                )
                why = next(filter(None, errors), "Try smaller learning rates.")
                run = replace(run, status="failed", error=f"Every tuned setting diverged or failed. {why}")
            yield PlannedRun(run, cell.points.get(point) or next(iter(cell.points.values())))

    def _checked(self, folder: Path, splits: SplitCache) -> StudyResult:
        """Try each arm and condition with no training, and each run that has begun. Gives a result with no runs."""
        assert isinstance(self.seeds, tuple) and isinstance(self.tuning_seeds, tuple)
        arms, metric = list(next(iter(self.experiments.values()))), self.metric
        baseline = arms[0] if self.baseline is None else self.baseline
        blank = StudyResult(folder, "", baseline, arms, list(self.experiments), list(self.seeds), [])
        for job in (tuning := list(self._tuning_jobs())):
            if job.run.seed == self.tuning_seeds[0] or has_begun(folder / job.run.folder):
                _tried(job, folder, splits)
        metrics: dict[str, bool | None] = {}
        for job in self._jobs(blank, dict.fromkeys([*self.seeds, *_seeds_in(folder)])):
            if job.run.seed == self.seeds[0]:
                if own := _tried(job, folder, splits, _metrics_of):
                    metric, metrics = metric or next(iter(own)), own
                    if metric not in own:
                        raise SettingError(f"{_name(job.run)}: metric: {unknown('test metric', metric, own)}")
            elif has_begun(folder / job.run.folder):
                _tried(job, folder, splits)
        result = replace(blank, metric=metric or "loss", higher_is_better=metrics.get(metric or "loss"))
        if not result.sign and (tuning or self.target is not None):
            raise SettingError(
                f"It is not known whether more {quoted(metric)} is better, so it can have no target and pick no "
                "setting. Give the metric an attribute higher_is_better, True or False."
            )
        if self.target is not None and is_share(result.metric) and not 0 <= self.target <= 1:
            raise SettingError(f"target is {self.target:g}, but {metric} runs from 0 to 1. Write 80% as 0.8.")
        return replace(result, last_rounds=self.last_rounds, target=self.target)


def _points(cell: Experiment | Grid) -> Iterable[Experiment]:
    return cell.points.values() if isinstance(cell, Grid) else [cell]


def _seeds(name: str, given: int | Iterable[int], first: int) -> tuple[int, ...]:
    given = given if isinstance(given, Iterable) else range(first, first + whole_number(name, given))
    seeds = tuple(whole_number(f"Each of {name}", seed, 0) for seed in islice(given, MOST_RUNS + 1))
    check_size(len(seeds))
    if not seeds or len(set(seeds)) < len(seeds):
        raise SettingError(f"{name} must be a count, or a list with no seed twice, not {list(seeds)}.")
    return seeds


def _seeds_in(folder: Path) -> list[int]:
    """Runs of seeds that are not asked for are checked too, or one arm's name would stand for two things."""
    names = {path.name.removeprefix("seed-") for path in folder.glob("runs/*/seed-*")}
    return sorted(map(int, filter(str.isdecimal, names)))


def _waiting(home: str, condition: str, arm: str, seed: int, *point: str) -> StudyRun:
    """Its folder has a name that any system accepts. A wider grid may make another choice, so each has its own."""
    words = re.findall(r"[a-z0-9]+", f"{condition[:20]} {arm[:20]}".lower())
    name = "-".join([*words, digest([condition, arm, *point])[:8]])
    settings = json.loads(*point) if point else None
    return StudyRun(condition, arm, seed, f"{home}/{name}/seed-{seed}", "waiting", settings=settings)


def _name(run: StudyRun) -> str:
    tuned = f", tuned to {json.dumps(run.settings)}" if run.settings else ""
    return f"Arm {quoted(run.arm)} under {quoted(run.condition)}{tuned}"


def _tried(
    job: PlannedRun, folder: Path, splits: SplitCache, ask: Callable[[Trial], Any] = lambda _: None
) -> Any:
    """Check a run, and give what is asked of it."""
    (run, experiment, kind), answer = job, None
    if (is_new := not has_begun(folder / run.folder)) and callable(experiment.augment):
        experiment = replace(experiment, augment=())  # Making its steps may mean training a generator.
    # A finished run cannot be trusted unchecked. A new one, whose user's code fails, is a run that fails.
    with suppress(*[UserCodeError] * is_new), at(_name(run)):
        trial = kind(experiment, run.seed, folder / run.folder, splits)
        trial.check()
        answer = ask(trial)
    gc.collect()
    return answer


def _work(
    what: str,
    do: Runner,
    jobs: list[PlannedRun],
    runs: list[StudyRun],
    result: StudyResult,
    show: bool | None,
) -> None:
    """Do the jobs that are waiting. `runs` is the result's list of them, which is kept up to date."""
    waiting = [index for index, run in enumerate(runs) if run.status == "waiting"]
    write_index(result)
    with progress_bar(what, len(runs), show=show, done=len(runs) - len(waiting)) as advance:
        for index, error in do(jobs, waiting, result.folder):
            failed = replace(jobs[index].run, status="failed", error=error)
            runs[index] = run = as_found(jobs[index], result) if error is None else failed
            write_index(result)
            if run.error and show:
                print(f"Failed: {run}: {run.error}", file=sys.stderr)
            advance(1, str(run))


def _metrics_of(trial: Trial) -> dict[str, bool | None]:
    """The held-out metrics that are one number, with the losses last, and whether higher is better."""
    simulation, split = trial.simulation, trial.split
    rows = take(next(rows_by_client(split.validation or split.test), {}), slice(32))
    names = [
        name
        for name, value in simulation.evaluate(simulation.init(), rows).items()
        if isinstance(value, float)
    ]
    stated = {
        head.prefix + each.name: each.higher_is_better
        for head in simulation.model.heads
        for each in head.metrics
    }
    return {name: stated.get(name) for name in sorted(names, key=lambda name: name.endswith("loss"))}
