"""The actor: it keeps each simulation's compiled step, and trains the clients that it is given."""

import warnings
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import ray

from fedloom.aggregate import Turn
from fedloom.algorithms import Algorithm
from fedloom.augment.pipeline import Pipeline
from fedloom.data.examples import Examples
from fedloom.data.federation import Federation
from fedloom.engines.checks.binding import Binding
from fedloom.engines.device import Device
from fedloom.engines.model import Model
from fedloom.engines.threads import autocast_as
from fedloom.errors import ModelError, SettingError
from fedloom.training.batches import Loader
from fedloom.training.client import Assignment
from fedloom.training.cluster.failures import Failure, SentWarning
from fedloom.training.cluster.frameworks import Frameworks
from fedloom.training.cluster.serialization import Packed, pack
from fedloom.training.cohorts import Participant, Sample
from fedloom.training.executor import ThreadExecutor
from fedloom.training.memory import Memory
from fedloom.training.outputs import Subtotal
from fedloom.training.round import fold
from fedloom.training.schedule import Schedules
from fedloom.trees import Nest, Tree


class Setup(NamedTuple):
    """What a worker is sent once for a simulation."""

    model: Model
    clients: Federation | None
    algorithm: Algorithm
    """With no server rule, and with no aggregator unless it merges."""
    pipeline: Pipeline
    schedules: Schedules
    seed: int
    device: Device
    cores: int
    first: tuple[str, Examples] | None
    """Rows to build the network on."""
    form: list[Any]
    untrained: Tree
    """The starting weights that are no parameters. A broadcast has None for each that is still the same."""


class Task(NamedTuple):
    """One worker's clients in a round."""

    present: list[Participant]
    memory: dict[str, Nest]
    source: Mapping[Any, Any] | None
    """Their rows or batches, unless they are the simulation's own clients."""


class Answer(NamedTuple):
    result: Packed | Failure
    warnings: list[SentWarning]

    def open(self) -> Any:
        """In the user's process: the worker's total, or None, and its clients' outputs."""
        for warning in self.warnings:
            warning.repeat()
        if isinstance(self.result, Failure):
            raise self.result.error()
        return self.result.open()


def form_of(weights: Tree) -> list[Any]:
    return [(name, array.shape, array.dtype.name) for name, array in weights.items()]


class Worker:
    """It keeps nothing from round to round that it could not make again."""

    def __init__(self) -> None:
        self._ready: dict[str, tuple[Setup, Loader]] = {}

    def greet(self) -> None:
        pass

    def train(self, setup: list[Any], wanted: Collection[str], message: Packed, task: Packed) -> Answer:
        """`setup` is a list of one reference, which Ray leaves unfetched. Those not `wanted` are dropped."""
        self._ready = {name: each for name, each in self._ready.items() if name in wanted}
        caught: list[warnings.WarningMessage] = []
        result: Packed | Failure
        try:
            if (name := setup[0].hex()) not in self._ready:
                self._ready[name] = _set_up(*ray.get(setup[0]))
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                assignment, turn, autocast = message.open()
                with autocast_as(autocast):
                    result = pack(_train(task.open(), *self._ready[name], assignment, turn))
        except Exception as error:
            result = Failure.of(error)
        return Answer(result, SentWarning.distinct(caught))


def _set_up(frameworks: Frameworks, packed: Packed) -> tuple[Setup, Loader]:
    # The user's process has given these warnings already.
    with warnings.catch_warnings(action="ignore"):
        try:
            frameworks.adopt()
            setup: Setup = packed.open()
        except Exception as error:
            raise SettingError(
                f"The Ray worker on {ray.util.get_node_ip_address()} cannot open the simulation "
                f"({type(error).__name__}: {error}). Every machine needs the same packages, and the data at the "
                'same path. To send modules of your own, first call ray.init(runtime_env={"working_dir": "."}).'
            ) from error
        loader = Loader(
            Binding(setup.model, setup.seed, setup.device), setup.pipeline, setup.schedules, setup.seed
        )
        if setup.first is not None:
            loader.meet(*setup.first)
        if form_of(loader.binding.engine.initial_weights) != setup.form:
            raise ModelError(
                "The model function builds a network with other weights on a Ray worker than it does here. Have "
                "it build the same one each time, or pass the network itself."
            )
    own = loader.binding.engine.initial_weights
    same = {name: own[name] for name, array in setup.untrained.items() if np.array_equal(own[name], array)}
    return setup._replace(untrained=setup.untrained | same), loader


def _train(
    task: Task, setup: Setup, loader: Loader, assignment: Assignment, turn: Turn
) -> tuple[Any, list[Any]]:
    source, algorithm = setup.clients if task.source is None else task.source, setup.algorithm
    assert source is not None
    if isinstance(sent := assignment.broadcast.get("weights"), dict):
        weights = {name: setup.untrained[name] if x is None else x for name, x in sent.items()}
        assignment = assignment._replace(broadcast=assignment.broadcast | {"weights": weights})
    sample, executor = Sample(source, task.present, None, turn.cohort), ThreadExecutor(loader, setup.cores)
    outputs = executor.client_updates(algorithm, assignment, sample, Memory(task.memory), turn)
    if algorithm.aggregator is None:
        return None, list(outputs)
    folded: list[Any] = []
    total = fold(outputs, algorithm.aggregator, turn, folded.append)
    bytes_up = sum(each.bytes_up for each in folded if isinstance(each, Subtotal))
    own = [each for each in folded if not isinstance(each, Subtotal)]
    return None if total is None else Subtotal(total, bytes_up), own
