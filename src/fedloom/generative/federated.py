"""A GAN or a VAE as an `Algorithm`, on a pool or over the clients.

A run's manifest stores the names of the rules, their fields and the objectives, so those have to stay.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from fedloom import seeds
from fedloom.aggregate import Aggregator, Channel, DifferentialPrivacy, Mean, Reply
from fedloom.aggregate.function import as_aggregator
from fedloom.aggregate.privacy import noise_in
from fedloom.aggregate.wrapper import inmost_state
from fedloom.algorithms import Algorithm, Client, ClientRule, ServerRule, Turnout
from fedloom.algorithms.averaging import AnyAggregator
from fedloom.algorithms.layers import is_count
from fedloom.data.examples import Array, Examples
from fedloom.data.federation import Federation
from fedloom.engines.model import Model
from fedloom.errors import ModelError, SettingError, quoted
from fedloom.generative.generator import population_of
from fedloom.generative.networks import Design, one_hot
from fedloom.generative.rows import ClientRows
from fedloom.generative.scaling import Scaling
from fedloom.optim import SGD, Optimizer
from fedloom.runs.history import Run
from fedloom.simulation import Simulation
from fedloom.training.state import State
from fedloom.trees import Nest, Tree, count_bytes, each

_BATCH_SIZE, _CLIENT_BATCH_SIZE = 64, 16
# More steps in a round are faster, but leave the running average too few points.
_POOL_STEPS = 10
# Every gradient is longer than this. The server's Adam takes steps of its own size, so only directions count.
_CLIP_NORM = 0.01


@dataclass(frozen=True)
class Method:
    """What tells a GAN from a VAE. A batch has real rows "x", one-hot labels "y", and normal "noise"."""

    design: Design
    maker: str
    """The part that is kept."""
    optimizer: Optimizer
    objective: Callable[..., Any]
    """Of both parts, on a pool."""
    client_objective: Callable[..., Any]
    client_parts: tuple[str, ...]
    server_objective: Callable[..., Any] | None = None
    """Of the maker, if the clients do not train it. It needs no real rows."""
    jitter: float = 0.0
    """If not 0, a batch also has "jitter": uniform noise in the rows' shape that reaches this far."""

    def batch(self, classes: Array, rng: np.random.Generator, real: Array | None = None) -> Examples:
        """NumPy draws it, so that every engine gets the same."""
        design, shape = self.design, (len(classes), *self.design.row_shape)
        batch = {"noise": rng.standard_normal((len(classes), design.noise_size), np.float32)}
        batch["y"] = one_hot(classes, design)
        if self.jitter:
            batch["jitter"] = (rng.random(shape, np.float32) - 0.5) * (2 * self.jitter)
        return batch if real is None else batch | {"x": real.reshape(shape)}


@dataclass(frozen=True)
class GeneratorClient(ClientRule):
    """Sends the gradient for one batch of its rows, as in FedSGD. More steps would drift to its own few classes."""

    method: Method
    scaling: Scaling
    private: bool

    def update(self, client: Client, broadcast: Nest, memory: Nest) -> tuple[Reply, Nest]:
        rows, rng, parts = client.rows, client.rng, self.method.client_parts
        chosen = _even_draws(rows["y"], rng)(_CLIENT_BATCH_SIZE)
        batch = self.method.batch(rows["y"][chosen], rng, self.scaling.encode(rows["x"][chosen], rng))
        result = client.train(broadcast["weights"], rows=batch, only=parts, report=not self.private)
        reply = {"update": Channel(_of(result.update, parts), client.weight)}
        buffers = _of(result.buffers, parts)
        if not self.private:
            return reply | {"buffers": Channel(buffers, client.weight)}, memory
        if moved := [name for name, change in buffers.items() if change.any()]:
            raise ModelError(
                f"{quoted(moved[0])} holds statistics of the clients' rows, and cannot be learned under noise. "
                "Use layer or group normalisation in place of batch normalisation."
            )
        return reply, memory


@dataclass(frozen=True, kw_only=True)
class GeneratorServer(ServerRule):
    """Keeps a running average of the maker, which is the result: the last step circles around a better point."""

    maker: str

    def apply(
        self, weights: Tree, state: Nest, channels: dict[str, Tree], turnout: Turnout
    ) -> tuple[Tree, Nest]:
        weights, state = self.step(weights, state, channels, turnout)
        latest, share = _of(weights, (self.maker,)), max(0.01, 10 / (turnout.round + 10))
        average = each(
            lambda new, old: new if is_count(new) else old + share * (new - old),
            latest,
            state.get("average", latest),
        )
        return weights, state | {"average": average}

    step = ServerRule.apply


@dataclass(frozen=True, kw_only=True)
class GanServer(GeneratorServer):
    """Steps the discriminator by the aggregate, and then the generator against that.

    The generator meets the clients only through the aggregate, so it costs no more privacy (Augenstein et al., 2020).
    """

    model: Model
    method: Method
    seed: int

    def step(
        self, weights: Tree, state: Nest, channels: dict[str, Tree], turnout: Turnout
    ) -> tuple[Tree, Nest]:
        weights, state = super().step(weights, state, channels, turnout)
        simulation, start = self._own
        rng = seeds.rng(self.seed, "gan/server", turnout.round)
        # Classes come equally often, so the server needs no counts of them.
        batch = self.method.batch(rng.integers(self.method.design.num_classes, size=_BATCH_SIZE), rng)
        own = replace(
            start, round=turnout.round, weights=weights, server=state.get("generator", start.server)
        )
        own, _ = simulation.step(own, {"server": [batch]})
        return own.weights, state | {"generator": own.server}

    @cached_property
    def _own(self) -> tuple[Simulation, State]:
        rule = ServerRule(self.optimizer)
        algorithm = Algorithm(SGD(1.0), server=rule, objective=self.method.server_objective)
        simulation = Simulation(
            self.model, None, algorithm, batch_size=_BATCH_SIZE, seed=self.seed, workers=1
        )
        return simulation, simulation.init()


def train_on_pool(
    net: Any, method: Method, rows: Array, classes: Array, steps: int, seed: int, advance: Callable[[], Any]
) -> State:
    """The pool is the one client, and takes many steps in a round, since a round for each would be slower."""
    algorithm = Algorithm(
        method.optimizer, server=GeneratorServer(maker=method.maker), objective=method.objective
    )
    simulation = Simulation(_model(net), None, algorithm, batch_size=_BATCH_SIZE, seed=seed, workers=1)
    state, rng = simulation.init(), seeds.rng(seed, "generator/batches")
    next_rows = _even_draws(classes, rng)
    for done in range(0, steps, _POOL_STEPS):
        draws = [next_rows(_BATCH_SIZE) for _ in range(min(_POOL_STEPS, steps - done))]
        batches = [method.batch(classes[chosen], rng, rows[chosen]) for chosen in draws]
        state, metrics = simulation.step(state, {"pool": batches})
        if metrics["rejected"]:
            raise ModelError(
                f"The networks' weights stopped being finite within {done + len(draws):,} steps."
            )
        for _ in draws:
            advance()
    return state


def simulation(
    net: Any, method: Method, rows: ClientRows, aggregator: Aggregator, seed: int, **settings: Any
) -> Simulation:
    model, server = _model(net), GeneratorServer(method.optimizer, maker=method.maker)
    if method.server_objective:
        server = GanServer(method.optimizer, maker=method.maker, model=model, method=method, seed=seed)
    client = GeneratorClient(method, rows.form.scaling, is_noised(aggregator))
    algorithm = Algorithm(SGD(1.0), client, aggregator, server, "uniform", objective=method.client_objective)
    settings |= {"batch_size": _CLIENT_BATCH_SIZE, "shuffle": False, "seed": seed}
    return Simulation(model, Federation(rows), algorithm, **settings)


def aggregator_for(
    given: AnyAggregator, epsilon: float | None, delta: float | None, noise_seed: int | None, rounds: int
) -> Aggregator:
    if epsilon is None:
        if delta is not None:
            raise SettingError("delta alone gives no privacy. Give epsilon too.")
        return Mean() if given is None else as_aggregator("aggregator", given)
    if given is not None:
        raise SettingError(
            "Give epsilon= or aggregator=. An aggregator can hold a DifferentialPrivacy of its own."
        )
    privacy = DifferentialPrivacy(_CLIP_NORM, epsilon=epsilon, rounds=rounds, noise_seed=noise_seed)
    return privacy if delta is None else replace(privacy, delta=delta)


def is_noised(aggregator: Aggregator) -> bool:
    return aggregator.is_private or bool(noise_in(aggregator))


def record(simulation: Simulation, method: Method, run: Run) -> dict[str, Any]:
    """The fields of a `Generator` that say how it was trained."""
    clients, state, aggregator = simulation.clients, run.state, simulation.algorithm.aggregator
    assert clients is not None
    found: dict[str, Any] = {"trained_on": "clients", "population": population_of(clients)}
    if not (noise_in(aggregator) and aggregator.is_private):
        return found | {key: sum(row[key] for row in run.history) for key in ("bytes_up", "bytes_down")}
    ledger = inmost_state(aggregator, state.aggregator)["ledger"]
    found["releases"] = tuple((chance, noise, int(times)) for chance, noise, times, _ in ledger.tolist())
    # No noise covers how many clients came.
    visits = state.round * (simulation.clients_per_round or len(clients))
    found["bytes_up"] = visits * count_bytes(_of(state.weights, method.client_parts))
    found["bytes_down"] = visits * count_bytes(state.weights)
    return found | {key: run.history[-1][key] for key in ("epsilon", "delta", "guarantee")}


def _model(net: Any) -> Model:
    return Model(net, None, inputs="y", target=None)


def _of(weights: Tree, parts: tuple[str, ...]) -> Tree:
    return {name: array for name, array in weights.items() if name.startswith(parts)}


def _even_draws(classes: Array, rng: np.random.Generator) -> Callable[[int], Array]:
    """A function that draws so many row numbers. Each class that occurs is as likely as any other."""
    by_class = np.argsort(classes, kind="stable")
    _, starts, sizes = np.unique(classes[by_class], return_index=True, return_counts=True)

    def rows(count: int) -> Array:
        wanted = rng.integers(len(sizes), size=count)
        return np.asarray(by_class[starts[wanted] + rng.integers(sizes[wanted])])

    return rows
