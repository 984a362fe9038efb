"""A model, its clients and an algorithm, put together to train round by round."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from itertools import chain
from typing import TYPE_CHECKING, Any, Self

from fedloom.aggregate import DPFTRL
from fedloom.aggregate.privacy import check_budget, needs_secrets, noise_in, spent_so_far
from fedloom.aggregate.wrapper import layers_of
from fedloom.algorithms import Algorithm, Client
from fedloom.augment.pipeline import Pipeline
from fedloom.augment.steps import Step
from fedloom.data.examples import Examples, as_examples
from fedloom.data.federation import Federation
from fedloom.engines.checks.binding import Binding
from fedloom.engines.device import CPU, as_device
from fedloom.engines.engine import Engine
from fedloom.engines.model import Model
from fedloom.engines.threads import usable_cores
from fedloom.errors import DataError, SettingError, quoted, whole_number
from fedloom.extras import require
from fedloom.privacy.dpsgd import DPSGD, RowLedger, with_noise
from fedloom.secret import Secrets, fresh
from fedloom.training.batches import Loader
from fedloom.training.client import Assignment, LocalClient, train_alone
from fedloom.training.clock import Clock
from fedloom.training.cluster import Ray
from fedloom.training.cohorts import CohortSampler, Sample
from fedloom.training.conditions import Condition
from fedloom.training.executor import ThreadExecutor
from fedloom.training.generators import Generators
from fedloom.training.memory import Memory
from fedloom.training.private import PrivateTraining, refusal_of_reading, refuse_leaks, refuse_shared_fills
from fedloom.training.reporting import Reporting
from fedloom.training.round import run_round
from fedloom.training.sampling import Choose, Cyclic, Poisson, Sampler, Uniform, as_sampler
from fedloom.training.schedule import ByClient, Schedules
from fedloom.training.state import State, check_weights
from fedloom.training.statistics import STATISTICS, exchange
from fedloom.training.timing import Timing
from fedloom.trees import Nest, Tree

if TYPE_CHECKING:
    from fedloom.training.cluster.executor import RayExecutor

_MOST_WORKERS = 4096
_CLOCK, _ROWS = "clock", "row_ledger"
"""Keys of a state's `server` that are the simulation's own."""


class Trainer:
    """All of `Simulation` but evaluation and runs, which are written on this. The arguments are described there."""

    def __init__(
        self,
        model: Model,
        clients: Federation | None,
        algorithm: Algorithm,
        *,
        clients_per_round: int | None = None,
        batch_size: int | ByClient | None = 32,
        epochs: int | ByClient | None = None,
        steps: int | ByClient | None = None,
        match_steps: bool = True,
        shuffle: bool = True,
        augment: Sequence[Step] = (),
        rate_scale: float | ByClient = 1.0,
        sampler: Sampler | Choose | None = None,
        conditions: Sequence[Condition] = (),
        privacy: DPSGD | None = None,
        clock: Clock | None = None,
        seed: int = 0,
        workers: int | Ray | None = None,
        device: str | None = None,
    ) -> None:
        passed = dict(locals())
        _expect("model", model, Model, "fl.Model(net, loss)")
        _expect("clients", clients, Federation | None, "fl.from_clients(...) or fl.from_arrays(...)")
        _expect("algorithm", algorithm, Algorithm, "fl.algorithms.fedavg(fl.optim.SGD(0.1))")
        _expect("privacy", privacy, DPSGD | None, "fl.privacy.DPSGD(1.0, epsilon=3, rounds=10)")
        _expect("clock", clock, Clock | None, "fl.Clock(speed=100)")
        self.model, self.clients, self.algorithm, self.privacy = model, clients, algorithm, privacy
        self.seed = whole_number("seed", seed, 0)
        # DP-SGD claims nothing for the sampling of clients, so its cohorts follow the seed.
        cohorts = fresh() if needs_secrets(algorithm.aggregator) else self.seed
        self.secrets = Secrets(cohorts) if self.needs_secrets else None
        threads = usable_cores() if isinstance(workers, Ray | None) else workers
        self.workers = whole_number("workers", threads, 1, _MOST_WORKERS)
        self._settings = {name: passed[name] for name in passed if name not in ("self", "model", "clients")}

        if sampler is None:
            sampler = Poisson() if algorithm.aggregator.is_private else Uniform()
            sampler = Cyclic() if isinstance(layers_of(algorithm.aggregator)[-1], DPFTRL) else sampler
        self.sampler = CohortSampler(clients, clients_per_round, as_sampler(sampler), conditions, self.seed)
        self.clients_per_round = self.sampler.count
        if algorithm.buffer:
            self.sampler.usual = self.sampler.usual._replace(size=algorithm.buffer, expected=algorithm.buffer)
        schedules = Schedules(
            batch_size, epochs, steps, rate_scale, match_steps, shuffle, algorithm.full_batch
        )
        clock = Clock() if clock is None and algorithm.buffer else clock
        self.timing = clock and Timing(clock, clients, self.sampler, algorithm, schedules)
        algorithm.check(self.sampler.usual)
        pipeline = Pipeline.of(model, augment, self.seed)
        self.generators = Generators(pipeline, algorithm, clients)
        if privacy is not None:
            refuse_leaks(model, clients, algorithm, pipeline)
            if self.generators.metrics():
                raise refusal_of_reading("a row's part in the generator, which learned from the clients")
        if clients is not None:
            if self.is_private:
                refuse_shared_fills(clients)
            schedules.check_clients(clients)
            pipeline.check_clients(clients)
        place = as_device(device)
        # A cluster's GPUs are its workers'. This process only evaluates.
        self.binding = Binding(model, self.seed, CPU if place and isinstance(workers, Ray) else place)
        self.loader = Loader(self.binding, pipeline, schedules, self.seed)
        self.cluster: RayExecutor | None = None
        if isinstance(workers, Ray):
            require("ray", "ray")
            from fedloom.training.cluster import executor

            self.cluster = executor.RayExecutor(workers, place, clients, algorithm, self.loader)

    def __repr__(self) -> str:
        clients = "ready-made batches" if self.clients is None else f"{len(self.clients):,} clients"
        cohort = f", {self.clients_per_round:,} a round" if self.clients_per_round else ""
        return f"{type(self).__name__}({clients}{cohort}, seed {self.seed})"

    @property
    def device(self) -> str:
        """The device that the clients train on, such as "cpu" or "gpu:0"."""
        return str(self.cluster.device if self.cluster else self._engine().device)

    @property
    def is_private(self) -> bool:
        """Whether noise protects its clients or their rows, so that nothing exact about them may be written out."""
        return bool(noise_in(self.algorithm.aggregator) or with_noise(self.privacy))

    @property
    def needs_secrets(self) -> bool:
        privacy = with_noise(self.privacy)
        return (privacy is not None and privacy.noise_seed is None) or needs_secrets(
            self.algorithm.aggregator
        )

    def privacy_spent(self, state: State) -> dict[str, Any]:
        """The ledger's totals: under "client" for one whole client, and under "row" for one row, if they are protected.

        Each has an `epsilon`, a `delta` and a `guarantee`. They protect different things, and are never added. Under
        "row", `clients` has the epsilon of each client that has trained.
        """
        aggregator, found = self.algorithm.aggregator, {}
        state = self.generators.charge(state, aggregator)
        if spent := spent_so_far(aggregator, state.aggregator, self.sampler.usual, state.round):
            found["client"] = spent
        if ledger := self._row_ledger(state):
            found["row"] = ledger.total() | {"clients": ledger.by_client()}
        return found

    def settings(self) -> dict[str, Any]:
        """Every argument but `model` and `clients`, as it was passed, with `workers` resolved."""
        return self._settings | {"workers": self.cluster.settings() if self.cluster else self.workers}

    def close(self) -> None:
        """Give back a cluster's actors now, and not when this is dropped. A later `step` starts them again."""
        if self.cluster:
            self.cluster.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def init(self) -> State:
        """The state before the first round. The model is checked here, on one real batch."""
        engine, algorithm = self._engine(), self.algorithm
        parameters = algorithm.shared(engine.initial_weights, engine.parameters)
        algorithm.check(self.sampler.usual, parameters)
        with Reporting(0):
            server, aggregator = algorithm.server.init(parameters), algorithm.aggregator.init()
        return State(0, engine.initial_weights, server, aggregator, Memory())

    def cohort(self, round: int) -> Sequence[str]:
        """The clients that `step` draws in this round. They never depend on the training."""
        if self.timing and self.timing.changes_draws:
            raise SettingError("Under FedBuff, over_select or available, who takes part depends on the time.")
        return self.sampler.draw(round, self.secrets)

    def step(
        self, state: State, clients: Iterable[str] | Mapping[str, Iterable[Any]] | None = None
    ) -> tuple[State, dict[str, Any]]:
        """One round: the new state, and the training metrics pooled over the clients that count.

        `clients` replaces the drawn cohort: some ids, a federation, or `{id: ready-made batches}`, of
        which an epoch is one pass. A batch is a dict of columns or a pair `(x, y)`.
        """
        self.engine_of(state)
        executor = self.cluster or ThreadExecutor(self.loader, self.workers)
        state = self.generators.charge(state, self.algorithm.aggregator)
        sent: dict[str, int] = {}
        if self.algorithm.client.has_statistics and STATISTICS not in state.server:
            state, sent = exchange(
                state, self.algorithm.client, self.each_client(state), len(self.clients or ())
            )
        sample, clock, times = self._sample(state, clients)
        if ledger := self._row_ledger(state):
            for each in sample.present:
                ledger.check(each.client_id, 1)
        kept = {key: state.server[key] for key in (_CLOCK, _ROWS) if key in state.server} | clock
        state, metrics, spending = run_round(
            replace(state, server=_of_rule(state)),
            self.algorithm,
            sample,
            executor,
            self.secrets,
            PrivateTraining.of(self.privacy, self.seed, self.secrets) if self.privacy else None,
        )
        metrics |= {key: metrics[key] + size for key, size in sent.items()} | times
        if ledger:
            kept[_ROWS] = ledger.add_round(spending)
            metrics |= {f"row_{key}": value for key, value in ledger.total().items()}
            metrics["row_noise_multiplier"] = min(
                (each.noise for each in spending.values()), default=math.nan
            )
        state = replace(state, server=state.server | kept) if kept else state
        return state, metrics | self.generators.metrics()

    def _sample(self, state: State, given: Any) -> tuple[Sample, Nest, dict[str, Any]]:
        """The round's clients; and with a clock, its next state and its metrics."""
        engine, clock, times = self.binding.engine, {}, dict[str, Any]()
        if self.timing:
            traffic = self.timing.traffic(replace(state, server=_of_rule(state)), self.loader)
            sample, clock[_CLOCK], times = self.timing.next(
                state, state.server.get(_CLOCK, {}), engine, traffic, self.secrets, given
            )
        else:
            sample = self.sampler.sample(state.round, self.secrets, given)
        if given is not None:
            self.algorithm.check(sample.cohort, self.algorithm.shared(state.weights, engine.parameters))
        return sample, clock, times

    def _row_ledger(self, state: State) -> RowLedger | None:
        return RowLedger(self.privacy, state.server.get(_ROWS, {}), state.round) if self.privacy else None

    def each_client(self, state: State) -> Iterator[Client]:
        """Every client that has rows, outside any round, with the state's weights as its broadcast.

        Nothing augments their rows, and none drops out.
        """
        self.engine_of(state)
        if self.clients is None:
            raise SettingError("This method reads all clients' rows, but the simulation has no clients.")
        if self.privacy is not None:
            raise refusal_of_reading("what this reads from all clients' rows")
        schedules = Schedules(32, None, None, 1.0, True, True, False)
        loader = Loader(self.binding, Pipeline.of(self.model, (), self.seed), schedules, self.seed)
        extras = self.algorithm.client_optimizer.extras(state.round)
        assignment = Assignment(state.round, {"weights": state.weights}, extras)
        for data in loader.read(self.sampler.everyone(state.round), state.round, {}):
            if data.examples:
                yield LocalClient(data, self.algorithm, assignment, state.memory.get(data.client_id, {}))

    def fine_tune(
        self,
        state: State,
        client_id: str,
        examples: Examples,
        epochs: int | None = None,
        steps: int | None = None,
    ) -> Tree:
        """The client's own weights after it trains on `examples`, by default as long as in a round."""
        rows = as_examples(examples, f"client {quoted(client_id)}")
        schedule = self.loader.schedules.of(client_id).lasting(epochs, steps)
        self.loader.meet(client_id, rows)
        self.engine_of(state)
        weights = self.algorithm.weights_for(state.weights, state.memory.get(client_id, {}))
        data = self.loader.of_rows(client_id, rows, state.round, schedule)
        return weights | train_alone(data, weights, self.algorithm)

    def with_secrets(self, secrets: Secrets | None) -> Self:
        """This simulation, drawing from other secrets. The two share their engine."""
        twin = copy(self)
        twin.secrets = secrets
        return twin

    def renewed(self) -> Self:
        """This simulation with a secret for the noise of one run, which that run's folder can keep."""
        if self.secrets is None or not self.needs_secrets:
            return self
        return self.with_secrets(replace(self.secrets, noise=fresh()))

    def check_budget(self, state: State, rounds: int) -> None:
        """Refuse to go on until `rounds` are done, if that would spend more privacy than was allowed."""
        usual, state = self.sampler.usual, self.generators.charge(state, self.algorithm.aggregator)
        check_budget(self.algorithm.aggregator, state.aggregator, usual, state.round, rounds - state.round)
        if (ledger := self._row_ledger(state)) and self.privacy and self.privacy.epsilon is not None:
            parts = Counter[str]()
            for round in range(state.round, rounds):
                # Who comes when follows from the settings, so it can be played through with no training.
                sample, clock, _ = self._sample(replace(state, round=round), None)
                state = replace(state, server=state.server | clock)
                parts.update(each.client_id for each in sample.present)
            for client_id, count in parts.most_common():
                ledger.check(client_id, count)

    def engine_of(self, state: State) -> Engine:
        """The model's engine, once it is sure that the state is this model's."""
        _expect("state", state, State, "sim.init() or run.state")
        engine = self._engine()
        check_weights(state.weights, engine.initial_weights)
        return engine

    def _engine(self) -> Engine:
        if self.clients is not None and self.loader.first is None:
            # The first cohort is read in any case. A secret one would make the checks differ from run to run.
            for client_id in chain(self.sampler.draw(0), self.clients):
                self.loader.meet(client_id, self.clients.peek(client_id))
                if self.loader.first is not None:
                    break
            else:
                raise DataError("Every client is empty, so there is nothing to train on.")
        return self.binding.engine


def _of_rule(state: State) -> Nest:
    """A server rule sees only its own state."""
    return {key: value for key, value in state.server.items() if key not in (_CLOCK, _ROWS)}


def _expect(name: str, value: object, kind: Any, example: str) -> None:
    if not isinstance(value, kind):
        raise SettingError(f"{name} cannot be a {type(value).__name__}. Pass what {example} gives.")
