"""Everything that fixes one training run, from the data as it came; and that run in its folder."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, Literal

from fedloom.algorithms import Algorithm
from fedloom.augment.steps import Step
from fedloom.data.examples import Examples
from fedloom.data.federation import Federation
from fedloom.data.fills import holds_features
from fedloom.data.standardize import Standardize
from fedloom.engines.model import Model
from fedloom.errors import DataError, SettingError, name_of, quoted, warn, whole_number
from fedloom.evaluation.models import Models
from fedloom.experiments import calibration, findings, joining, threshold
from fedloom.experiments.data import Apart, Data, Part, SplitCache, Task
from fedloom.experiments.messages import call, unknown
from fedloom.experiments.pool import Pool, steps_from, takes_clients
from fedloom.experiments.privacy import PrivateScaling, is_protected
from fedloom.experiments.threshold import Threshold
from fedloom.partition import Partitioner
from fedloom.results import outcome
from fedloom.results.generated import write_generated
from fedloom.results.outcome import (
    RESULT,
    TRAINING,
    Outcome,
    read_outcome,
    write_outcome,
)
from fedloom.runs import RunFolder, comparing, manifest
from fedloom.runs.documents import check_ours
from fedloom.runs.fingerprints import digest_of
from fedloom.runs.history import Run, plain
from fedloom.runs.model_folder import write_model
from fedloom.runs.running import goal_of
from fedloom.runs.states import load_state, save_state
from fedloom.simulation import Simulation
from fedloom.training.memory import Memory

_SET_HERE = {"augment", "seed", "validation", "test", "out", "note", "progress", "start", "state"}
_STOPPING = ("minimize", "maximize", "patience")
TRAINING_KEYS = {
    name: parameter
    for function in (Simulation, Simulation.run)
    for name, parameter in inspect.signature(function).parameters.items()
    if parameter.kind is parameter.KEYWORD_ONLY and name not in _SET_HERE
}
"""The arguments of `Simulation` and of its `run` that an experiment passes on."""


@dataclass(frozen=True, eq=False)
class Experiment:
    """Data, a model and an algorithm, trained and evaluated into a folder.

    Args:
        train: A federation or examples.
        model: An `fl.Model`; or a function from a `Task` to one, such as `AutoModel()`.
        test: Rows of its own; or a fraction or a count of `train`, which is held out, class by class.
        validation: Likewise.
        pool: Likewise: public rows, which `augment` may use and no client holds.
        group: A column, such as a patient's id, whose rows are held out together.
        order: A column of times. Each client's latest rows are then the test rows, and those before them the
            validation rows. Overlapping windows are always split by time, or by `group`.
        gap: Rows to leave out before each of those parts.
        partition: Divides the rows that remain among clients. Without it, `train`'s own clients stay.
        augment: A list of steps, or a function that gives one, of the `Pool`, or of the `Pool` and the
            training clients. A generator that it trains is trained once, and kept with the results.
        calibrate: True, or arguments of `fl.algorithms.calibrate`, to apply CCVR after the last round. The
            result and the export are then the calibrated model's.
        threshold: For two classes, the probability from which the second is predicted. "f1" and
            "balanced_accuracy" choose the best on the validation data, and `{"recall": 0.9}` or
            `{"precision": 0.9}` the best that reaches that. The final metrics and the export use it.
        baselines: "local", "central" or both, to train on the run's budget and score on its test rows.
        seed: Fixes the held-out rows, the pool, the partition and the run.
        test_seed: Fixes the test rows in place of `seed`, so that all of a study's seeds hold out the same.
        training: Other arguments of `Simulation` and `Simulation.run`, such as `batch_size` and `device`.
            With `patience`, `minimize` or `maximize`, the result and the export are the best round's.
        file: The experiment file's path and tables, to be recorded with the result.
    """

    train: Data = field(repr=False)
    model: Model | Callable[[Task], Model]
    algorithm: Algorithm
    rounds: int
    _: KW_ONLY
    test: Part = field(default=0.2, repr=False)
    validation: Part = field(default=None, repr=False)
    pool: Part = field(default=None, repr=False)
    group: str | None = None
    order: str | None = None
    gap: int = 0
    partition: Partitioner | None = None
    augment: (
        Sequence[Step] | Callable[[Pool], Sequence[Step]] | Callable[[Pool, Federation], Sequence[Step]]
    ) = ()
    calibrate: bool | Mapping[str, Any] | None = None
    threshold: Threshold = None
    baselines: Sequence[Literal["local", "central"]] = ()
    seed: int = 0
    test_seed: int | None = None
    training: Mapping[str, Any] = field(default_factory=dict)
    file: Mapping[str, Any] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        whole_number("rounds", self.rounds)
        whole_number("seed", self.seed, 0)
        if self.test_seed is not None:
            whole_number("test_seed", self.test_seed, 0)
        if self.test is None:
            raise SettingError(
                "An experiment needs test data. Give some, or a fraction to hold out: test=0.2."
            )
        calibration.settings_of(self.calibrate)
        _ending(self)
        if callable(self.augment):
            takes_clients(self.augment)
        for name in self.training:
            if name not in TRAINING_KEYS:
                raise SettingError(f"training: {unknown('setting', name, TRAINING_KEYS)}")

    def changed(self, **changes: Any) -> "Experiment":
        """A copy with other values for some arguments, or for some keys of `training`, whose others stay."""
        own = [each.name for each in fields(self)]
        for name in changes:
            if name not in own and name not in TRAINING_KEYS:
                raise unknown("setting", name, [*own, *TRAINING_KEYS])
        training = {**self.training, **changes.pop("training", {})}
        training |= {name: changes.pop(name) for name in TRAINING_KEYS if name in changes}
        return replace(self, **changes, training=training)

    def run(self, out: str | PathLike[str], *, progress: bool | None = None) -> Outcome:
        """Train into the folder `out`, or go on from what it holds. A finished run is only read."""
        folder = Path(out).expanduser()
        trial = Trial(self, self.seed, folder, SplitCache(folder / "generators"))
        trial.check()
        return trial.run(progress)

    def export(self, out: str | PathLike[str], to: str | PathLike[str]) -> None:
        """Write the model that finished in `out` to the folder `to`, for `Predictor`."""
        folder = Path(out).expanduser()
        if not (folder / RESULT).is_file():
            raise DataError(f"{quoted(folder)} holds no finished run. Run the experiment first.")
        # A study keeps its runs' generators together.
        homes = [each / "generators" for each in (folder, *folder.absolute().parents[:3])]
        # The device or the cluster that it trained on need not be here.
        here = self.changed(device=None, workers=None)
        trial = Trial(here, self.seed, folder, SplitCache(next(filter(Path.is_dir, homes), None)))
        trial.check()
        # The rows' means may be in the scaling, in the fills, or in a model that was made from the task.
        holds_means = (
            not isinstance(self.model, Model)
            or isinstance(self.model.preprocess, Standardize)
            or self.model.target_scale
            or (trial.paired[0].encoding or {}).get("fills_by_mean")
        )
        if trial.simulation.is_private and trial.scaling is None and holds_means:
            raise SettingError(
                f"The run in {quoted(folder)} was scaled by its clients' exact means, which an export would give "
                "away. Run the experiment into a new folder, or take the network alone with Simulation.export."
            )
        found, training = read_outcome(folder), RunFolder(folder / TRAINING)
        state = (found.best_round and training.best()) or training.state()
        if (found.ending or {}).get("threshold") != threshold.declared(self.threshold):
            raise DataError(
                f"{quoted(folder)} holds a result for another threshold. Run the experiment first."
            )
        if not calibration.is_kept(folder, calibration.declared(self.calibrate, self.model)):
            raise DataError(
                f"{quoted(folder)} holds no model that is calibrated as this one is. Run the experiment first."
            )
        if found.calibration is not None:
            state = state.with_weights(load_state(folder / calibration.NAME).weights)
        sim = trial.simulation
        if Models.of(sim, state).trained is not None:
            raise SettingError(
                "Each client has layers of its own, and the server's copies of them were never trained. "
                "Use Simulation.save_model(state, folder, client_id)."
            )
        cut = (found.threshold or {}).get("value")
        if sim.algorithm.is_personal:
            # The result's threshold was chosen for the clients' own models.
            cut = threshold.choose(self.threshold, Models(sim, state.weights), trial.split.validation)
            warn(
                "This is the server's model. For a client's own, use Simulation.save_model(state, folder, client_id)."
            )
        is_mapped = isinstance(self.train, Federation) and not holds_features(self.train.source)
        write_model(sim, sim.export(state), to, cut, is_mapped=is_mapped, public_fills=True)


def _ending(experiment: Experiment) -> dict[str, Any]:
    """What is asked for after the last round, but for calibration."""
    asked = {
        "best": any(experiment.training.get(key) is not None for key in _STOPPING) or None,
        "threshold": threshold.declared(experiment.threshold),
        "baselines": joining.declared(experiment.baselines) or None,
    }
    return {key: value for key, value in asked.items() if value is not None}


def is_finished(experiment: Experiment, folder: Path) -> bool:
    """Whether the folder has this experiment's result. A run that only ends otherwise is not trained again."""
    if not outcome.is_finished(folder, experiment.rounds, experiment.training.get("patience")):
        return False
    if (read_outcome(folder).ending or {}) != _ending(experiment):
        return False
    return calibration.is_kept(folder, calibration.declared(experiment.calibrate, experiment.model))


class Trial:
    """One experiment under one seed, in its folder."""

    def __init__(self, experiment: Experiment, seed: int, folder: Path, splits: SplitCache) -> None:
        self.experiment, self.folder = experiment, folder
        parts = experiment.train, experiment.test, experiment.validation, experiment.pool
        apart = Apart(experiment.group, experiment.order, experiment.gap)
        get = partial(
            splits.get, parts, experiment.partition, seed, test_seed=experiment.test_seed, apart=apart
        )
        split, clients = get(private=False)
        self.paired = clients, split.test
        """The clients and the test data as an arm with no privacy has them, whatever fills this one's gaps."""
        model, algorithm, steps = experiment.model, experiment.algorithm, experiment.augment
        self.scaling, is_table = None, (clients.encoding or {}).get("kind") == "table"
        training = experiment.training
        if is_protected(algorithm, training, folder):
            if is_table:
                split, clients = get(private=True)
            self.scaling = PrivateScaling(
                clients, split.pool_rows, algorithm, training, experiment.rounds, seed, folder
            )
            clients, test, validation = self.scaling.fill(split.test, split.validation)
            split = replace(split, task=Task(clients, self.scaling), test=test, validation=validation)
        if not isinstance(model, Model):
            model = call(f"model: {name_of(model)}(task)", model, split.task)
        if self.scaling is not None:
            for name, fitted in (
                ("preprocess", model.preprocess),
                *(("target_scale", h.scale) for h in model.heads),
            ):
                self.scaling.check(name, fitted, experiment.train, clients, self.paired[0])
            algorithm, training = self.scaling.charged()
        if callable(steps):

            def protected() -> tuple[Federation, Examples | None]:
                cut, safe = get(private=True)
                return safe, cut.pool_rows

            steps = steps_from(
                steps, split.pool, clients, protected if is_table and not self.scaling else None
            )

        self.split = split
        self._options: dict[str, Any] = dict(training, test=split.test, validation=split.validation)
        own = inspect.signature(Simulation).parameters
        settings = {name: self._options.pop(name) for name in experiment.training if name in own}
        self.simulation = Simulation(model, clients, algorithm, **settings, augment=steps, seed=seed)

    def check(self) -> None:
        """Raise what the run would raise as it began, with no training. A new folder is not made."""
        simulation, rounds, out = self.simulation, self.experiment.rounds, self.folder / TRAINING
        check_ours(self.folder, "an experiment", TRAINING)
        finished, settings = (
            is_finished(self.experiment, self.folder),
            calibration.settings_of(self.experiment.calibrate),
        )
        if not finished:
            simulation.init()
            threshold.check(self.experiment.threshold, simulation, self.split.validation)
            threshold.check_private(self.experiment.threshold, simulation, self.experiment.validation)
            joining.check(self.experiment.baselines, simulation, self.split.test)
        if settings is not None and not finished:
            calibration.calibrated(simulation, simulation.init(), settings)
        if manifest.read(out) is None:
            options = {key: value for key, value in self._options.items() if key != "checkpoint_every"}
            simulation.run(0, **options, progress=False)
            simulation.check_budget(simulation.init(), rounds)
            findings.samples(simulation)  # This tries the augmentation.
            return
        simulation.run(0, **self._options, out=out, progress=False)
        if (done := len(RunFolder(out).history())) > rounds:
            raise SettingError(
                f"{quoted(self.folder)} has gone on to round {done}, so it was left as it was. "
                f"Ask for at least that many rounds, not {rounds}, or choose another folder."
            )
        # The run vouches for the clients that it drew, but the outcome counts them all.
        if finished:
            there = read_outcome(self.folder).pairing["partition"]
            if there != digest_of(self.paired[0]):
                difference = comparing.Difference("clients", "some had other rows there")
                raise comparing.refusal([difference], self.folder)

    def run(self, progress: bool | None) -> Outcome:
        if is_finished(self.experiment, self.folder):
            return read_outcome(self.folder)
        # First, so that a step which cannot work leaves no folder that would refuse its fix.
        samples, out = findings.samples(self.simulation), self.folder / TRAINING
        try:
            out.mkdir(parents=True, exist_ok=True)
            (self.folder / RESULT).unlink(missing_ok=True)
            (self.folder / calibration.NAME).unlink(missing_ok=True)
            self.split.pool.keep()
        except OSError as error:
            raise DataError(
                f"Cannot write to {quoted(self.folder)}: {error.strerror}. Make room, or choose another folder."
            ) from error
        if self.scaling is not None:
            self.scaling.keep()
        rounds = self.experiment.rounds
        run = self.simulation.run(rounds, **self._options, out=out, progress=progress)
        result, clients = self._findings(run)
        result |= {"rounds": rounds, "patience": self._options.get("patience"), "file": self.experiment.file}
        split = self.split
        write_generated(self.folder, self.simulation, split.pool_rows, split.test, split.pool.rows_of)
        write_outcome(self.folder, result, clients, run.history, samples)
        return read_outcome(self.folder)

    def _findings(self, run: Run) -> tuple[dict[str, Any], dict[str, Any]]:
        simulation, experiment, split = self.simulation, self.experiment, self.split
        ending, costs, more = _ending(experiment), dict[str, int](), dict[str, Any]()
        last = run.state
        if "best" in ending and run.best:
            more["best_round"], run = run.best.round, replace(run, state=run.best)
        if (settings := calibration.settings_of(experiment.calibrate)) is not None:
            state, costs = calibration.calibrated(simulation, run.state, settings)
            save_state(
                replace(state, server={}, aggregator={}, memory=Memory({})), self.folder / calibration.NAME
            )
            run = replace(run, state=state)

        cut = threshold.choose(experiment.threshold, Models.of(simulation, run.state), split.validation)
        with threshold.deciding_at(simulation, cut):
            result, clients = findings.of_run(simulation, split, run, last, self.paired)
            before = {name: result[name] for name in ("test", "validation")}
            for name in before if settings is not None or cut is not None else ():
                if self._options.get(name) is not None:
                    result[name] = plain(simulation.evaluate(run.state, self._options[name]))
        result["costs"] |= costs
        if settings is not None:
            more["calibration"] = {
                "settings": calibration.declared(experiment.calibrate, experiment.model)
            } | before
        if cut is not None:
            more["threshold"] = {"value": cut}
        if kinds := ending.get("baselines"):
            minimize, maximize, patience = map(self._options.get, _STOPPING)
            every = self._options.get("evaluate_every", 1)
            goal = goal_of(minimize, maximize, patience, every, True) if "best" in ending else None
            test = findings.client_tests(simulation, split.test)[0]
            more["baselines"], clients["baselines"] = joining.compare(
                simulation, run, kinds, test, goal, split.validation
            )
        return result | more | ({"ending": ending} if ending else {}), clients
