"""What a federated run is to be judged against: all rows in one place, and each client by itself."""

import math
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

from fedloom.algorithms import Algorithm
from fedloom.augment.pipeline import Pipeline, schedule
from fedloom.augment.steps import Adder, Step
from fedloom.data.encodings import as_trained
from fedloom.data.examples import Examples, count_rows
from fedloom.data.federation import Federation
from fedloom.engines.tally import Tally
from fedloom.errors import SettingError, whole_number
from fedloom.evaluation.client_table import ClientTable, Printed
from fedloom.evaluation.models import Models, trained_on
from fedloom.evaluation.per_client import classes_held, client_table
from fedloom.optim import Proximal
from fedloom.training.batches import Loader
from fedloom.training.client import train_alone
from fedloom.training.schedule import Schedules
from fedloom.training.state import State
from fedloom.training.trainer import Trainer
from fedloom.trees import Tree

Choose: TypeAlias = Callable[[str | None, Iterator[Tree]], Tree]
"""Picks among a baseline's weights after each round. It is told the client, or None for the central model."""

_SCHEDULED = ("batch_size", "epochs", "steps", "rate_scale", "shuffle")


@dataclass(frozen=True, eq=False, repr=False)
class Baselines(Printed):
    """A run beside its two baselines. The dicts' keys are "federated", "central" and "local"."""

    pooled: dict[str, dict[str, Any]]
    """The loss and metrics over all test rows."""
    clients: dict[str, ClientTable]
    central_state: State
    """The central model, to export or to evaluate further."""
    budget: dict[str, str]
    """How much each one trained, in words."""

    def _grid(self) -> list[list[Any]]:
        names = [name for name, value in self.pooled["central"].items() if isinstance(value, float)]
        return [["model", *names], *([kind, *map(found.get, names)] for kind, found in self.pooled.items())]

    def _note(self) -> str:
        return "".join(f"\n{kind}: {words}" for kind, words in self.budget.items())


def baselines(
    sim: Trainer,
    run: Any,
    test: Federation | Examples,
    *,
    local_rounds: int | None = None,
    start: State | None = None,
    unseen: bool = False,
) -> Baselines:
    """Train a central model and one model a client on the budget that `run` had, and evaluate all three.

    Both start from the run's first weights, and use its client optimizer, rates and transforms. They leave
    out adders, which may bring in other clients' rows, and transforms that are limited to some clients.

    They also leave out the server optimizer, the aggregator, drift correction and conditions. The central model
    trains on as many rows in each round as the run's mean round did.

    Args:
        run: What `sim.run` gave.
        test: A federation, whose clients are each judged on their own rows; or examples, on all of which
            every client is judged.
        local_rounds: The rounds of its usual training that each client does alone. By default, as many as the
            mean client took part in, rounded up.
        start: The state that the run began from, if that was not `sim.init()`.
        unseen: As in `evaluate_clients`.
    """
    trained, budget = trained_baselines(sim, run, ("central", "local"), local_rounds, start)
    assert sim.clients is not None
    test, start = as_trained(test, sim.clients), start or sim.init()
    clients = test if isinstance(test, Federation) else sim.clients
    held = classes_held(sim, clients, [sim.clients]) if unseen else None
    pooled, tables = {}, {}
    for kind, models in {"federated": Models.of(sim, run.state), **trained}.items():
        tables[kind] = client_table(models, clients, test, held, tally := Tally(sim.binding.engine))
        pooled[kind] = tally.result()
    central = State(len(run.history), trained["central"].shared, start.server, start.aggregator, start.memory)
    return Baselines(pooled, tables, central, budget)


def trained_baselines(
    sim: Trainer,
    run: Any,
    kinds: Collection[str],
    local_rounds: int | None = None,
    start: State | None = None,
    choose: Choose | None = None,
) -> tuple[dict[str, Models], dict[str, str]]:
    """Those of "central" and "local" that are asked for, and the budgets in words. Local ones train when used."""
    population = sim.clients
    if population is None:
        raise SettingError("Baselines train on the simulation's clients, and this one has none.")
    if not any(record["steps"] for record in getattr(run, "history", ())):
        raise SettingError(
            "Baselines take their budget from a run that has trained. Pass what sim.run(...) gives."
        )
    rounds, start = [record["round"] - 1 for record in run.history], start or sim.init()
    sim.engine_of(start)
    visits, rows, steps = (
        sum(each[key] for each in run.history) for key in ("clients", "processed", "steps")
    )
    if local_rounds is None:
        local_rounds = math.ceil(visits / len(population))
    local_rounds, pick = whole_number("local_rounds", local_rounds), choose or _last
    usual = sim.settings() | ({"batch_size": None} if sim.algorithm.full_batch else {})
    found, budget = {}, {"federated": f"{len(rounds):,} rounds, with {steps:,} steps on {rows:,} rows in all"}
    if "central" in kinds:
        everything = population.pooled()
        settings = _central_settings(usual, count_rows(everything), rows / len(rounds), rows / steps)
        found["central"] = Models(
            sim, pick(None, _alone(sim, start, settings, rounds)("central", everything))
        )
        budget["central"] = (
            f"{len(rounds):,} rounds of {settings['steps']:,} steps on up to {settings['batch_size']:,} rows"
        )
    if "local" in kinds:
        # Spread over the run, so that they meet its whole schedule of rates.
        spread = [rounds[index * len(rounds) // local_rounds] for index in range(local_rounds)]
        train = _alone(sim, start, usual, spread)
        local = partial(
            trained_on, sim, population, "the simulation", lambda who, own: pick(who, train(who, own))
        )
        found["local"] = Models(sim, start.weights, local)
        budget["local"] = f"{local_rounds:,} round{'s' * (local_rounds != 1)} for each client, by itself"
    return found, budget


def _last(client_id: str | None, weights: Iterator[Tree]) -> Tree:
    return deque(weights, maxlen=1)[0]


def _alone(
    sim: Trainer, start: State, settings: dict[str, Any], rounds: list[int]
) -> Callable[[str, Examples], Iterator[Tree]]:
    """Rounds with no server, on the simulation's own engine and so on its compiled programs."""
    optimizer = sim.algorithm.client_optimizer
    # With no server, there is nothing for FedProx's term to hold a model near.
    optimizer = optimizer.optimizer if isinstance(optimizer, Proximal) else optimizer
    algorithm = Algorithm(optimizer, objective=sim.algorithm.objective)
    schedules = Schedules(**{name: settings[name] for name in _SCHEDULED}, match_steps=True, full_batch=False)
    pipeline = Pipeline.of(sim.model, _transforms(settings["augment"]), sim.seed)
    loader = Loader(sim.binding, pipeline, schedules, sim.seed)

    def train(name: str, rows: Examples) -> Iterator[Tree]:
        loader.meet(name, rows)
        weights, own = start.weights, schedules.of(name)
        for round in rounds:
            weights = weights | train_alone(loader.of_rows(name, rows, round, own), weights, algorithm)
            yield weights

    return train


def _central_settings(
    settings: dict[str, Any], rows: int, rows_a_round: float, rows_a_step: float
) -> dict[str, Any]:
    """A batch size, and the steps that cover as many rows as a round of the run."""
    size = min(
        rows, settings["batch_size"] if isinstance(settings["batch_size"], int) else round(rows_a_step)
    )
    epochs, rest = divmod(rows_a_round, rows)
    steps = int(epochs) * math.ceil(rows / size) + round(rest / size)
    scale = settings["rate_scale"] if isinstance(settings["rate_scale"], int | float) else 1.0
    return settings | {"batch_size": size, "epochs": None, "steps": max(1, steps), "rate_scale": scale}


def _transforms(augment: Any) -> list[Step]:
    given = [augment] if callable(augment) or not isinstance(augment, Iterable) else list(augment)
    return [
        step
        for step, each in zip(given, schedule(given), strict=True)
        if not isinstance(each.step, Adder) and all(limit.clients is None for limit in each.limits)
    ]
