"""Probes of what a program does: its schedules, its model on some recorded rows, its batches and its algorithm.

fedloom's own parts do only what their settings say, so most are taken only where other code has a part.
"""

from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain, islice, zip_longest
from typing import Any, TypeAlias, TypeVar

import numpy as np

from fedloom.aggregate import Aggregator, DifferentialPrivacy, Watch
from fedloom.aggregate.wrapper import Wrapper
from fedloom.algorithms import Algorithm
from fedloom.augment.pipeline import Pipeline
from fedloom.data import examples
from fedloom.data.examples import Examples, concatenate, count_rows, real_rows, take
from fedloom.engines.feed import preprocessed
from fedloom.errors import quoted
from fedloom.evaluation import pooled
from fedloom.optim import SGD
from fedloom.readers.memory import from_clients
from fedloom.runs.fingerprints import digest, spread
from fedloom.runs.program import Probe, Program, Readings, Variation, noise
from fedloom.runs.settings import describe, has_foreign_code, may_have_objective
from fedloom.secret import Secrets
from fedloom.training.client import train_alone
from fedloom.training.conditions import Visit
from fedloom.training.memory import Memory
from fedloom.training.schedule import ONE_STEP, Schedules
from fedloom.training.state import State
from fedloom.training.trainer import Trainer
from fedloom.trees import Tree

T = TypeVar("T")
Visits: TypeAlias = list[tuple[int, str, Visit, Examples]]
"""Each one's round, client, conditions and rows."""

_BY_CLIENT = ("batch_size", "epochs", "steps", "rate_scale")
_CLIENTS, _ROWS, _BATCH_ROWS = 32, 256, 32
"""The recorded rows."""
_COHORT, _TRAININGS, _RATE_SCALES = 64, 128, (1.0, 30.0, 0.03, 5.0, 0.2)
"""The short rounds."""
_VISITS, _AUGMENTED_ROWS, _ROWS_A_VISIT, _EPOCHS, _RESULTS = 512, 8192, (32, 256), 5, 16
"""The augmented batches."""


class Probes:
    """`settings` are as in the manifest. Recorded rows come from the `read` clients that have a fingerprint.

    Attributes:
        unprobed: The settings that a call would change for good.
    """

    def __init__(self, trainer: Trainer, settings: dict[str, Any], read: int) -> None:
        assert trainer.clients is not None and trainer.loader.first is not None
        self._trainer, self.clients, self._settings, self._read = trainer, trainer.clients, settings, read
        self._model, self._loader, self._first = trainer.model, trainer.loader, trainer.loader.first
        self._parameters, self._steps = trainer.binding.engine.parameters, trainer.settings()["augment"]
        self._algorithm = copy(trainer.algorithm)
        vars(self._algorithm)["aggregator"] = _unobserved(self._algorithm.aggregator)
        self._may_have_objective = may_have_objective(trainer.algorithm)
        self.program = Program([trainer.model, self._algorithm, *trainer.settings().values()])
        parts = trainer.settings() | {"algorithm": self._algorithm} if self.program.has_iterator else {}
        self.unprobed = {name for name, part in parts.items() if Program([part]).has_iterator}

    def of_schedules(self, rounds: range) -> Iterator[Probe]:
        """Each is read at every round."""
        if has_foreign_code(describe(self._algorithm)) and "algorithm" not in self.unprobed:
            yield Probe("the learning rates", "", partial(self._rates, rounds))
        parts = [self._settings.get(name) for name in ("conditions", *_BY_CLIENT)]
        limits = [limit for each in self._loader.pipeline.steps for limit in each.limits]
        has_tests = any(callable(rule) for limit in limits for rule in (limit.clients, limit.rounds))
        # Even a built-in sampler may go by the sizes of clients that have no digest.
        is_wanted = has_tests or has_foreign_code(parts) or "sampler" in self._settings
        if is_wanted and self.unprobed <= {"algorithm"}:
            yield Probe("the schedule", "", partial(self._schedule, rounds))

    def of_model(self, weights: Tree) -> Iterator[Probe]:
        if self._model.preprocess is not None:
            yield Probe("preprocess", self._inputs, self._preprocess)
        if self._model.heads:
            yield Probe(
                "the network and loss", self._inputs, partial(self._network, weights), uses_engine=True
            )
        if has_foreign_code(self._settings["model"].get("metrics")):
            yield Probe("the metrics", self._inputs, partial(self._metrics, weights), uses_engine=True)

    def of_rounds(self, rounds: range, start: Tree | None) -> Iterator[Probe]:
        """The costly ones. `start` has the weights that the run began from, if they are known."""
        settings, algorithm = self._settings, self._algorithm
        parts = [settings.get("augment"), settings.get("conditions"), settings["model"].get("preprocess")]
        if rounds and has_foreign_code(parts) and self.unprobed <= {"algorithm", "sampler"}:
            visits = self._visits(rounds)
            inputs = digest([start is None, [(round, who, rows) for round, who, _, rows in visits]])
            yield Probe("the augmented batches", inputs, partial(self._batches, visits, start))

        # With no loss, only a round shows what the network does.
        is_wanted = has_foreign_code(describe(algorithm), ignored="learning_rate") or not self._model.heads
        if is_wanted and start is not None and self.unprobed <= {"augment", "sampler"}:
            cohorts = self._cohorts(rounds)
            inputs, train = digest([self._inputs, cohorts]), partial(self._short_rounds, cohorts, start)
            yield Probe("the algorithm", inputs, partial(train, ()), uses_engine=True)
            # An objective may read the columns and rows that only augmentation adds.
            if self._may_have_objective and self._steps and "augment" not in self.unprobed:
                yield Probe(
                    "the algorithm on augmented rows", inputs, partial(train, self._steps), uses_engine=True
                )

    def present(self, round: int, seed: int = 0) -> dict[str, Visit]:
        """The clients that take part. Where cohorts are secret, these are the ones that the seed would draw."""
        if self.unprobed & {"sampler", "conditions"}:
            return dict.fromkeys(self.clients.client_ids[:_COHORT], Visit())
        sample = self._trainer.sampler.sample(round, Secrets(self._trainer.seed + seed))
        return {who: visit for _, who, visit, _ in sample.present}

    def _rates(self, rounds: range, _: Variation) -> Readings:
        for round in rounds:
            yield f"the clients' in round {round}", self._algorithm.client_optimizer.extras(round)
            yield f"the server's in round {round}", self._algorithm.server.optimizer.extras(round)

    def _schedule(self, rounds: range, variation: Variation) -> Readings:
        for round in rounds:
            present = self.present(round, variation.seed)
            amounts = map(self._loader.schedules.of, present)
            facts = {
                "the sampler's or the conditions' choice of clients": list(present),
                "what the conditions do": [(v.share, v.scale, v.relabel is None) for v in present.values()],
                "batch_size, epochs, steps or rate_scale": [
                    [getattr(a, k) for k in _BY_CLIENT] for a in amounts
                ],
                "which steps of augment run": [self._steps_for(who, round) for who in present],
            }
            yield from ((f"{what} in round {round}", repr(fact)) for what, fact in facts.items())

    def _steps_for(self, client_id: str, round: int) -> tuple[bool, ...]:
        return tuple(each.runs(client_id, round) for each in self._loader.pipeline.steps)

    def _preprocess(self, _: Variation) -> Readings:
        made = preprocessed(self._model, examples.copy(self._rows), "The recorded rows")
        yield from ((f"the column {quoted(name)}", made[name]) for name in sorted(made))

    def _network(self, weights: Tree, variation: Variation) -> Readings:
        twin = self._twin(variation, Algorithm(SGD(1.0)))
        state, rows = self._state(twin, weights, variation), take(self._rows, slice(self._batch_size()))
        yield "the network's outputs for recorded rows", pooled.predict(twin, state, rows)
        yield "the loss on recorded rows", pooled.evaluate(twin, state, self._rows)["loss"]
        data = twin.loader.of_rows(self.clients.client_ids[0], rows, 0, ONE_STEP)
        changes = self._changes(state.weights, train_alone(data, state.weights, twin.algorithm))
        yield "their gradient", [changes.pop(name) for name in self._parameters]
        yield "the buffers after a step", changes

    def _metrics(self, weights: Tree, variation: Variation) -> Readings:
        twin = self._twin(variation, Algorithm(SGD(1.0)))
        metrics = pooled.evaluate(twin, self._state(twin, weights, variation), self._rows)
        yield "their names", list(metrics)
        yield from ((f"{quoted(name)} on recorded rows", value) for name, value in metrics.items())

    def _visits(self, rounds: range) -> Visits:
        """As many as are cheap: spread over the sets of steps that run, the clients and the rounds."""

        def shuffled(round: int) -> list[tuple[int, str, Visit]]:
            present = list(self.present(round).items())
            order = np.random.RandomState(round % 2**32).permutation(len(present))
            return [(round, *present[index]) for index in map(int, order[:_VISITS])]

        by_steps: dict[tuple[bool, ...], list[tuple[int, str, Visit]]] = {}
        with self.program.undisturbed():
            every = list(_in_turn(shuffled(rounds[-1 - at]) for at in islice(spread(len(rounds)), _VISITS)))
            firsts = {who: round for round, who, _ in reversed(every)}
            for round, who, visit in sorted(every, key=lambda each: firsts[each[1]] != each[0]):
                by_steps.setdefault(self._steps_for(who, round), []).append((round, who, visit))
        visits, room = Visits(), _AUGMENTED_ROWS
        share = int(np.clip(room // max(len(every), 1), *_ROWS_A_VISIT))
        # Clients are read outside `undisturbed`, since a loader may draw them at random and keep them.
        for round, who, visit in islice(_in_turn(by_steps.values()), _VISITS):
            visits.append((round, who, visit, rows := _thinned(self.clients.peek(who), share)))
            if (room := room - count_rows(rows)) <= 0:
                break
        return sorted(visits, key=lambda visit: visit[:2])

    def _batches(self, visits: Visits, start: Tree | None, variation: Variation) -> Readings:
        """With the run's own random streams, so a step that seldom acts does so just where it did."""
        algorithm = Algorithm(SGD(1.0)) if "algorithm" in self.unprobed else self._algorithm
        twin, size = self._twin(variation, algorithm, self._steps), -(-len(visits) // _RESULTS) or 1
        loader, all_columns = twin.loader, self._may_have_objective
        if start is not None:
            state = self._state(twin, start, Variation())
            loader.pipeline = loader.pipeline.under(algorithm.server.broadcast(state.weights, state.server))
        for group in (visits[at : at + size] for at in range(0, len(visits), size)):
            feeds = []
            for round, who, visit, rows in group:
                schedule, count = loader.schedules.of(who), count_rows(rows)
                most = _EPOCHS * -(-count // (schedule.batch_size or count or 1))
                schedule = schedule.lasting(None, max(1, min(len(schedule.lengths(count, count)), most)))
                data = loader.of_rows(who, rows, round, schedule, visit)
                for block in data.batches(all_columns=all_columns).blocks if len(data.lengths) else ():
                    feeds.append([column[block.order] for column in block.rows.columns()])
            (first, who, *_), last = group[0], group[-1][0]
            whose = f"those of client {quoted(who)}" if len(group) == 1 else "those"
            where = f"{whose} in round {first}" if first == last else f"those in rounds {first} to {last}"
            yield from ((where, column) for column in zip_longest(*feeds))

    def _cohorts(self, rounds: range) -> list[tuple[int, list[str]]]:
        cohorts, room = [], _TRAININGS
        with self.program.undisturbed():
            for round in (rounds[-1 - at] for at in spread(len(rounds))):
                if ids := list(self.present(round))[:_COHORT]:
                    cohorts.append((round, ids))
                if (room := room - max(len(ids), 4)) <= 0:
                    break
        # The last comes twice, so that some clients come back to what they keep.
        return sorted(cohorts + cohorts[:1])

    def _short_rounds(
        self, cohorts: list[tuple[int, list[str]]], start: Tree, steps: Sequence[Any], variation: Variation
    ) -> Readings:
        """Their updates are of many sizes, to meet whatever bound a rule may have."""
        algorithm, size, count = self._algorithm, self._batch_size(), count_rows(self._rows)
        twin = self._twin(variation, algorithm, steps)
        state = self._state(twin, start, variation)
        weights = state.weights
        scores = [metric.name for head in self._model.heads for metric in head.metrics]
        yield "its state before the first round", [state.server, state.aggregator]
        for round, ids in cohorts:
            scales = {who: _RATE_SCALES[(round + at) % len(_RATE_SCALES)] for at, who in enumerate(ids)}
            rows = {
                who: take(self._rows, (at * size + np.arange(size * (2 + at % 2))) % count)
                for at, who in enumerate(ids)
            }
            twin.loader.schedules = Schedules(size, None, None, scales, True, True, algorithm.full_batch)
            state, metrics = twin.step(replace(state, round=round, weights=weights), from_clients(rows))
            memory = state.memory.get(ids[-1], {})
            if "objective" in metrics:
                yield f"the objective in round {round}", metrics["objective"]
            yield f"the server's weights after round {round}", self._changes(weights, state.weights)
            own = algorithm.weights_for(state.weights, memory)
            yield f"a client's own weights after round {round}", self._changes(weights, own)
            yield f"a client's memory after round {round}", memory
            reported = {key: value for key, value in metrics.items() if not any(s in key for s in scores)}
            yield f"what it reports of round {round}", reported

    @cached_property
    def _rows(self) -> Examples:
        """From all over the population, in no order."""
        ids = [
            self.clients.client_ids[at] for at in islice(spread(len(self.clients)), min(self._read, _CLIENTS))
        ]
        parts = [_thinned(real_rows(self.clients.peek(who)), _ROWS // len(ids)) for who in ids]
        rows = concatenate([part for part in parts if count_rows(part)] or [self._first[1]])
        return take(rows, np.fromiter(spread(count_rows(rows)), int))

    @cached_property
    def _inputs(self) -> str:
        return digest(self._rows)

    def _batch_size(self) -> int:
        return min(
            self._loader.schedules.of(self.clients.client_ids[0]).batch_size or _BATCH_ROWS, _BATCH_ROWS
        )

    def _twin(self, variation: Variation, algorithm: Algorithm, steps: Sequence[Any] = ()) -> Trainer:
        """The trainer's engine with other parts, in this process and with no secrets."""
        twin = self._trainer.with_secrets(None)
        twin.algorithm, twin.workers, twin.cluster, twin.sampler = algorithm, 1, None, copy(twin.sampler)
        twin.privacy = twin.timing = None
        twin.seed = twin.sampler.seed = seed = twin.seed + variation.seed
        pipeline = Pipeline.of(twin.model, steps, seed)
        twin.loader = replace(self._loader, pipeline=pipeline, seed=seed, first=None, watch=None)
        twin.loader.meet(*self._first)
        return twin

    def _state(self, twin: Trainer, weights: Tree, variation: Variation) -> State:
        """With noise on the weights, which hide edits where they are zero, or have switched a unit off."""
        weights, algorithm = dict(weights), twin.algorithm
        for number, name in enumerate(name for name in self._parameters if weights[name].size):
            array = _as_floats(weights[name])
            size = max(0.3 * float(np.sqrt(np.mean(array**2, dtype=np.float64))), 0.1 / array.size**0.25)
            array = array + size * noise(array.shape, number)
            if variation.rounding:
                array = array * (1 + variation.rounding * noise(array.shape, number + 99))
            weights[name] = np.asarray(array, weights[name].dtype)
        server = algorithm.server.init(algorithm.shared(weights, self._parameters))
        return State(0, weights, server, algorithm.aggregator.init(), Memory())

    def _changes(self, start: Tree, end: Tree) -> Tree:
        """Of the parameters, and of the buffers that moved."""
        moved = (
            name for name in end if name in self._parameters or not np.array_equal(start[name], end[name])
        )
        return {name: _as_floats(start[name]) - _as_floats(end[name]) for name in moved}


def _unobserved(aggregator: Aggregator) -> Aggregator:
    """With no hook that would see a probe as a round, no noise, and no budget to spend."""
    if type(aggregator) is Watch:
        return _unobserved(aggregator.inner)
    bare = copy(aggregator)
    if isinstance(aggregator, DifferentialPrivacy):
        vars(bare).update(noise_multiplier=0.0, epsilon=None, rounds=None, delta=None)
    elif isinstance(aggregator, Wrapper) and (inner := _unobserved(aggregator.inner)) is not aggregator.inner:
        vars(bare)["inner"] = inner
    else:
        return aggregator
    return bare


def _thinned(rows: Examples, count: int) -> Examples:
    """At most `count` rows, evenly spaced."""
    total = count_rows(rows)
    return rows if total <= count else take(rows, np.arange(count) * total // count)


def _in_turn(lists: Iterable[Sequence[T]]) -> Iterator[T]:
    """The first of each, then the second of each, and so on."""
    return (item for item in chain.from_iterable(zip_longest(*lists)) if item is not None)


def _as_floats(array: Any) -> Any:
    return np.asarray(array, np.promote_types(array.dtype, np.float32))
