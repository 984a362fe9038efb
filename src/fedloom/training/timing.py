"""Who comes back when: a synchronous round with a deadline, and the clients in flight of an asynchronous one."""

import math
from collections.abc import Callable, Collection, Iterable
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from fedloom import seeds
from fedloom.aggregate import Reply
from fedloom.algorithms import Algorithm, ServerRule
from fedloom.data.examples import count_real_rows
from fedloom.data.federation import Federation
from fedloom.engines.engine import Engine
from fedloom.errors import SettingError, real_number, user_code
from fedloom.secret import Secrets
from fedloom.training.batches import Loader
from fedloom.training.client import blank_reply
from fedloom.training.clock import Clock, Devices
from fedloom.training.cohorts import CohortSampler, Participant, Sample
from fedloom.training.round import assigned
from fedloom.training.sampling import Uniform
from fedloom.training.schedule import Schedules
from fedloom.training.state import State
from fedloom.training.traffic import broadcast_bytes, reply_bytes
from fedloom.trees import Nest, Tree

_TRIES_A_CLIENT = 32
_MOST_WAITS = 10_000


class Timed(NamedTuple):
    sample: Sample
    kept: Nest
    """The clock's next state."""
    metrics: dict[str, Any]


class _Flight(NamedTuple):
    end: float
    """When its update arrives, or when the server knows that none will."""
    round: int
    client_id: str
    arrives: bool


class Timing:
    """A client's time follows from its size and the settings, so it is known before the client trains."""

    def __init__(
        self,
        clock: Clock,
        clients: Federation | None,
        sampler: CohortSampler,
        algorithm: Algorithm,
        schedules: Schedules,
    ) -> None:
        if clients is None:
            raise SettingError("A clock times the simulation's own clients, and this one has none.")
        self._clock, self._clients, self._sampler, self._algorithm = clock, clients, sampler, algorithm
        self._devices, self._schedules = Devices(clock, sampler.seed), schedules
        self._devices.check(clients.client_ids)
        self._blank: Reply = {}
        self._count = sampler.count or len(clients)
        self.changes_draws = bool(algorithm.buffer) or clock.over_select > 1 or not clock.is_always_available
        """Whether who is drawn, or kept, depends on the other clients' times."""
        if self.changes_draws and (algorithm.aggregator.is_private or algorithm.aggregator.needs_equal_votes):
            raise SettingError(
                "Under client-level privacy, whether a client counts may not depend on the others, as it does with "
                "FedBuff, over_select and available. A clock with speeds and a deadline is covered, and so is DPSGD."
            )
        if self.changes_draws and type(sampler.sampler) is not Uniform:
            raise SettingError(
                "FedBuff, over_select and available draw evenly among free clients. Leave out sampler=."
            )
        if algorithm.buffer and (clock.over_select > 1 or algorithm.buffer > len(clients)):
            raise SettingError(
                f"FedBuff takes no over_select, and a buffer of at most the {len(clients):,} clients. "
                "clients_per_round is how many train at once."
            )
        if algorithm.buffer and type(algorithm.server).broadcast is not ServerRule.broadcast:
            raise SettingError("An asynchronous server sends only the weights, and this method's sends more.")

    def traffic(self, state: State, loader: Loader) -> float:
        """The bytes that one client receives and sends, from a reply of the method's form."""
        algorithm, assignment = self._algorithm, assigned(state, self._algorithm)
        self._blank = blank = self._blank or blank_reply(loader, algorithm, assignment)
        shared, channels = (
            algorithm.client.shared(state.weights),
            {name: x.value for name, x in blank.items()},
        )
        down = broadcast_bytes(assignment.broadcast, shared, loader.binding.engine.parameters, channels)
        return down + reply_bytes(blank) * algorithm.aggregator.upload_share(self._sampler.usual)

    def next(
        self,
        state: State,
        kept: Nest,
        engine: Engine,
        traffic: float,
        secrets: Secrets | None,
        given: Iterable[Any] | None,
    ) -> Timed:
        """`traffic` is the bytes that a client receives and sends."""

        def depart(client_id: str, time: float) -> _Flight:
            return self._flight(client_id, state.round, time, traffic)

        if given is not None and (self._algorithm.buffer or hasattr(given, "keys")):
            raise SettingError(
                "With a clock, step takes only ids of the simulation's clients, and under FedBuff none."
            )
        if self._algorithm.buffer:
            return self._buffered(state, kept, depart, engine)
        return self._synchronous(state.round, float(kept.get("time", 0)), secrets, given, depart)

    def _synchronous(
        self,
        round: int,
        time: float,
        secrets: Secrets | None,
        given: Any,
        depart: Callable[[str, float], _Flight],
    ) -> Timed:
        is_drawn_here = given is None and self.changes_draws
        if is_drawn_here:
            rng = seeds.rng(self._sampler.seed, "cohort", round)
            wanted = math.ceil(np.round(self._clock.over_select * self._count, 9))
            while not (given := self._free(wanted, time, (), rng)):
                time = self._waited(time, ())
        sample = self._sampler.sample(round, secrets, given)
        flights = [
            depart(client_id, time)
            for client_id in chain((each.client_id for each in sample.present), sample.dropped or ())
        ]
        arrived = sorted(each for each in flights if each.arrives)
        if is_drawn_here and len(arrived) >= self._count:
            arrived = arrived[: self._count]
            end = arrived[-1].end
        else:
            end = max((each.end for each in flights), default=time)
        ids = {each.client_id for each in arrived}
        present = [each for each in sample.present if each.client_id in ids or not self._rows(each.client_id)]
        late = len(sample.present) - len(present)
        cohort = (
            self._sampler.usual._replace(size=min(self._count, len(flights)))
            if is_drawn_here
            else sample.cohort
        )
        return Timed(
            sample._replace(present=present, cohort=cohort, late=late),
            {"time": end},
            {"time": end, "late": late},
        )

    def _buffered(
        self, state: State, kept: Nest, depart: Callable[[str, float], _Flight], engine: Engine
    ) -> Timed:
        """Until the buffer is full. A client that has had this round's weights is not sent them again."""
        round, size, time = state.round, self._algorithm.buffer or 0, float(kept.get("time", 0))
        flying = [
            _Flight(float(x[0]), int(x[1]), who, bool(x[2])) for who, x in kept.get("flying", {}).items()
        ]
        rng, busy = seeds.rng(self._sampler.seed, "cohort", round), {each.client_id for each in flying}
        arrived, lost = list[_Flight](), list[_Flight]()
        for _ in range(_MOST_WAITS + 2 * len(self._clients)):
            # Updates that arrive at one moment all go in before anyone is sent out.
            while flying and min(flying).end <= time and len(arrived) < size:
                flying.remove(flight := min(flying))
                (arrived if flight.arrives else lost).append(flight)
                busy -= {flight.client_id} if flight.round < round and not flight.arrives else set()
            if len(arrived) == size:
                break
            busy.update(drawn := self._free(self._count - len(flying), time, busy, rng))
            flying += [depart(client_id, time) for client_id in drawn]
            coming = self._next_to_come(time, busy) if len(flying) < self._count else math.inf
            if (then := min([coming, *(each.end for each in flying)])) == math.inf:
                break
            time = then
        if not (arrived or lost):
            self._waited(time, busy)

        # Frozen weights are left out, or each checkpoint would store them again.
        first = engine.initial_weights
        moving = {n: x for n, x in state.weights.items() if n in engine.parameters or x is not first[n]}
        models = kept.get("models", {}) | {str(round): moving}
        present = [self._participant(each, round, first | models[str(each.round)]) for each in arrived]
        dropped = [each.client_id for each in lost if self._sampler.visit(each.client_id, each.round).dropped]
        late = sum(bool(self._rows(each.client_id)) for each in lost if each.client_id not in dropped)
        ages = [round - each.round for each in arrived]
        cohort = self._sampler.usual._replace(size=size, expected=size)
        sample = Sample(
            self._clients, present, dropped if self._sampler.has_conditions else None, cohort, late
        )
        kept = {
            "time": time,
            "flying": {
                each.client_id: np.array([each.end, each.round, each.arrives]) for each in sorted(flying)
            },
            "models": {
                str(n): models[str(n)] for n in sorted({each.round for each in flying if each.arrives})
            },
        }
        staleness = {
            "staleness": float(np.mean(ages)) if ages else math.nan,
            "max_staleness": max(ages, default=0),
        }
        return Timed(sample, kept, {"time": time, "late": late} | staleness)

    def _participant(self, flight: _Flight, round: int, weights: Tree) -> Participant:
        discount, age = self._algorithm.staleness, round - flight.round
        with user_code(f"round {round}: the function given as staleness"):
            share = discount(age) if callable(discount) else (1 + age) ** -discount
        stale = flight.round, weights, real_number(f"The weight of a staleness of {age}", share)
        return Participant(
            flight.client_id, flight.client_id, self._sampler.visit(flight.client_id, flight.round), stale
        )

    def _rows(self, client_id: str) -> int:
        source = self._clients.source
        rows = source.size(client_id) if client_id in self._clients else 0
        return count_real_rows(source.read(client_id)) if rows is None else rows

    def _flight(self, client_id: str, round: int, time: float, traffic: float) -> _Flight:
        rows, visit, devices = self._rows(client_id), self._sampler.visit(client_id, round), self._devices
        schedule = self._schedules.of(client_id).done_in_part(visit.share)
        end = (
            time
            + schedule.lengths(rows, rows).sum() / devices.speed(client_id)
            + traffic / devices.bandwidth(client_id)
        )
        limit = min(devices.leaves_at(client_id, time), time + (self._clock.deadline or math.inf))
        return _Flight(
            float(min(end, limit)), round, client_id, bool(end <= limit and rows and not visit.dropped)
        )

    def _free(self, count: int, time: float, busy: Collection[str], rng: np.random.Generator) -> list[str]:
        """Up to `count` clients that can be reached, at random. Only if few can is the population gone through."""
        ids, found = self._clients.client_ids, dict[str, None]()
        if count <= 0 or len(busy) == len(ids):
            return []

        def places() -> Iterable[int]:
            yield from rng.choice(len(ids), min(count, len(ids)), replace=False).tolist()
            yield from rng.integers(len(ids), size=_TRIES_A_CLIENT * count).tolist()
            yield from rng.permutation(len(ids)).tolist()

        for place in places():
            if ids[place] not in busy and self._devices.leaves_at(ids[place], time) > time:
                found[ids[place]] = None
                if len(found) == count:
                    break
        return list(found)

    def _next_to_come(self, time: float, busy: Collection[str]) -> float:
        away = () if self._clock.is_always_available else (each for each in self._clients if each not in busy)
        return min((self._devices.comes_at(each, time) for each in away), default=math.inf)

    def _waited(self, time: float, busy: Collection[str]) -> float:
        if (then := self._next_to_come(time, busy)) == math.inf:
            raise SettingError("No client is ever available. Give the clock's available= some time.")
        return then
