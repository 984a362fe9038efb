"""A model, its clients and an algorithm, put together."""

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

from fedloom import seeds
from fedloom.algorithms import Algorithm
from fedloom.augment.pipeline import Pipeline
from fedloom.augment.steps import Step
from fedloom.data.examples import Examples, as_examples, count_rows
from fedloom.data.federation import Federation
from fedloom.data.source import Ids
from fedloom.engines.engine import Engine, Job
from fedloom.engines.model import Model
from fedloom.engines.threads import usable_cores
from fedloom.errors import DataError, SettingError, quoted, whole_number
from fedloom.simulation import evaluation, per_client, running
from fedloom.simulation.binding import Binding
from fedloom.simulation.local import DataPath, Work
from fedloom.simulation.memory import Memory
from fedloom.simulation.ready_made import read_batches
from fedloom.simulation.round import run_round
from fedloom.simulation.schedule import Schedule
from fedloom.simulation.state import State, check_weights
from fedloom.trees import Tree


class Simulation:
    """Federated training of `model` over `clients`.

    Args:
        clients: The population. It may be None if every `step` is given ready-made batches.
        clients_per_round: How many are drawn for a round, without replacement. None is all of them.
        batch_size: Rows in a step. None is the whole client.
        epochs: Passes over its rows that a client makes in a round; one, if `steps` is not given either.
        steps: Steps that a client takes in a round, whatever its size.
        match_steps: A client takes the steps that it would take with no added rows, and draws from real and
            added rows alike. Without it, an epoch covers them all.
        shuffle: Whether each epoch takes the rows in a new order.
        augment: Transforms and adders, from `fl.augment` or your own.
        seed: Fixes the cohorts, the batches, dropout, augmentation, and a model function's weights.
        workers: Clients that train side by side. None is one for each core.
    """

    def __init__(
        self,
        model: Model,
        clients: Federation | None,
        algorithm: Algorithm,
        *,
        clients_per_round: int | None = None,
        batch_size: int | None = 32,
        epochs: int | None = None,
        steps: int | None = None,
        match_steps: bool = True,
        shuffle: bool = True,
        augment: Sequence[Step] = (),
        seed: int = 0,
        workers: int | None = None,
    ) -> None:
        _expect("model", model, Model, "fl.Model(net, loss)")
        _expect("clients", clients, Federation | None, "fl.from_clients(...) or fl.from_arrays(...)")
        _expect("algorithm", algorithm, Algorithm, "fl.algorithms.fedavg(fl.optim.SGD(0.1))")
        self.model, self.clients, self.algorithm = model, clients, algorithm
        self.schedule = Schedule(batch_size, epochs, steps, match_steps, shuffle)
        self.seed = whole_number("seed", seed, 0)
        self.workers = usable_cores() if workers is None else whole_number("workers", workers)
        self.clients_per_round = _cohort_size(clients_per_round, clients)
        self._settings = {
            "algorithm": algorithm,
            "clients_per_round": clients_per_round,
            "batch_size": batch_size,
            "epochs": epochs,
            "steps": steps,
            "match_steps": match_steps,
            "shuffle": shuffle,
            "augment": augment,
            "seed": seed,
            "workers": self.workers,
        }
        self._pipeline = Pipeline(augment, self.seed, label=model.heads[0].target, inputs=model.input_columns)
        if clients is not None:
            self._pipeline.check_clients(clients)
        self.binding = Binding(model, self.seed)
        self._lock = threading.RLock()

    def init(self) -> State:
        """The state before the first round. The model is checked here, on one real batch."""
        engine = self._engine()
        weights = engine.initial_weights
        server = self.algorithm.server.init({name: weights[name] for name in engine.parameters})
        return State(0, weights, server, self.algorithm.aggregator.init(), Memory())

    def cohort(self, round: int) -> Sequence[str]:
        """The clients that `step` draws in this round. They depend on the seed and the population alone."""
        ids = self._population().client_ids
        if self.clients_per_round in (None, len(ids)):
            return ids
        drawn = seeds.rng(self.seed, "cohort", round).choice(len(ids), self.clients_per_round, replace=False)
        return [ids[index] for index in sorted(drawn.tolist())]

    def step(
        self, state: State, clients: Iterable[str] | Mapping[str, Iterable[Any]] | None = None
    ) -> tuple[State, dict[str, Any]]:
        """One round: the new state, and the training metrics pooled over the clients that count.

        `clients` replaces the drawn cohort: some ids, a federation, or `{id: ready-made batches}`, of
        which an epoch is one pass. A batch is a dict of columns or a pair `(x, y)`.
        """
        cohort = self._cohort_work(self.cohort(state.round) if clients is None else clients, state)
        return run_round(state, cohort, self.engine_of(state), self.algorithm, self.seed, self.workers)

    def settings(self) -> dict[str, Any]:
        """Every argument but `model` and `clients`, as it was passed, with `workers` resolved."""
        return dict(self._settings)

    def fine_tune(
        self,
        state: State,
        client_id: str,
        examples: Examples,
        epochs: int | None = None,
        steps: int | None = None,
    ) -> Tree:
        """The client's own weights after it trains on `examples`, by default as long as in a round."""
        where = f"client {quoted(client_id)}"
        rows, schedule = as_examples(examples, where), self.schedule
        if epochs is not None or steps is not None:
            schedule = replace(schedule, epochs=epochs, steps=steps)
        with self._lock:
            self._meet(where, rows)
            engine, optimizer = self.engine_of(state), self.algorithm.client_optimizer
            path = DataPath(engine, self._pipeline, schedule, self.seed, self._lock)
            work, extras = path.from_examples(rows, client_id, state.round), optimizer.extras(state.round)
        weights = self.algorithm.weights_for(state.weights, state.memory.get(client_id, {}))
        if not work.steps:
            return weights
        dropout = seeds.integer(self.seed, "dropout", state.round, client_id)
        job = Job(client_id, weights, extras, dropout, work.batches, lambda batches, scores: None)
        return weights | engine.train_client(job, optimizer)

    run = running.run
    evaluate = evaluation.evaluate
    evaluate_clients = per_client.evaluate_clients
    predict = evaluation.predict

    def export(self, state: State) -> Any:
        """A copy of the user's network that holds the state's weights."""
        return self.engine_of(state).export(state.weights)

    def engine_of(self, state: State) -> Engine:
        """The model's engine, once it is sure that the state is this model's."""
        _expect("state", state, State, "sim.init() or run.state")
        engine = self._engine()
        check_weights(state.weights, engine.initial_weights)
        return engine

    def _engine(self) -> Engine:
        if self.clients is not None and not self.binding.checked:
            # The first cohort is read in any case.
            for client_id in chain(self.cohort(0), self.clients):
                if count_rows(rows := self.clients.peek(client_id)):
                    self.binding.check((f"client {quoted(client_id)}", rows))
                    break
            else:
                raise DataError("Every client is empty, so there is nothing to train on.")
        return self.binding.engine

    def _population(self) -> Federation:
        if self.clients is None:
            raise SettingError("This simulation has no clients. Pass step(state, clients={id: batches}).")
        return self.clients

    def _cohort_work(self, clients: Any, state: State) -> Iterator[tuple[str, Work]]:
        ready_made = isinstance(clients, Mapping) and not isinstance(clients, Federation)
        if isinstance(clients, str | bytes):
            raise SettingError(f"clients must be a list of ids, not the one id {quoted(clients)}.")
        if ready_made and self._pipeline.adds:
            raise SettingError(
                "Rows cannot be added to ready-made batches. Pass client ids, or leave out the adders."
            )
        path = DataPath(self.binding.engine, self._pipeline, self.schedule, self.seed, self._lock)
        source = clients if isinstance(clients, Mapping) else self._population()
        given = sorted(clients) if isinstance(clients, set | frozenset) else list(clients)
        for key, client_id in zip(given, Ids(given), strict=True):
            where = f"client {quoted(client_id)}"
            with self._lock:
                if isinstance(source, Federation):
                    rows = source.peek(client_id)
                    self._meet(where, rows)
                    work = path.from_examples(rows, client_id, state.round)
                else:
                    batches = read_batches(source[key], where, self.schedule.steps)
                    self._meet(where, batches[0] if batches else {})
                    work = path.from_batches(batches, client_id, state.round)
            yield client_id, work

    def _meet(self, where: str, rows: Examples) -> None:
        if not self.binding.checked and count_rows(rows):
            self.binding.check((where, rows))
        self._pipeline.num_classes = self.binding.num_classes


def _cohort_size(size: int | None, clients: Federation | None) -> int | None:
    if clients is not None and not len(clients):
        raise SettingError("The federation has no clients.")
    if size is None:
        return None
    size = whole_number("clients_per_round", size)
    if clients is not None and size > len(clients):
        raise SettingError(
            f"clients_per_round is {size}, but there are only {len(clients)} clients. "
            f"Use at most {len(clients)}, or None for all."
        )
    return size


def _expect(name: str, value: object, kind: Any, example: str) -> None:
    if not isinstance(value, kind):
        raise SettingError(f"{name} cannot be a {type(value).__name__}. Pass what {example} gives.")
