"""One client in one round: what a client rule can have it do."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, is_dataclass
from functools import cached_property, lru_cache, partial
from types import FunctionType, MethodType
from typing import Any, NamedTuple, TypeVar

import numpy as np

from fedloom import ops, seeds
from fedloom.aggregate import Reply
from fedloom.algorithms import Algorithm, Client, ClientResult, ClientStart
from fedloom.algorithms.layers import Layers, matching
from fedloom.data.examples import SYNTHETIC, Array, Examples, concatenate, count_rows, real_rows
from fedloom.engines.balance import class_counts, locally_balanced
from fedloom.engines.engine import Batches, Change, Job
from fedloom.engines.feed import naming
from fedloom.engines.private import Noising, train_privately
from fedloom.engines.tally import Tally, measure
from fedloom.errors import DataError, FedloomError, ModelError, SettingError, name_of
from fedloom.optim import Optimizer
from fedloom.optim.optimizer import LOCAL_STEPS, check_optimizer
from fedloom.optim.wrappers import Restricted
from fedloom.privacy.dpsgd import Spending
from fedloom.training.batches import ClientData, Loader
from fedloom.training.conditions import Visit
from fedloom.training.outputs import ClientMetrics
from fedloom.training.private import PrivateTraining, refusal_of_reading
from fedloom.training.reporting import Reporting
from fedloom.training.schedule import ONE_STEP
from fedloom.training.state import as_weights, protected
from fedloom.trees import Nest, Tree, each, zeros_like

T = TypeVar("T")


class Assignment(NamedTuple):
    """What all the clients of a round are told."""

    round: int
    broadcast: Nest
    extras: Nest
    """For the client optimizer."""
    private: PrivateTraining | None = None
    discount: float = 1.0
    """For an update that is stale."""
    drift: Tree | None = None
    """How the server's buffers have changed since these weights were sent."""


class DivergedError(FedloomError):
    """A client's training did not stay finite. The round rejects that client, and goes on."""


@dataclass(frozen=True)
class ClientJob(Job):
    client: "LocalClient"
    steps: int
    noising: Noising | None = None


class LocalClient(Client):
    """`train` is `job`, the engine's steps, and `result`. For a group, the executor calls those itself."""

    def __init__(self, data: ClientData, algorithm: Algorithm, assignment: Assignment, memory: Nest) -> None:
        self.id, self.round, self.broadcast = data.client_id, assignment.round, assignment.broadcast
        self.memory, self.aggregator_memory = memory.get("client", {}), memory.get("aggregator", {})
        self.weight = algorithm.weight(data.examples, data.lengths)
        self.data, self.metrics, self.latest = data, ClientMetrics(), None
        self._algorithm, self._extras, self._engine = algorithm, assignment.extras, data.loader.binding.engine
        self._private, self.discount, self.drift = assignment.private, assignment.discount, assignment.drift
        self._plan = self._private.plan(data) if self._private else None

    @property
    def spending(self) -> Spending | None:
        """Under DP-SGD, the steps that it has taken."""
        return self._plan._replace(steps=self.metrics.steps) if self._plan else None

    @cached_property
    def rows(self) -> Examples:
        self._may_read("client.rows")
        return concatenate([real_rows(piece) for piece in self.data.pieces])

    @cached_property
    def rng(self) -> np.random.Generator:
        return seeds.rng(self.data.loader.seed, "client rule", self.round, self.id)

    def train(
        self,
        weights: Tree,
        extras: Nest | None = None,
        *,
        objective: Callable[..., Any] | None = None,
        optimizer: Optimizer | None = None,
        only: Layers | None = None,
        frozen: Layers = (),
        rows: Mapping[str, Any] | None = None,
        epochs: int | None = None,
        steps: int | None = None,
        report: bool = True,
    ) -> ClientResult:
        own_extras = None
        if optimizer is None:
            optimizer = self._algorithm.client_optimizer
        else:
            check_optimizer("optimizer", optimizer)
            own_extras = optimizer.extras(self.round)
        if only is not None or frozen:
            names = tuple(self._engine.initial_weights)
            moving = (set(names) if only is None else matching(names, only)) - matching(names, frozen)
            optimizer = Restricted(
                optimizer, tuple(name for name in self._engine.parameters if name in moving)
            )
        if rows is not None:
            self._may_read("a training on rows that the method gives")
        data = self.data.varied(rows, epochs, steps)
        job = self.job(self._whole(weights), extras or {}, _interned(objective), own_extras, data, report)
        result = self.result(job, self._change(job, _interned(optimizer)))
        if report or not self.metrics.measures:
            self.latest = result
        return result

    def job(
        self,
        weights: Tree,
        extras: Nest,
        objective: Callable[..., Any] | None = None,
        optimizer_extras: Nest | None = None,
        data: ClientData | None = None,
        report: bool = True,
    ) -> ClientJob:
        """What the engine needs for one training."""
        data, metrics, given = data or self.data, self.metrics, optimizer_extras or self._extras
        objective = objective or self._algorithm.objective
        if objective is None and not self._engine.model.heads:
            raise SettingError("The model has no loss, so the algorithm needs an objective=.")
        extras = given | {"learning_rate": given["learning_rate"] * data.schedule.rate_scale} | extras
        # Each training in a round has batches and dropout of its own.
        seed = seeds.integer(data.loader.seed, data.stream("dropout", metrics.steps), self.round, self.id)
        if self._private and self._plan:
            local, noising = self._private.batches(
                data, self._plan, metrics.steps, all_columns=objective is not None
            )
        else:
            local, noising = data.batches(metrics.steps, all_columns=objective is not None), None
        if LOCAL_STEPS in given:
            extras[LOCAL_STEPS] = float(local.steps)
        metrics.steps += local.steps
        metrics.processed += local.processed
        metrics.synthetic += local.synthetic
        record = partial(metrics.record, self._engine) if report else lambda *_: None
        blocks = self._balanced(local.blocks)
        job = ClientJob(
            self.id, weights, extras, seed, blocks, record, self, local.steps, noising,
            weight=self.weight, objective=objective, round=self.round,
        )  # fmt: skip
        if noising:
            with naming(data.where), data.loader.lock:
                data.loader.binding.check_rows_apart(job, data.where, data.pieces[0])
        if objective is not None and data.uneven:
            with naming(data.where):
                data.loader.binding.check_objective(job, data.uneven)
        return job

    def result(self, job: ClientJob, change: Change) -> ClientResult:
        start = ClientStart(job.weights, job.extras)
        return ClientResult(*change, self.weight, job.steps, self.broadcast, self.memory, start)

    def loss(self, weights: Tree) -> float:
        self._may_read("a client's loss")
        engine, weights, tally = self._with_loss(), self._whole(weights), Tally(self._engine)
        for rows, labels in self.data.real_batches():
            lengths = np.array([len(rows.inputs[0])])
            tally.add(
                measure(engine, labels, slice(None), lengths, engine.evaluate(weights, rows, self._seed()))
            )
        return float(tally.result()["loss"])

    def gradient(self, weights: Tree) -> Tree:
        self._may_read("a client's whole gradient")
        engine, weights = self._with_loss(), self._whole(weights)
        total: Tree = {name: np.zeros_like(weights[name], engine.float_type) for name in engine.parameters}
        for rows, *_ in self._balanced(Batches.of(rows) for rows, _ in self.data.real_batches(training=True)):
            found = engine.apply(_gradient, weights, rows, self._seed())
            share = len(rows.inputs[0]) / (self.data.examples - self.data.dropped)
            total = each(lambda old, new, share=share: old + share * new, total, found)
        return total

    def apply(
        self, function: Callable[..., Any], weights: Tree, *, rows: Mapping[str, Any] | None = None
    ) -> Any:
        self._may_read("what client.apply finds in the rows")
        weights, parts = self._whole(weights), []
        for feed, _ in self.data.varied(rows, None, None).real_batches(all_columns=True):
            parts.append(found := self._engine.apply(_interned(function), weights, feed, self._seed()))
            arrays = (
                found.values() if isinstance(found, dict) else found if isinstance(found, tuple) else [found]
            )
            if any(np.shape(array)[:1] != feed.inputs[0].shape[:1] for array in arrays):
                raise ModelError(
                    f"client.apply: {name_of(function)} must return an array with an entry for each row of the "
                    "batch, or a tuple or dict of such arrays. Sum or average them afterwards."
                )
        if not parts:
            raise DataError(f"client.apply: {self.data.where} has no real rows.")
        try:
            if isinstance(parts[0], tuple):
                return tuple(map(np.concatenate, zip(*parts, strict=True)))
            return concatenate(parts) if isinstance(parts[0], dict) else np.concatenate(parts)
        except ValueError as error:
            raise ModelError(
                f"client.apply: {name_of(function)} gave rows of different shapes, as a value for each position of "
                "uneven sequences does. It needs one shape for all rows, such as features that are pooled."
            ) from error

    def class_counts(self) -> Array:
        self._may_read("a client's class counts")
        engine = self._with_loss()
        counts = [class_counts(engine, Batches.of(rows)) for rows, _ in self.data.real_batches(added=True)]
        return np.asarray(np.sum(counts, 0), engine.float_type)

    @property
    def head(self) -> tuple[str, ...]:
        return self._engine.head_weights()

    def _may_read(self, what: str) -> None:
        if self._private:
            raise refusal_of_reading(f"{what}, which this method needs")

    def _change(self, job: ClientJob, optimizer: Optimizer) -> Change:
        engine = self._engine
        end = (
            train_privately(engine, job, optimizer, job.noising)
            if job.noising
            else engine.train_client(job, optimizer)
        )
        change = engine.change(job, end)
        if not change.is_finite():
            raise DivergedError("The training did not stay finite. Lower the learning rate.")
        return change

    def _balanced(self, blocks: Iterable[Batches]) -> Iterable[Batches]:
        if self._engine.model.class_weight != "local":
            return blocks
        with naming(self.data.where):
            return locally_balanced(self._engine, list(blocks))

    def _whole(self, weights: Tree) -> Tree:
        """Those that are left out are the broadcast's."""
        whole = self.broadcast.get("weights", {}) | dict(weights)
        return as_weights(whole, self._engine.initial_weights, "client rule's dict")

    def _with_loss(self) -> Any:
        if not self._engine.model.heads:
            raise ModelError("The model has no loss or labels. Use client.apply or client.rows.")
        return self._engine

    def _seed(self) -> int:
        return int(self._engine_rng.integers(2**31))

    @cached_property
    def _engine_rng(self) -> np.random.Generator:
        return seeds.rng(self.data.loader.seed, "client's other calls", self.round, self.id)


class _IdleClient(LocalClient):
    """Its trainings change nothing, but have the form of real ones."""

    def _change(self, job: ClientJob, optimizer: Optimizer) -> Change:
        # Only a step tells a buffer from a frozen weight, so one is taken.
        return Change(*map(zeros_like, self._engine.change(job, self._engine.train_client(job, optimizer))))


def blank_reply(loader: Loader, algorithm: Algorithm, assignment: Assignment) -> Reply:
    """A reply of the round's form, all zeros."""
    if loader.first is None:
        raise DataError("The first round has no rows at all. Start with a client that has some.")
    (client_id, rows), pipeline = loader.first, loader.pipeline.under(assignment.broadcast)
    # Adders may need more rows than these, but an objective may need the columns that the steps add.
    marked = rows | {SYNTHETIC: np.zeros(count_rows(rows), bool)} if pipeline.adds else rows
    data = ClientData(loader, pipeline, client_id, assignment.round, ONE_STEP, Visit(), [marked])
    with Reporting(assignment.round):
        reply, _ = algorithm.client.update(
            _IdleClient(data, algorithm, assignment._replace(private=None), {}),
            protected(assignment.broadcast),
            {},
        )
    return {
        name: channel._replace(value=each(np.zeros_like, channel.value)) for name, channel in reply.items()
    }


def train_alone(data: ClientData, weights: Tree, algorithm: Algorithm) -> Tree:
    """The parameters and buffers after a client's steps outside any round, on the model's own loss if it has one."""
    engine, optimizer = data.loader.binding.engine, algorithm.client_optimizer
    if not len(data.lengths):
        return {}
    with data.loader.lock:
        plain = Algorithm(optimizer, objective=None if engine.model.heads else algorithm.objective)
        client = LocalClient(data, plain, Assignment(data.round, {}, optimizer.extras(data.round)), {})
        job = client.job(weights, {}, report=False)
    return engine.train_client(job, optimizer)


def _gradient(net: Any, batch: object, local: object) -> Any:
    return ops.grad(net._plain_loss)(net.weights)


def _interned(value: T) -> T:
    """The first of the values that surely act alike. Engines compile once for each object that they are given."""
    slot = _slot(_identity(value))
    slot.append(value)
    del slot[1:]
    first: T = slot[0]
    return first


@lru_cache(maxsize=256)
def _slot(identity: Hashable) -> list[Any]:
    return []


def _identity(value: Any) -> Hashable:
    kind: Any = type(value)
    if is_dataclass(kind) and value.__dataclass_params__.frozen and hasattr(value, "__dict__"):
        return id(kind), *((name, _identity(field)) for name, field in vars(value).items())
    if isinstance(value, FunctionType) and not (
        value.__closure__ or value.__defaults__ or value.__kwdefaults__
    ):
        return value.__code__, id(value.__globals__)
    if isinstance(value, tuple):
        return id(kind), *map(_identity, value)
    return (id(kind), value) if isinstance(value, str | int | float | MethodType) else id(value)
