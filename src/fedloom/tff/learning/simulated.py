"""The processes for a Keras model: a `fedloom.Simulation` behind TFF's names."""

import copy
import random
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import replace
from os import PathLike
from typing import Any, NamedTuple

import numpy as np

from fedloom.algorithms import Algorithm
from fedloom.engines.tally import Tally
from fedloom.errors import DataError, SettingError
from fedloom.evaluation.scoring import pool
from fedloom.runs.states import load_state, save_state
from fedloom.simulation import Simulation
from fedloom.tff import types
from fedloom.tff.core.computations import Native, at_server
from fedloom.tff.core.values import type_of
from fedloom.tff.factories import UpdatesOnly, measurements, with_buffers
from fedloom.tff.learning.batches import Cohort
from fedloom.tff.learning.keras_models import KerasModel
from fedloom.tff.learning.keras_optimizers import Scheduled
from fedloom.tff.learning.process import (
    LearningAlgorithmState,
    LearningProcess,
    LearningProcessOutput,
    checked,
)
from fedloom.tff.learning.variables import ModelWeights
from fedloom.training.state import State
from fedloom.trees import is_finite, map_leaves

_COUNTS = ("processed", "synthetic", "steps", "clients", "rejected", "bytes_up", "bytes_down")


class SimulatedProcess(LearningProcess, ABC):
    """What the builders give for a Keras model.

    Attributes:
        simulation: The `fedloom.Simulation` that does the work.
    """

    def __init__(
        self,
        model: KerasModel,
        algorithm: Algorithm,
        clients_per_round: int | None = None,
        uniform: bool = False,
    ) -> None:
        self._model, self._uniform, heads = model, uniform, model.model.heads
        self._losses = {"loss", *(f"{head.prefix}loss" for head in heads)}
        self._metrics = [head.prefix + metric.name for head in heads for metric in head.metrics]
        # Read from Python's generator without drawing, so keras.utils.set_random_seed fixes dropout and noise.
        seed = hash(random.getstate()[1]) % 2**32
        self.simulation = Simulation(
            model.model, None, algorithm, clients_per_round=clients_per_round, seed=seed
        )
        start = self.simulation.init()
        update = {name: start.weights[name] for name in self.simulation.engine_of(start).parameters}
        self._start = replace(
            start, aggregator=with_buffers(self.simulation.algorithm.aggregator, start.aggregator, update)
        )
        # Beside the weights, a state holds fedloom's own, whose form may change from round to round.
        weights, *rest = self._first_state()
        parts: Any = type_of(weights), *(types.OpaqueType(part, repr(type_of(part))) for part in rest)
        state = types.at_server(LearningAlgorithmState(*parts))
        data = types.at_clients(types.SequenceType(model.input_spec))
        step = Native(
            self._round, state, data, place=lambda output: LearningProcessOutput(*map(at_server, output))
        )
        super().__init__(Native(self._first_state, place=at_server, result=state.member), step)

    @abstractmethod
    def _round(self, state: LearningAlgorithmState, client_data: Any) -> LearningProcessOutput:
        """One round on a list with, for each client, anything that yields batches."""

    def _first_state(self) -> LearningAlgorithmState:
        return LearningAlgorithmState(self._model.in_order(self._start.weights), (), (), (), ())

    def _holding(self, weights: ModelWeights) -> State:
        return self._start.with_weights(self._model.by_name(weights))

    def _pooled(self, metrics: Mapping[str, Any], examples: int, batches: int) -> dict[str, Any]:
        """The model's metrics and loss with the two counts, in TFF's order and types."""
        names = [*(name for name in metrics if name not in self._losses), "loss"]
        found: dict[str, Any] = OrderedDict(
            (name, np.asarray(metrics[name], np.float32)[()]) for name in names
        )
        found.setdefault("num_examples", np.int64(examples))
        found.setdefault("num_batches", np.int64(batches))
        reported = self._model.reported
        return (
            found if reported is None else OrderedDict((name, found[own]) for name, own in reported.items())
        )


class TrainingProcess(SimulatedProcess):
    """What the builders give for a Keras model. Its attribute `simulation` is the one that does the work."""

    def _round(self, state: LearningAlgorithmState, client_data: Any) -> LearningProcessOutput:
        before, algorithm = self.to_fedloom(state), self.simulation.algorithm
        cohort = Cohort(client_data, self._model.spec)
        after, flat = self.simulation.step(before, cohort)
        if after.memory:
            raise SettingError(
                "This aggregator remembers clients, but here they have no ids. Use fedloom.Simulation for it."
            )
        diverged = not is_finite(after.weights) and is_finite(before.weights)
        if diverged:
            after = replace(after, weights=before.weights, server=before.server)

        named = {name: value for name, value in flat.items() if name not in _COUNTS}
        declared = [*self._metrics, *self._losses]
        own = {name: named.pop(name) for name in declared if name in named}
        aggregator = (
            algorithm.aggregator.inner
            if isinstance(algorithm.aggregator, UpdatesOnly)
            else algorithm.aggregator
        )
        nested = measurements(aggregator, after.aggregator, named, self._uniform)
        # What is left is another aggregator's, unless a metric gave a dict, whose keys nothing declares.
        if named:
            (nested if own.keys() >= set(declared) else own).update(named)
        batches = sum(count for client, count in cohort.num_batches.items() if client not in flat["rejected"])
        work: dict[str, Any] = OrderedDict(train=self._pooled(own, flat["processed"], batches))
        if isinstance(algorithm.client_optimizer, Scheduled):
            work["client_learning_rate"] = np.float32(algorithm.client_optimizer.rate_in(before.round))
        metrics = OrderedDict(
            distributor=(),
            client_work=work,
            aggregator=nested,
            finalizer=OrderedDict(update_non_finite=np.int32(diverged)),
        )
        return LearningProcessOutput(self.from_fedloom(after), metrics)

    def to_fedloom(self, state: LearningAlgorithmState) -> State:
        """The same state, for `process.simulation`."""
        held = self._holding(checked(state).global_model_weights)
        self._check_form(state.finalizer, state.aggregator)
        return replace(
            held, round=int(state.client_work["round"]), server=state.finalizer, aggregator=state.aggregator
        )

    def from_fedloom(self, state: State) -> LearningAlgorithmState:
        """The same state, for `next`."""
        self.simulation.engine_of(state)
        self._check_form(state.server, state.aggregator)
        weights = self._model.in_order(state.weights)
        return LearningAlgorithmState(weights, (), {"round": state.round}, state.aggregator, state.server)

    def save_state(self, state: LearningAlgorithmState, path: str | PathLike[str]) -> None:
        save_state(self.to_fedloom(state), path)

    def load_state(self, path: str | PathLike[str]) -> LearningAlgorithmState:
        return self.from_fedloom(load_state(path))

    def _first_state(self) -> LearningAlgorithmState:
        return self.from_fedloom(self._start)

    def _check_form(self, server: Any, aggregator: Any) -> None:
        def form(server: Any, aggregator: Any) -> object:
            return map_leaves(np.ndim, {"server": server, "aggregator": aggregator})

        if form(server, aggregator) != form(self._start.server, self._start.aggregator):
            raise SettingError(
                "This state is of a process with another server optimizer or aggregator. To keep its weights, "
                "use process.set_model_weights(process.initialize(), state.global_model_weights)."
            )


class _Totals(NamedTuple):
    tally: Tally
    examples: int
    batches: int


class EvaluationProcess(SimulatedProcess):
    """Pools metrics over a round's clients, and over all rounds so far. `next` changes no weight."""

    def _round(self, state: LearningAlgorithmState, client_data: Any) -> LearningProcessOutput:
        earlier = checked(state).client_work
        if not isinstance(earlier, _Totals) and earlier != ():
            raise SettingError(
                "This is a training state. Pass evaluation.set_model_weights(evaluation.initialize(), "
                "state.global_model_weights)."
            )
        # The old state stays usable, so its sums are copied; the metrics that do the arithmetic are shared.
        heads = self._model.model.heads
        carried = [copy.deepcopy(earlier.tally, {id(heads): heads})] if earlier else []
        total = now = self._measure(state.global_model_weights, client_data, *carried)
        if earlier:
            total = _Totals(carried[0], earlier.examples + now.examples, earlier.batches + now.batches)
        this, every = (
            self._pooled(each.tally.result(), each.examples, each.batches) for each in (now, total)
        )
        metrics = OrderedDict(
            distributor=(),
            client_work=OrderedDict(eval=OrderedDict(current_round_metrics=this, total_rounds_metrics=every)),
            aggregator=OrderedDict(mean_value=(), mean_weight=()),
            finalizer=(),
        )
        return LearningProcessOutput(state._replace(client_work=total), metrics)

    def _measure(self, weights: ModelWeights, client_data: Any, *also: Tally) -> _Totals:
        cohort, tally = Cohort(client_data, self._model.spec), Tally(self.simulation.binding.engine)
        pieces = ((client, rows) for client in cohort for rows in cohort[client])
        if not (examples := pool(self.simulation, [(self._holding(weights).weights, pieces)], tally, *also)):
            raise DataError("There are no examples to evaluate on: every client is empty.")
        return _Totals(tally, examples, sum(cohort.num_batches.values()))
