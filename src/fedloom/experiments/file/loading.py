"""A file's tables as an experiment or a study."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from fedloom.algorithms import Algorithm
from fedloom.engines.model import Model
from fedloom.errors import SettingError, name_of, quoted
from fedloom.experiments import calibration
from fedloom.experiments.experiment import TRAINING_KEYS, Experiment
from fedloom.experiments.file.augmenting import augmentation
from fedloom.experiments.file.building import Builder, parameters_of, typed
from fedloom.experiments.file.catalogue import is_code
from fedloom.experiments.file.data import DataReader
from fedloom.experiments.file.tables import Table, assigned, merged, read_assignment, read_tables
from fedloom.experiments.messages import at, call, unknown
from fedloom.experiments.models import AutoModel, is_network
from fedloom.experiments.study import SOLE_CONDITION, Study
from fedloom.experiments.tuning import Grid, check_size, read_tune
from fedloom.partition import Partitioner
from fedloom.results.outcome import Outcome

_KEYS = (
    "rounds",
    "seed",
    "test_seed",
    "data",
    "partition",
    "model",
    "algorithm",
    "training",
    "augment",
    "calibrate",
    "threshold",
    "baselines",
)
_OF_THE_DATA = ("group", "order", "gap", "positive", "test", "validation")
_NEEDED = ("rounds", "data", "algorithm")
_STUDY = parameters_of(Study, but=["experiments", "tuning_seeds"])


def load_experiment(path: str | PathLike[str], changes: Iterable[str] = ()) -> Experiment:
    """The experiment in a TOML file, after `changes` such as `"rounds=10"`. Code that the file names is run."""
    with at(quoted(path)):
        file, tables = _read(path, changes)
        tables.pop("study", None)
        return _experiment(file, tables, DataReader(Builder(file.parent)))


def load_study(path: str | PathLike[str], changes: Iterable[str] = ()) -> Study:
    """The study in a TOML file, after `changes` such as `"study.seeds=3"`. Code that the file names is run."""
    with at(quoted(path)):
        file, tables = _read(path, changes)
        reader, study = DataReader(Builder(file.parent)), tables.pop("study", None)
        if not isinstance(study, dict):
            raise SettingError("it has no [study] table. Add one with arms, or use `fedloom run`.")
        _check_keys(study, ["arms", "conditions", "tune", *_STUDY], "study")
        arms = _changes(study, "arms")
        conditions = _changes(study, "conditions") or {SOLE_CONDITION: {}}
        check_size(len(arms) * len(conditions))
        with at("study.tune"):
            tuning_seeds, grids = read_tune(study.get("tune", {}), arms, len(conditions))
        for grid in grids.values():
            _check_keys({key.split(".")[0]: None for key in grid}, _KEYS, "study.tune")
        given = {key: value for key, value in study.items() if key in _STUDY}
        settings = reader.builder.arguments(given, _STUDY, "study")

        def tuned(changed: Table, point: Table) -> Experiment:
            for key, value in point.items():
                changed = assigned(changed, key.split("."), value)
            return _experiment(file, changed, reader)

        experiments: dict[str, dict[str, Experiment | Grid]] = {name: {} for name in conditions}
        for name, condition in conditions.items():
            for arm, change in arms.items():
                changed = merged(merged(tables, condition), change)
                with at(f"arm {quoted(arm)} under {quoted(name)}"):
                    experiments[name][arm] = Grid.of(grids[arm], partial(tuned, changed))
        with at("study"):
            return Study(experiments, **settings, tuning_seeds=tuning_seeds)


def load_recorded(outcome: Outcome) -> Experiment:
    """The experiment that a folder records. No code that it names is run."""
    if outcome.file is None:
        raise SettingError(f"{quoted(outcome.folder)} was run from Python. Export it with Experiment.export.")
    file = Path(outcome.file["path"])
    with at(quoted(file)):
        reader = DataReader(Builder(file.parent, may_run_code=False))
        return _experiment(file, outcome.file["tables"] | {"seed": outcome.seed}, reader)


def _read(path: str | PathLike[str], changes: Iterable[str]) -> tuple[Path, Table]:
    file = Path(path).expanduser().absolute()
    tables = read_tables(file)
    for change in [changes] if isinstance(changes, str) else changes:
        keys, value = read_assignment(change)
        with at("--set"):
            tables = assigned(tables, keys, value)
    _check_keys(tables, [*_KEYS, "study"], "")
    return file, tables


def _check_keys(table: Table, known: Sequence[str], key: str) -> None:
    with at(key):
        for name in table:
            if name in TRAINING_KEYS and name not in known:
                raise SettingError(f"{quoted(name)} belongs in the table [training], as training.{name}.")
            if name in _OF_THE_DATA and "data" in known:
                raise SettingError(f"{quoted(name)} belongs in the table [data], as data.{name}.")
            if name not in known:
                raise unknown("key", name, known)


def _changes(study: Table, kind: str) -> Mapping[str, Table]:
    named = study.get(kind, {})
    if not isinstance(named, dict) or not all(isinstance(each, dict) for each in named.values()):
        raise SettingError(
            f"study.{kind}: each must be a named table of changes, such as [study.{kind}.NAME]."
        )
    for name, change in named.items():
        # A study sets the seeds.
        _check_keys(change, [key for key in _KEYS if key != "seed"], f"study.{kind}.{quoted(name)}")
    return named


def _experiment(file: Path, tables: Table, reader: DataReader) -> Experiment:
    builder = reader.builder
    for name in _NEEDED:
        if name not in tables:
            raise SettingError(
                f"the key {quoted(name)} is missing. A plain key goes above the first [table]."
            )
    settings = {
        key: builder.value(tables[key], int, key) for key in tables if key in ("rounds", "seed", "test_seed")
    }
    settings["algorithm"] = _made(builder, tables["algorithm"], "algorithm", "algorithms", Algorithm)
    if tables.get("partition", "none") != "none":
        settings["partition"] = _made(builder, tables["partition"], "partition", "partition", Partitioner)
    settings["training"] = builder.arguments(tables.get("training", {}), TRAINING_KEYS, "training")
    if isinstance(given := tables.get("calibrate", False), dict):
        given = builder.arguments(given, calibration.KEYS, "calibrate")
    settings["calibrate"] = None if given == "none" else given
    settings |= {key: tables[key] for key in ("threshold", "baselines") if tables.get(key, "none") != "none"}
    settings["model"] = _model(builder, tables.get("model", {}))
    settings |= reader.parts(tables["data"])
    settings["augment"] = augmentation(builder, tables, settings)
    return Experiment(**settings, file={"path": str(file), "tables": tables})


def _made(builder: Builder, table: Any, key: str, namespace: str, kind: type) -> Any:
    if not isinstance(made := builder.make(table, key, [namespace], [kind]), kind):
        raise SettingError(
            f"{key}: it must be of fl.{namespace}.{kind.__name__}'s kind, not {type(made).__name__}."
        )
    return made


def _model(builder: Builder, table: Any) -> Model | AutoModel:
    """The keys are `AutoModel`'s, and those of the network that `type` names."""
    if is_code(table) and isinstance(whole := builder.code(table, "model"), Model):
        return whole
    kind, given = (None, table) if isinstance(table, dict) and "type" not in table else typed(table, "model")
    maker = None if kind is None else builder.maker(kind, "model", ["networks"])
    own = parameters_of(AutoModel, but=["net"])
    theirs = parameters_of(maker, but=["input_shape", "outputs"]) if maker else {}
    arguments = builder.arguments(given, theirs | own, "model", ["losses"] if "loss" in given else [])
    settings = {name: arguments.pop(name) for name in own if name in arguments}
    with at("model"):
        if maker is None or is_network(maker):
            return AutoModel(maker, **settings)
        # The user's function is called later, under the run's seed.
        net = partial(maker, **arguments) if is_code(kind) else call(name_of(maker), maker, **arguments)
        return AutoModel(net, **settings)
